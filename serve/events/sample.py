"""The engine's input: one frame's tracked detections and luma."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import av
import numpy as np

from serve.detections import NO_TRACK_ID, Detections
from serve.media.background import compute_luma
from serve.media.resize import get_image_size
from serve.media.video.frame import Frame

LUMA_SIDE = 320


@dataclass(frozen=True)
class Observation:
    """One tracked detection. `box` is xyxy, normalised to the frame's size."""

    track: int
    label: str
    score: float
    box: np.ndarray
    image: av.VideoFrame | bytes
    """The frame, or a JPEG crop if the frame was decoded in another process."""
    is_confident: bool = True
    """`score` reaches the threshold for alerts, which can be higher than the tracker's."""
    class_id: int = 0
    """Selects the colour in which the box is drawn."""


@dataclass(frozen=True)
class FrameSample:
    """What was tracked at `time`, in seconds on any one clock."""

    time: float
    observations: list[Observation]
    get_luma: Callable[[], np.ndarray]
    """Returns a grid whose longer side is `LUMA_SIDE`. It is called only when a rule needs pixels."""
    follows_gap: bool = False
    """Nothing was recorded for a while before this frame."""
    untracked_boxes: Sequence[np.ndarray] = ()
    """Detections without a track. They can occlude a stationary object."""
    is_decoded: bool = False
    """`get_luma` returns this frame's pixels even if no object is being tracked."""

    @classmethod
    def from_frame(
        cls, frame: Frame, detections: Detections, time: float, follows_gap: bool, thresholds: np.ndarray | None = None
    ) -> "FrameSample":
        """Convert the tracking stage's result. `thresholds`, indexed by class id, sets `is_confident`."""
        assert detections.track_ids is not None
        boxes = detections.xyxy / (get_image_size(frame.picture) * 2)
        is_confident = np.ones(len(detections), bool) if thresholds is None else detections.meets_thresholds(thresholds)
        rows = zip(detections.track_ids.tolist(), detections.labels, detections.scores.tolist(), strict=True)
        observations = [
            Observation(track, label, score, boxes[row], frame.picture, is_confident[row], detections.class_ids[row])
            for row, (track, label, score) in enumerate(rows)
            if track != NO_TRACK_ID
        ]
        get_luma = partial(compute_luma, frame.picture, LUMA_SIDE)
        untracked_boxes = list(boxes[detections.track_ids == NO_TRACK_ID])
        return cls(time, observations, get_luma, follows_gap, untracked_boxes, is_decoded=True)
