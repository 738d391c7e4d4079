"""Region-of-interest inference for a camera whose zones and lines cover only part of the frame."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from serve.apps.watch.config import CameraConfig
from serve.detections import Detections, compute_pairwise_intersection
from serve.media.resize import get_image_size
from serve.media.video.frame import Frame
from serve.model.letterbox import InputSize
from serve.stages.base import FramePart, FrameResults, Stage, StageContext
from serve.stages.regions.motion import REFRESH_SECONDS
from serve.stages.regions.views import Region, get_views
from serve.stages.regions.windows import find_enclosing_window

# Left, top, right and bottom, as fractions of the frame. An object extends above its foot point, and it
# needs a track before it reaches a line.
ZONE_MARGINS = (-0.1, -0.25, 0.1, 0.1)
LINE_MARGINS = (-0.25, -0.25, 0.25, 0.25)
# Exceeds the event timeout, so that an object with missed detections is still sought in full frames.
FULL_FRAME_SECONDS = 6


class RegionOfInterest(Stage):
    """Runs the model on a region of interest (ROI) around the zones and lines, while that region is empty.

    Any detection in the ROI switches to full frames from that frame on, so rules never see a box from a crop.
    """

    threshold_ratio = 0.5
    """Scores are lower in a crop, and for objects that it truncates."""

    def __init__(self, config: CameraConfig, input_size: InputSize) -> None:
        super().__init__()
        shapes = [(zone.polygon, ZONE_MARGINS) for zone in config.zones.values()]
        shapes += [([line.start, line.end], LINE_MARGINS) for line in config.lines.values()]
        boxes = np.array([np.hstack([np.min(points, 0), np.max(points, 0)]) + margins for points, margins in shapes])
        self._bounds = np.hstack([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])
        self._input_size = input_size
        self._full_frame_at = self._detected_at = -math.inf

    def before(self, frames: Iterable[Frame], context: StageContext) -> Iterable[Frame]:
        self._full_frame_at = self._detected_at = -math.inf  # Each connection's time starts again.
        return frames

    def detect(self, model: Callable[[Frame], Detections], frame: Frame) -> Detections:
        # Another stage has cropped the frame, or the model has a fixed input size.
        if isinstance(frame, FramePart) or not isinstance(self._input_size, int):
            return model(frame)
        size_wh = get_image_size(frame.picture)
        now = float(frame.time)
        (view,) = get_views(size_wh, self._input_size, False)
        bounds = self._bounds * (size_wh * 2)
        if not (window := find_enclosing_window(view, view.to_input(bounds))):
            return model(frame)

        def record_detections(detections: Detections) -> bool:
            is_detected = bool(compute_pairwise_intersection(detections.xyxy, bounds[None]).any())
            if is_detected:
                self._detected_at = now
            return is_detected

        is_due = now - self._full_frame_at >= REFRESH_SECONDS or now - self._detected_at < FULL_FRAME_SECONDS
        part = FramePart(frame.index, frame.time, frame.picture, region=Region(view, window))
        if not is_due and not record_detections(model(part)):
            return Detections.empty()
        self._full_frame_at = now
        detections = model(frame)
        # Boxes outside the ROI would arrive only once a second, which is too sparse to track.
        return (
            detections
            if record_detections(detections) or now - self._detected_at < FULL_FRAME_SECONDS
            else Detections.empty()
        )

    def after(self, results: FrameResults, context: StageContext) -> FrameResults:
        for frame, detections in results:
            yield frame, detections[detections.meets_thresholds(context.thresholds)]
