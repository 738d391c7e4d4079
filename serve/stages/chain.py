"""Running a video's frames through the stages and the model."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from serve.base.concurrency import prefetch_map
from serve.detections import Detections
from serve.media.video.frame import Frame
from serve.model.letterbox import InputSize
from serve.stages.base import FramePart, FrameResults, Stage, StageContext
from serve.stages.regions.gate import merge_gates

_FrameTask = Callable[[Frame], tuple[Frame, Detections]]


@dataclass(frozen=True)
class StageChain:
    """A model wrapped in stages. `Detector.create_chain` creates one."""

    detect: Callable[..., Detections]
    """Takes an image, the minimum score by class id and, optionally, a `Region`."""
    workers: int
    names: Sequence[str]
    thresholds: NDArray[np.float32]
    stages: Sequence[Stage]
    """Innermost first: frames pass through them last to first, and results first to last."""
    input_size: InputSize = 640

    def __call__(self, frames: Iterable[Frame], interrupt: Callable[[], None] | None = None) -> FrameResults:
        """Detect with decoding and inference overlapped. For a live source, `interrupt` ends `frames`."""
        is_live = interrupt is not None
        # A live frame is read only when a worker is free, so that queueing adds no latency.
        in_flight = self.workers if is_live else self._file_in_flight
        map_frames = partial(prefetch_map, workers=self.workers, max_in_flight=in_flight, interrupt=interrupt)
        return self._run_stages(frames, map_frames, is_live, in_flight)

    def run_synchronously(self, frames: Iterable[Frame]) -> FrameResults:
        """Detect on the calling thread, and yield each frame's result before reading the next frame."""

        def map_frames(process_frame: _FrameTask, frames: Iterable[Frame]) -> FrameResults:
            return (process_frame(frame) for frame in frames)

        # `in_flight` sets how old the results are that a stage plans from, so a file's value gives a file's boxes.
        return self._run_stages(frames, map_frames, is_live=True, in_flight=self._file_in_flight)

    @property
    def _file_in_flight(self) -> int:
        return 2 * self.workers + 1

    def _run_stages(
        self,
        frames: Iterable[Frame],
        map_frames: Callable[[_FrameTask, Iterable[Frame]], FrameResults],
        is_live: bool,
        in_flight: int,
    ) -> FrameResults:
        stages = merge_gates(self.stages)
        contexts: list[StageContext] = []
        thresholds = self.thresholds
        for stage in reversed(stages):
            context = StageContext(self.names, thresholds, is_live, self.thresholds, self.input_size, in_flight)
            contexts.insert(0, context)
            frames = stage.before(frames, context)
            thresholds = thresholds * np.float32(stage.threshold_ratio)

        def run_model(frame: Frame) -> Detections:
            return self.detect(frame.picture, thresholds, *([frame.region] if isinstance(frame, FramePart) else []))

        model: Callable[[Frame], Detections] = run_model
        for stage in stages:
            model = partial(stage.detect, model)

        truncated: set[int] = set()  # Frame indices. A stage that rebuilds its detections would lose the flag.

        def process_frame(frame: Frame) -> tuple[Frame, Detections]:
            if (detections := model(frame)).truncated:
                truncated.add(frame.index)
            return frame, detections

        results = map_frames(process_frame, frames)
        with ExitStack() as stack:
            stack.enter_context(closing(results))
            for stage, context in zip(stages, contexts, strict=True):
                results = stack.enter_context(closing(stage.after(results, context)))
            for frame, detections in results:
                if frame.index in truncated:
                    truncated.remove(frame.index)
                    detections = replace(detections, truncated=True)
                yield frame, detections
