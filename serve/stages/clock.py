"""The tracker's clock, which scales its timeouts with the frame interval."""

import statistics
from collections import deque

# Intervals are clamped to this, so a timeout of 2 s is never less than four frames.
MAX_STEP_SECONDS = 0.5
MIN_STEP_SECONDS = 0.001
# An interval this long, and this many times the median of the recent ones, is a gap in the recording.
MIN_GAP_SECONDS = 5.0
MIN_GAP_INTERVALS = 5


class Clock:
    """Converts frame times into the tracker's time, which is strictly increasing with bounded steps."""

    def __init__(self) -> None:
        self.now = 0.0
        self.follows_gap = False
        """Nothing was recorded for a while before this frame, as when a camera was lost."""
        self._frame_time: float | None = None
        self._intervals: deque[float] = deque(maxlen=9)

    def advance(self, frame_time: float) -> None:
        """Process the next frame, at `frame_time` seconds."""
        if self._frame_time is not None:
            interval = round(frame_time - self._frame_time, 9)  # Or rounding errors would depend on the time origin.
            self.follows_gap = interval > max(MIN_GAP_SECONDS, MIN_GAP_INTERVALS * (self.frame_interval or interval))
            self._intervals.append(interval)
            self.now += min(max(interval, MIN_STEP_SECONDS), MAX_STEP_SECONDS)
        self._frame_time = frame_time

    @property
    def frame_interval(self) -> float:
        """The median of the recent intervals between frames, in seconds. It is 0 before the second frame."""
        return statistics.median_low(self._intervals or [0])
