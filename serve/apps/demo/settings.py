"""The settings of one run, and applying them to an image or a video."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import av
import numpy as np
from numpy.typing import NDArray

from serve.apps.demo.degradation import Degradation
from serve.apps.demo.request import RunOptions
from serve.detections import Detections
from serve.inference.detector import Detector
from serve.inference.loop import Branch, VideoLoop
from serve.media.brightening import brighten_image
from serve.media.images import Pixels
from serve.media.inputs import load_rgb
from serve.media.resize import get_image_size
from serve.media.sources import Source
from serve.media.video.frame import Frame
from serve.media.video.live import Reader
from serve.sinks import Sink
from serve.stages import create_stages
from serve.stages.base import FrameResults, Stage, StageContext

# Degrading a larger frame would take longer than running the model on it.
MAX_DEGRADED_SIDE = 960


class SharedClassIds(Stage):
    """Maps one model's class ids to shared class ids, so that a class has the same colour in every model's output."""

    def after(self, results: FrameResults, context: StageContext) -> FrameResults:
        for frame, detections in results:
            yield frame, self.remap_classes(detections)

    def remap_classes(self, detections: Detections) -> Detections:
        return replace(detections, class_ids=self.setting[detections.class_ids])


@dataclass(frozen=True)
class RunSettings:
    """The settings of one run. `titles`, `detectors` and `shared_ids` have one entry for each model."""

    titles: Sequence[str]
    detectors: Sequence[Detector]
    shared_ids: Sequence[NDArray[np.int64]]
    """For each of a model's class ids, its index in `DemoConfig.class_names`."""
    options: RunOptions
    classes: Sequence[str]
    """The class filter in effect: that of `options`, or else the example's."""
    degradation: Degradation | None

    def get_shared_thresholds(self) -> list[NDArray[np.float32]]:
        """Return each model's thresholds, indexed by shared class id."""
        shared_thresholds = []
        for detector, class_ids in zip(self.detectors, self.shared_ids, strict=True):
            thresholds = np.ones(class_ids.max() + 1, np.float32)
            np.minimum.at(thresholds, class_ids, detector.thresholds)
            shared_thresholds.append(thresholds)
        return shared_thresholds

    def detect_image(self, rgb: Pixels) -> list[tuple[Pixels, Detections]]:
        """Return the image to display and the detections, for each model."""
        rgb = load_rgb(self._degrade_image(rgb)) if self.degradation else rgb
        displayed = brighten_image(rgb) if self.options.brighten else rgb
        pairs = zip(self.detectors, self.shared_ids, strict=True)
        return [(displayed, SharedClassIds(ids).remap_classes(detector(rgb))) for detector, ids in pairs]

    def build_video_loop(self, source: Source, sinks_by_model: list[list[Sink]], reader: Reader | None) -> VideoLoop:
        """Return a loop that runs every model on the same frames."""
        stages = create_stages(track=self.options.track, brighten=self.options.brighten)
        branches = [
            Branch(detector.create_chain([*stages, SharedClassIds(ids)]), sinks)
            for detector, ids, sinks in zip(self.detectors, self.shared_ids, sinks_by_model, strict=True)
        ]
        prepare = self._degrade_frame if self.degradation else None
        return VideoLoop(source, branches, prepare, reader=reader, may_stop_early=True)

    def _degrade_frame(self, frame: Frame) -> Frame:
        return replace(frame, picture=self._degrade_image(frame.picture))

    def _degrade_image(self, image: Pixels | av.VideoFrame) -> av.VideoFrame:
        """Return a degraded copy at the original size, so that boxes stay in source pixels."""
        assert self.degradation
        reduced = av.VideoFrame.from_ndarray(self.degradation(load_rgb(image, MAX_DEGRADED_SIDE)), format="rgb24")
        return reduced.reformat(*get_image_size(image), threads=1)
