"""Converting candidate boxes to pseudo-labels: score calibration, frame reliability and motion cues."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from serve.detections import Detections, compute_box_areas, compute_pairwise_intersection, pairwise_iou
from train.data.dataset import ANY_CLASS, Sample
from train.footage.candidates import Candidates, fuse_views
from train.footage.scenes import Scenes

# Calibration scales each class's typical score to this value. The thresholds below use that scale.
TYPICAL_SCORE = 0.7
LABEL_MIN_SCORE = 0.42
IGNORE_MIN_SCORE = 0.12
# A class with low scores may be absent, so it is scaled up by at most this factor more than the others.
MAX_CLASS_BOOST = 1.6
# Without this floor, calibration would turn noise on empty frames into labels.
MIN_TYPICAL_SCORE = 0.1
# A frame is reliable if the typical score of its neighbours reaches this fraction of the 90th percentile.
RELIABLE_SCORE_RATIO = 0.75
DARK_BRIGHTNESS_RATIO = 0.6
STATIC_MAX_MOTION = 0.04
CONFIDENT_MIN_SCORE = 0.6
# An ignore region is dropped if labels cover this fraction of it.
COVERED_FRACTION = 0.3
OTHER_OBJECT_IOU = 0.4


def compute_typical_score(scores: np.ndarray) -> float:
    """Compute the median of `scores` weighted by their squares, so that many low scores do not dominate."""
    scores = np.sort(scores)
    weights = np.cumsum(np.square(scores))
    return float(scores[np.searchsorted(weights, weights[-1] / 2)]) if len(scores) else 0.0


def find_reliable_frames(candidates: Sequence[Candidates], scenes: Scenes) -> np.ndarray:
    """Return a mask of the frames on which the teacher is confident, usually the daytime ones."""
    neighbour_scores = (np.concatenate([candidates[i].scores for i in row]) for row in scenes.neighbours)
    confidence = np.array([compute_typical_score(scores) for scores in neighbour_scores])
    confidence = np.median(confidence[scenes.neighbours], axis=1)
    is_confident = confidence >= RELIABLE_SCORE_RATIO * np.quantile(confidence, 0.9)
    # Without a fixed camera, a low score may only reflect other objects, so the frame must also be dark.
    brightness = scenes.descriptors.mean(axis=1)
    is_fixed = np.array([cells is not None for cells in scenes.motion_masks])
    return is_confident | ~(is_fixed | (brightness < DARK_BRIGHTNESS_RATIO * np.median(brightness[is_confident])))


def calibrate_scores(candidates: Sequence[Candidates], groups: np.ndarray) -> list[Candidates]:
    """Rescale the scores of each class within each of `groups`, which amounts to a threshold for each."""
    results = list(candidates)
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group).tolist()
        scores = np.concatenate([candidates[i].scores for i in members])
        class_ids = np.concatenate([candidates[i].class_ids for i in members])
        min_typical_score = max(compute_typical_score(scores) / MAX_CLASS_BOOST, MIN_TYPICAL_SCORE)
        class_count = candidates[0].class_scores.shape[1]
        typical = np.array([compute_typical_score(scores[class_ids == i]) for i in range(class_count)])
        typical = np.maximum(typical, min_typical_score)
        for i in members:
            class_scores = candidates[i].class_scores * TYPICAL_SCORE / typical[candidates[i].class_ids, None]
            results[i] = replace(candidates[i], class_scores=class_scores)
    return results


def build_pseudo_labels(frame: Sample, candidates: Candidates, scenes: Scenes, index: int) -> Sample:
    """Label `frame` with its calibrated `candidates`. Uncertain boxes become ignore regions.

    On a fixed camera, static low-score boxes are dropped, and unlabelled motion is ignored.
    `index` is the frame's index in `scenes`.
    """
    candidates = candidates[candidates.scores >= IGNORE_MIN_SCORE]
    # A parked car is static too, but has a high score.
    is_static = scenes.compute_motion_fraction(index, candidates.xyxy) < STATIC_MAX_MOTION
    candidates = candidates[~is_static | (candidates.scores >= CONFIDENT_MIN_SCORE)]
    motion_xyxy = scenes.find_moving_blocks(index)
    xyxy = np.vstack([candidates.xyxy, motion_xyxy])
    ignored = np.append(candidates.scores < LABEL_MIN_SCORE, np.ones(len(motion_xyxy), bool))
    class_ids = np.where(ignored, ANY_CLASS, np.pad(candidates.class_ids, (0, len(motion_xyxy))))
    # Labelled objects are not ignored, or the model would not learn to reject wrong classes and duplicates.
    covered_areas = compute_pairwise_intersection(xyxy, xyxy[~ignored]).sum(axis=1)
    kept = ~ignored | (covered_areas < COVERED_FRACTION * compute_box_areas(xyxy))
    pixel_xyxy = (xyxy * np.tile(frame.size_wh, 2)).astype(np.float32)
    return replace(frame, xyxy=pixel_xyxy[kept], class_ids=class_ids[kept], ignored=ignored[kept])


def fuse_candidates(student: Candidates, teacher: Candidates, is_reliable: bool) -> Candidates:
    """Fuse the student's and the teacher's candidates of one frame for the next round.

    On a reliable frame they have equal weight, which limits drift. Otherwise only confident teacher boxes are added.
    """
    if is_reliable:
        views = [_expand_to_detections(student, 0.5), _expand_to_detections(teacher, 0.5)]
    else:
        ious = pairwise_iou(teacher.xyxy, student.xyxy[student.scores >= LABEL_MIN_SCORE])
        is_new = ious.sum(axis=1) < OTHER_OBJECT_IOU
        teacher_weight = LABEL_MIN_SCORE / CONFIDENT_MIN_SCORE
        views = [_expand_to_detections(student, 1.0), _expand_to_detections(teacher[is_new], teacher_weight)]
    return fuse_views(views, np.ones(student.class_scores.shape[1]))


def _expand_to_detections(candidates: Candidates, weight: float) -> Detections:
    """Expand `candidates` to one detection per box and class with a non-zero score, scaled by `weight`."""
    boxes, class_ids = np.nonzero(candidates.class_scores * weight)
    scores = weight * candidates.class_scores[boxes, class_ids]
    return Detections(candidates.xyxy[boxes], scores, class_ids, [""] * len(boxes))
