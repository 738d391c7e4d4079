"""One sampled frame, and comparisons between two."""

from collections.abc import Sequence
from dataclasses import dataclass

import av
import numpy as np

from serve.apps.search.crops import CropCache
from serve.detections import Detections, pairwise_iou
from serve.events.sample import LUMA_SIDE
from serve.inference.detector import Detector
from serve.media.background import BackgroundModel, blur_grid, compute_luma, crop_grid, resample_grid
from serve.media.images import Pixels
from serve.media.resize import get_image_size
from serve.stages.tracking import Tracking
from serve.stages.tracking.features import create_thumbnail
from serve.stages.tracking.similarity import PART_IOU

# An object moves if more than this fraction of its box has changed.
MIN_MOVING_FRACTION = 0.05
HIGH_SCORE = 0.6
# Each keyframe is quantised anew, which changes static cells by more than sensor noise does.
MIN_KEYFRAME_NOISE_LEVELS = 3
# In cells. The larger window averages out enough noise to show a low-contrast object at night.
WINDOW_SIZES = (1, 5)
HIGH_PASS_CELLS = 5
EDGE_CELLS = 2
MIN_DETAIL_LEVELS = 3.5
DETAIL_MULTIPLE = 9
MAX_DETAIL_LEVELS = 16
# The tracker can confuse two objects whose centres are within this many box sizes.
MAX_CONFUSION_DISTANCE = 3


@dataclass(frozen=True)
class Sample:
    """A frame's detections, low-score ones included, with downscaled copies of its pixels."""

    time: float
    size_wh: tuple[int, int]
    detections: Detections
    grid: np.ndarray
    """Luma, for change detection."""
    luma: np.ndarray
    """For the event engine."""
    thumbnail: Pixels
    """For the tracker."""
    crops: dict[int, bytes]
    """JPEG snapshots, by row of `detections`."""
    is_reused: bool = False
    """Everything but `time` is copied from an earlier frame, since the pixels have not changed."""

    @property
    def boxes(self) -> np.ndarray:
        """Normalised xyxy."""
        return self.detections.xyxy / np.tile(self.size_wh, 2)


class SampleDetector:
    """Runs `detector` on frames, down to the tracker's low threshold, and keeps no reference to their pixels."""

    def __init__(self, detector: Detector) -> None:
        self.thresholds = detector.thresholds
        self._detector = detector
        self._crop_cache = CropCache(detector.thresholds)

    def create_sample(self, time: float, image: av.VideoFrame) -> Sample:
        """Detect in the frame at `time` seconds."""
        min_scores = self.thresholds * np.float32(Tracking.threshold_ratio)
        streams = self._detector.runtime.streams
        detections = self._detector.detect(image, streams=streams, same_size=True, thresholds=min_scores)
        crops = self._crop_cache.encode_crops(time, image, detections)
        luma = compute_luma(image, LUMA_SIDE)
        return Sample(
            time, get_image_size(image), detections, compute_luma(image), luma, create_thumbnail(image), crops
        )


def detect_changes(before: np.ndarray, after: np.ndarray, window_sizes: Sequence[int] = WINDOW_SIZES) -> np.ndarray:
    """Return which cells of two luma grids differ by more than noise, when averaged over any of `window_sizes`."""
    difference = after - before.astype(np.float32)
    model = BackgroundModel(np.zeros_like(difference))
    averages = (blur_grid(difference, size, size) for size in window_sizes)
    return np.max([model.compute_change(average, min_noise=MIN_KEYFRAME_NOISE_LEVELS) for average in averages], 0) > 1


def has_preview_changed(before: np.ndarray, after: np.ndarray, ignored: np.ndarray | None) -> bool:
    """Compare two previews' grids after a high-pass filter: decoding errors are smooth, and an object has edges."""
    if before.shape != after.shape:
        return True
    change = after - before.astype(np.float32)
    if ignored is not None:
        change[resample_grid(ignored, change.shape) > 0.5] = 0
    detail = np.abs(change - blur_grid(change, HIGH_PASS_CELLS, HIGH_PASS_CELLS))
    threshold = min(MIN_DETAIL_LEVELS + DETAIL_MULTIPLE * detail.mean(), MAX_DETAIL_LEVELS)
    return bool(blur_grid(detail, EDGE_CELLS, EDGE_CELLS).max() > threshold)


def has_moving_object(before: Sample, after: Sample) -> bool:
    """Return whether the pixels changed under any box. A parked car does not count, whatever its score does."""
    return any(is_moving.any() for _, is_moving in _find_moving_boxes(before, after))


def has_unmatched_object(before: Sample, after: Sample, thresholds: np.ndarray) -> bool:
    """Return whether a confident box of either sample overlaps no box of the other, not even a low-score one."""
    overlaps = pairwise_iou(before.detections.xyxy, after.detections.xyxy) > 0
    has_vanished = before.detections.meets_thresholds(thresholds) & ~overlaps.any(axis=1)
    has_appeared = after.detections.meets_thresholds(thresholds) & ~overlaps.any(axis=0)
    return bool(has_vanished.any() or has_appeared.any())


def is_easy_to_track(before: Sample, after: Sample) -> bool:
    """Return whether at most one object moves, and has a high score."""
    scores = [sample.detections.scores[is_moving] for sample, is_moving in _find_moving_boxes(before, after)]
    return all(len(values) <= 1 and (values >= HIGH_SCORE).all() for values in scores)


def is_ambiguous(before: Sample, after: Sample, thresholds: np.ndarray) -> bool:
    """Return whether a moving object is near another of its class, so that their ids depend on the frames between."""
    for sample, is_moving in _find_moving_boxes(before, after):
        is_confident = sample.detections.meets_thresholds(thresholds)
        xyxy = sample.detections.xyxy[is_confident]
        class_ids = sample.detections.class_ids[is_confident]
        centres = (xyxy[:, :2] + xyxy[:, 2:]) / 2
        sizes = (xyxy[:, 2:] - xyxy[:, :2]).max(axis=1, keepdims=True)
        is_near = np.linalg.norm(centres[:, None] - centres, axis=2) < MAX_CONFUSION_DISTANCE * sizes
        is_other = (class_ids[:, None] == class_ids) & (pairwise_iou(xyxy, xyxy) <= PART_IOU)
        if (is_near & is_other)[is_moving[is_confident]].any():
            return True
    return False


def _find_moving_boxes(before: Sample, after: Sample) -> list[tuple[Sample, np.ndarray]]:
    """Return each sample with a mask of the boxes under which the two differ."""
    changed = detect_changes(before.grid, after.grid)

    def has_changed(box: np.ndarray) -> bool:
        cells = crop_grid(changed, box)
        return bool(cells.sum() > MIN_MOVING_FRACTION * cells.size)

    return [(sample, np.array(list(map(has_changed, sample.boxes)), bool)) for sample in (before, after)]
