"""Candidate boxes: fused over test-time augmentation views, then smoothed over adjacent frames."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy.optimize import linear_sum_assignment

from serve.detections import Detections, pairwise_iou
from train.data.dataset import Sample

SAME_OBJECT_IOU = 0.55
SAME_TRACK_IOU = 0.35
MAX_CANDIDATES = 150
# The weight of a matching box in an adjacent frame, relative to the box itself.
NEIGHBOUR_WEIGHT = 0.4


@dataclass(frozen=True)
class Candidates:
    """The candidate boxes of one frame. `xyxy` is normalised to [0, 1], and `class_scores` has a column per class."""

    xyxy: np.ndarray
    class_scores: np.ndarray

    @classmethod
    def from_sample(cls, sample: Sample, class_count: int) -> "Candidates":
        """Convert the labels of `sample` to candidates with score 1."""
        kept = ~sample.ignored
        return cls(sample.xyxy[kept] / np.tile(sample.size_wh, 2), np.eye(class_count)[sample.class_ids[kept]])

    @property
    def scores(self) -> np.ndarray:
        """The objectness of each box: the sum of its class scores, since an ambiguous class splits the score."""
        return np.minimum(self.class_scores.sum(axis=1), 1)

    @property
    def class_ids(self) -> np.ndarray:
        return self.class_scores.argmax(axis=1)

    def __getitem__(self, indices: np.ndarray) -> "Candidates":
        return Candidates(self.xyxy[indices], self.class_scores[indices])


def fuse_views(views: Sequence[Detections], views_per_class: np.ndarray) -> Candidates:
    """Fuse the boxes of all `views` regardless of class (weighted box fusion), and average each class's score."""
    xyxy = np.concatenate([view.xyxy for view in views])
    scores = np.concatenate([view.scores for view in views])
    class_ids = np.concatenate([view.class_ids for view in views])
    view_ids = np.repeat(np.arange(len(views)), [len(view) for view in views])
    overlaps = pairwise_iou(xyxy, xyxy) >= SAME_OBJECT_IOU
    is_unassigned = np.ones(len(scores), bool)
    boxes: list[np.ndarray] = []
    class_scores = []
    for best in np.argsort(-scores, kind="stable"):
        if is_unassigned[best] and overlaps[best, best] and len(boxes) < MAX_CANDIDATES:
            members = is_unassigned & overlaps[best]
            is_unassigned &= ~members
            by_view = np.zeros((len(views), len(views_per_class)))
            np.maximum.at(by_view, (view_ids[members], class_ids[members]), scores[members])
            class_scores.append(by_view.sum(axis=0) / np.maximum(views_per_class, 1))
            boxes.append(np.average(xyxy[members], axis=0, weights=scores[members] ** 2))
    return Candidates(np.reshape(boxes, (-1, 4)), np.reshape(class_scores, (-1, len(views_per_class))))


def smooth_over_time(frames: Sequence[Candidates], is_consecutive: Sequence[bool]) -> list[Candidates]:
    """Smooth scores and classes between matching boxes of adjacent frames, and fill one-frame gaps.

    `is_consecutive` tells for each frame whether it closely follows the previous one.
    """
    frames = list(frames)
    for i in range(1, len(frames) - 1):
        if is_consecutive[i] and is_consecutive[i + 1]:
            frames[i] = _fill_gaps(*frames[i - 1 : i + 2])
    totals = [np.zeros_like(frame.class_scores) for frame in frames]
    counts = [np.zeros((len(frame.class_scores), 1)) for frame in frames]
    for i, (earlier, later) in enumerate(pairwise(frames)):
        if is_consecutive[i + 1]:
            before, after = _match_boxes(earlier, later)
            totals[i][before] += later.class_scores[after]
            totals[i + 1][after] += earlier.class_scores[before]
            counts[i][before] += 1
            counts[i + 1][after] += 1
    results = []
    for frame, total, count in zip(frames, totals, counts, strict=True):
        # An unmatched box keeps its score, because a fast object does not overlap itself between frames.
        weighted_scores = frame.class_scores + NEIGHBOUR_WEIGHT * total
        score_sum = weighted_scores.sum(1, keepdims=True)
        score = np.maximum(score_sum / (1 + NEIGHBOUR_WEIGHT * count), frame.class_scores.sum(1, keepdims=True))
        results.append(replace(frame, class_scores=weighted_scores * score / np.maximum(score_sum, 1e-9)))
    return results


def _match_boxes(earlier: Candidates, later: Candidates) -> tuple[np.ndarray, np.ndarray]:
    iou = pairwise_iou(earlier.xyxy, later.xyxy)
    affinity = iou * (iou >= SAME_TRACK_IOU) * np.sqrt(earlier.scores[:, None] * later.scores)
    before, after = linear_sum_assignment(affinity, maximize=True)
    linked = affinity[before, after] > 0
    return before[linked], after[linked]


def _fill_gaps(earlier: Candidates, middle: Candidates, later: Candidates) -> Candidates:
    before, after = _match_boxes(earlier, later)
    xyxy = (earlier.xyxy[before] + later.xyxy[after]) / 2
    is_gap = pairwise_iou(xyxy, middle.xyxy).max(axis=1, initial=0) < SAME_TRACK_IOU
    # An interpolated box starts near 0, and gets its score from the adjacent frames.
    class_scores = 1e-3 * earlier.class_scores[before][is_gap]
    return Candidates(np.vstack([middle.xyxy, xyxy[is_gap]]), np.vstack([middle.class_scores, class_scores]))
