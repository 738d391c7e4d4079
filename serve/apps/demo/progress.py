"""A run's progress, which its worker thread writes and the page reads."""

import time
from collections.abc import Sequence

import av
import numpy as np
from numpy.typing import NDArray

from serve.apps.demo.timeline import Timeline
from serve.detections import Detections
from serve.inference.loop import BranchResults
from serve.media.images import Pixels


class Progress:
    """The frame counts, timelines and latest results of one run."""

    def __init__(self, thresholds: Sequence[NDArray[np.float32]]) -> None:
        """`thresholds` has one array for each model, indexed by shared class id."""
        self._thresholds = thresholds
        self.below_threshold_count = 0
        """The number of boxes that the tracker reported although their score is below the threshold."""
        self.latest_results: Sequence[tuple[Pixels | av.VideoFrame, Detections]] = []
        """Each model's latest image and detections."""
        self.timelines = [Timeline() for _ in thresholds]
        self.frame_count = 0
        self.dropped_count = 0
        self.seconds = 0.0
        """The latest frame's timestamp."""
        self.outages: list[tuple[float, float]] = []
        """The timestamps of the frames before and after each outage of a live source."""
        self.last_frame_at = time.monotonic()
        self._active_seconds = 0.0

    @property
    def fps(self) -> float:
        """The processing rate, excluding outages."""
        return (self.frame_count - 1) / self._active_seconds if self._active_seconds else 0.0

    def add_frame(self, results: BranchResults, follows_outage: bool) -> None:
        """Record every model's result for the next frame of a video."""
        frame = results[0][0]
        now = time.monotonic()
        if self.frame_count and follows_outage:
            self.outages.append((self.seconds, float(frame.time)))
        elif self.frame_count:
            self._active_seconds += now - self.last_frame_at
        for timeline, thresholds, (_, detections) in zip(self.timelines, self._thresholds, results, strict=True):
            self.below_threshold_count += int((~detections.meets_thresholds(thresholds)).sum())
            timeline.add_frame(float(frame.time), detections.class_ids.tolist(), follows_outage)
        self.latest_results = [(output_frame.picture, detections) for output_frame, detections in results]
        self.seconds = float(frame.time)
        self.last_frame_at = now
        self.frame_count += 1
        self.dropped_count += frame.dropped
