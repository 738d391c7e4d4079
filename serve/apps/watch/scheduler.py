"""Scheduling one model between cameras, and detecting overload."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from serve.apps.watch.camera import Camera
from serve.base.console import log
from serve.detections import Detections
from serve.media.video.frame import Frame
from serve.stages.base import Stage

WINDOW_SECONDS = 10
WARNING_INTERVAL_SECONDS = 3600
MAX_DROPPED_FRACTION = 0.25


class RoundRobinScheduler(Stage):
    """Runs all cameras' frames through one FIFO queue. Each camera has the same number of frames in flight."""

    def __init__(self, workers: int) -> None:
        super().__init__()
        self.pool = ThreadPoolExecutor(workers, "lowsight-model")

    def detect(self, model: Callable[[Frame], Detections], frame: Frame) -> Detections:
        return self.pool.submit(model, frame).result()


class LoadMeter:
    """Measures each camera's detection rate, and warns if too many frames are dropped."""

    def __init__(self, cameras: Sequence[Camera]) -> None:
        self._cameras = cameras
        self._window_start = time.monotonic()
        self._next_warning = 0.0
        self._counts = {camera.name: (0, 0) for camera in cameras}
        self.rates = {camera.name: 0.0 for camera in cameras}
        self.is_overloaded = False

    def update_rates(self) -> None:
        """Update `rates` and `is_overloaded` once per `WINDOW_SECONDS`. Call it about once a second."""
        now = time.monotonic()
        if now - self._window_start < WINDOW_SECONDS:
            return
        processed_total = 0
        dropped_total = 0
        for camera in self._cameras:
            previous_processed, previous_dropped = self._counts[camera.name]
            processed, dropped = self._counts[camera.name] = camera.frame_count, camera.dropped_count
            self.rates[camera.name] = round((processed - previous_processed) / (now - self._window_start), 1)
            processed_total += processed - previous_processed
            dropped_total += dropped - previous_dropped
        self._window_start = now
        self.is_overloaded = dropped_total > MAX_DROPPED_FRACTION * (processed_total + dropped_total)
        if self.is_overloaded and now >= self._next_warning:
            self._next_warning = now + WARNING_INTERVAL_SECONDS
            log.warning(
                "Overloaded: the cameras' frame rates exceed the model's throughput, so frames are dropped. "
                "Rates in fps: %s. Below 5, set `skip_still` and `keyframes_when_still`, or export a smaller model.",
                ", ".join(f"{name} {rate:g}" for name, rate in self.rates.items()),
            )
