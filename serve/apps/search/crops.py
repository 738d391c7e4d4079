"""Snapshot candidates. Tracking runs later, without the frames, so every confident detection needs a crop."""

from typing import NamedTuple

import av
import numpy as np

from serve.detections import Detections, pairwise_iou
from serve.events.snapshots import FRAME_SIDE, encode_crop
from serve.events.tracked_object import MIN_SNAPSHOT_SCORE_GAIN
from serve.media.inputs import load_rgb
from serve.media.resize import get_image_size

# A detection shares a crop of the previous sample if that is this recent, and their boxes have this IoU.
MAX_SAMPLE_INTERVAL_SECONDS = 2.1
MIN_SHARED_IOU = 0.5


class _Crop(NamedTuple):
    box: np.ndarray
    score: float
    jpeg: bytes


class CropCache:
    """Encodes the crops of consecutive samples. `thresholds` is indexed by class id."""

    def __init__(self, thresholds: np.ndarray) -> None:
        self._thresholds = thresholds
        self._time = 0.0
        self._crops: list[_Crop] = []

    def encode_crops(self, time: float, image: av.VideoFrame, detections: Detections) -> dict[int, bytes]:
        """Return a JPEG for each confident row of `detections`. It is new only if the box moved or its score rose."""
        previous = self._crops if 0 <= time - self._time <= MAX_SAMPLE_INTERVAL_SECONDS else []
        boxes = detections.xyxy / (get_image_size(image) * 2)
        iou = pairwise_iou(boxes, np.reshape([crop.box for crop in previous], (-1, 4)))
        has_similar_score = (
            detections.scores[:, None] < np.array([crop.score for crop in previous]) + MIN_SNAPSHOT_SCORE_GAIN
        )
        is_shared = (iou >= MIN_SHARED_IOU) & has_similar_score
        rgb = None
        crops = {}
        for row in np.flatnonzero(detections.meets_thresholds(self._thresholds)).tolist():
            if is_shared[row].any():
                crops[row] = previous[np.argmax(iou[row] * is_shared[row])]
            else:
                rgb = load_rgb(image, FRAME_SIDE) if rgb is None else rgb
                crops[row] = _Crop(boxes[row], detections.scores[row], encode_crop(rgb, boxes[row]))
        self._time = time
        self._crops = list(crops.values())
        return {row: crop.jpeg for row, crop in crops.items()}
