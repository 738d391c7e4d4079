"""Frame rate limiting."""

import math


class RateLimiter:
    """Accepts `rate` frames a second on average, even if they arrive at irregular intervals."""

    def __init__(self, rate: float) -> None:
        self._interval = 1 / rate
        self._due_time = -math.inf

    def accept_frame(self, seconds: float) -> bool:
        """Return True if the frame at time `seconds` is to be kept. Call it once for each frame, in order."""
        if seconds < self._due_time:
            return False
        # A late frame does not delay the next, unless the two would be under half an interval apart.
        self._due_time = max(self._due_time + self._interval, seconds + self._interval / 2)
        return True
