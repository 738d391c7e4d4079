"""The similarity between tracks and detections, by overlap, distance, appearance and class."""

from collections.abc import Iterable, Sequence

import numpy as np

from serve.detections import compute_box_areas, compute_pairwise_intersection, pairwise_iou
from serve.stages.tracking.appearance import compute_appearance_distances
from serve.stages.tracking.track import Track, TrackObservation

# Tolerances scale with each track's own history: a gliding fish is far more predictable than a walker at 1 fps.
MIN_ERROR = 0.1
ERROR_MULTIPLE = 2.0
ERROR_PER_SECOND = 0.2
MIN_CHANGE = 0.03
CHANGE_MULTIPLE = 3.0
# Lighting can change appearance at once, so a box at the predicted position keeps at least this weight.
MIN_APPEARANCE_WEIGHT = 0.3
# A car may be classified as a truck, but then its box barely changes.
RELABEL_IOU = 0.6
RELABEL_WEIGHT = 0.5
# Confirmed and recently matched tracks have priority.
UNCONFIRMED_WEIGHT = 0.4
PRIORITY_DECAY_SECONDS = 2.0
# Models also box parts of an object, and pairs of objects, mostly with low scores.
PART_IOU = 0.5
MAX_PART_MARGIN = 0.35
PART_OVERLAP_FRACTION = 0.3
# Limits for an object that moves too far between frames for its boxes to overlap. Sizes are the box's longer side.
MAX_SIZES_PER_SECOND = 12
MAX_DISPLACED_SIZE_RATIO = 1.5
MAX_DISPLACED_CHANGE = 0.3


def compute_similarity(
    tracks: Sequence[Track], expected: np.ndarray, observations: Sequence[TrackObservation], overlap: np.ndarray
) -> np.ndarray:
    """Return `overlap`, of each track's `expected` box with each observation, weighted by the other cues."""
    boxes = np.array([observation.xyxy for observation in observations])
    iou = pairwise_iou(expected, boxes)
    unmatched_seconds = observations[0].time - np.array([[track.last.time] for track in tracks])

    is_known_class = np.array(
        [[observation.class_id in track.class_ids for observation in observations] for track in tracks]
    )
    overlap = overlap * np.where(is_known_class, 1, RELABEL_WEIGHT * (iou >= RELABEL_IOU))

    # Without a competing track or detection, position errors are not penalised.
    is_near = overlap > 0
    is_isolated = (is_near.sum(axis=0) == 1) & (is_near.sum(axis=1, keepdims=True) == 1)
    position_tolerance = (
        MIN_ERROR
        + ERROR_MULTIPLE * np.array([[track.mean_position_error] for track in tracks])
        + ERROR_PER_SECOND * unmatched_seconds
    )
    position_weight = np.where(
        is_isolated, 1, np.exp(-((compute_position_errors(expected, boxes) / position_tolerance) ** 2))
    )

    change = compute_appearance_distances(
        np.array([t.appearance for t in tracks]), np.array([s.appearance for s in observations])
    )
    appearance_tolerance = MIN_CHANGE + CHANGE_MULTIPLE * np.array([[track.mean_appearance_change] for track in tracks])
    appearance_weight = np.maximum(np.exp(-((change / appearance_tolerance) ** 2)), MIN_APPEARANCE_WEIGHT * iou**2)

    priority = np.array([[1 if track.id else UNCONFIRMED_WEIGHT] for track in tracks]) * np.exp(
        -unmatched_seconds / PRIORITY_DECAY_SECONDS
    )
    return overlap * position_weight * appearance_weight * priority


def find_displaced_track(observation: TrackObservation, tracks: Iterable[Track]) -> Track | None:
    """Return the most similar of the unmatched `tracks` that could have moved to `observation`."""
    changes = {}
    for track in tracks:
        elapsed = observation.time - track.last.time
        if observation.class_id not in track.class_ids:
            continue
        size, new_size = (max((item.xyxy[2:] - item.xyxy[:2]).max(), 1) for item in (track.last, observation))
        step = (observation.xyxy - track.last.xyxy).reshape(2, 2).mean(axis=0)
        tolerance = MAX_SIZES_PER_SECOND * elapsed * size
        if len(track.recent) > 1:  # The velocity is known, and must stay within half of itself.
            velocity = (track.last.xyxy - track.recent[-2].xyxy) / (track.last.time - track.recent[-2].time)
            expected_step = elapsed * velocity.reshape(2, 2).mean(axis=0)
            step = step - expected_step
            tolerance = np.linalg.norm(expected_step) / 2
        if np.linalg.norm(step) <= tolerance and max(size / new_size, new_size / size) <= MAX_DISPLACED_SIZE_RATIO:
            changes[track] = compute_appearance_distances(track.appearance[None], observation.appearance[None])[0, 0]
    best = min(changes, key=changes.__getitem__, default=None)
    # Lighting differs between distant positions. The limit protects an id, and an unconfirmed track has none.
    return best if best and (changes[best] <= MAX_DISPLACED_CHANGE or not best.id) else None


def compute_position_errors(expected: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the RMS distance between the edges of each `expected` box and each of `boxes`, in box sizes."""
    sizes = np.maximum(np.tile(expected[:, 2:] - expected[:, :2], 2), 1)[:, None]
    return np.sqrt((((boxes - expected[:, None]) / sizes) ** 2).mean(axis=2))


def is_part_of(observation: TrackObservation, tracks: Iterable[Track]) -> bool:
    """Return whether `observation` shows part of the object of one of `tracks`, and so should start no track."""
    box = observation.xyxy[None]
    others = np.array([track.last.xyxy for track in tracks if observation.class_id in track.class_ids]).reshape(-1, 4)
    if (pairwise_iou(box, others) > PART_IOU).any():
        return True
    is_inside = (compute_pairwise_intersection(box, others) > PART_OVERLAP_FRACTION * compute_box_areas(box)).any()
    return bool(is_inside and observation.margin < MAX_PART_MARGIN)
