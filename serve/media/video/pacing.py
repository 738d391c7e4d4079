"""Real-time playback of streams that arrive in whole segments, such as HLS."""

import time
from collections import deque
from fractions import Fraction

# A longer interval between two frames is a gap in the stream, and is clamped.
MAX_WAIT_SECONDS = 2.0
# A frame later than this was delayed by the network. The schedule shifts, because catching up would drop frames.
MAX_LATENESS_SECONDS = 0.25
# Each shift adds latency. Above this total, playback runs at `CATCH_UP_SPEED` to reduce it.
MAX_ADDED_DELAY_SECONDS = 10.0
CATCH_UP_SPEED = 1.1
HISTORY_LENGTH = 2000


class Pacer:
    """Schedules the presentation time of each frame, across reconnections."""

    def __init__(self) -> None:
        self._played: deque[Fraction] = deque(maxlen=HISTORY_LENGTH)
        self._due_time = self._added_delay = 0.0

    def has_played(self, timestamp: Fraction) -> bool:
        """Return True if `timestamp` was already scheduled. A reconnection may repeat the newest segment."""
        return bool(self._played) and timestamp <= self._played[-1] and timestamp in self._played

    def schedule_frame(self, timestamp: Fraction) -> float:
        """Schedule the frame with the stream time `timestamp`, and return the seconds until it is due."""
        now = time.monotonic()
        if not self._played:
            self._due_time = now
        else:
            step = min(max(float(timestamp - self._played[-1]), 0), MAX_WAIT_SECONDS)
            wait = step / CATCH_UP_SPEED if self._added_delay > MAX_ADDED_DELAY_SECONDS else step
            due_time = now if now - (self._due_time + wait) > MAX_LATENESS_SECONDS else self._due_time + wait
            self._added_delay = min(self._added_delay + due_time - self._due_time - step, 2 * MAX_ADDED_DELAY_SECONDS)
            self._due_time = due_time
        self._played.append(timestamp)
        return max(0.0, self._due_time - now)
