"""The buffer between the thread that receives a live source's frames and the thread that runs inference."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from fractions import Fraction

import av

from serve.media.video.address import Location
from serve.media.video.frame import Frame

# Deferred frames beyond these limits are dropped, which bounds the latency of an overloaded machine.
MAX_DEFERRED_FRAMES = 25
MAX_DEFERRED_SECONDS = 6
_BufferEntry = tuple[av.VideoFrame, float, int]
"""An image, its arrival time, and the number of frames received up to and including it."""


class LiveFrameBuffer(AbstractContextManager["LiveFrameBuffer"]):
    """Yields the newest frame, so that a slow consumer drops frames instead of accumulating latency."""

    time_base = Fraction(1, 1000)
    expected_frame_count = None

    def __init__(self, location: Location, rate: Fraction) -> None:
        self.location = location
        self.rate = rate
        self.is_lost = False
        """True from the loss of the connection until the next frame."""
        self.is_login_refused = False
        """True if the latest connection attempt received 401 or 403."""
        self.outage_count = 0
        """The number of times that the source has recovered from a lost connection."""
        self._condition = threading.Condition()
        self._stop_event = threading.Event()
        self._newest: _BufferEntry | None = None
        self._deferred: deque[_BufferEntry] = deque(maxlen=MAX_DEFERRED_FRAMES)
        self._received_count = 0
        self._error: Exception | None = None

    def __exit__(self, *_: object) -> None:
        self.interrupt()

    def put_frame(self, image: av.VideoFrame, deferred_arrival_time: float | None = None) -> None:
        """Replace the newest frame, or queue `image` if it has a `deferred_arrival_time`. Thread-safe."""
        with self._condition:
            self._received_count += 1
            if deferred_arrival_time is None:
                self._newest = image, time.monotonic(), self._received_count
            else:
                if self._newest:
                    self._deferred.append(self._newest)
                self._deferred.append((image, deferred_arrival_time, self._received_count))
                self._newest = None
            if self.is_lost:
                self.outage_count += 1
            self.is_lost = False
            self._condition.notify_all()

    def interrupt(self) -> None:
        """Stop the iteration. Thread-safe."""
        with self._condition:
            self._stop_event.set()
            self._condition.notify_all()

    def __iter__(self) -> Iterator[Frame]:
        consumed_count = 0
        start_time = None
        pts = -1
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._deferred or self._newest or self._stop_event.is_set())
                if self._error:
                    raise self._error
                if self._stop_event.is_set():
                    return
                while len(self._deferred) > 1 and time.monotonic() - self._deferred[0][1] > MAX_DEFERRED_SECONDS:
                    self._deferred.popleft()
                if self._deferred:
                    image, arrival_time, received_count = self._deferred.popleft()
                else:
                    assert self._newest
                    image, arrival_time, received_count = self._newest
                    self._newest = None
            # Use arrival times, because camera timestamps restart, drift, or are synthesised by the demuxer.
            start_time = start_time or arrival_time
            pts = max(pts + 1, round((arrival_time - start_time) / self.time_base))
            index = received_count - 1
            yield Frame(index, pts * self.time_base, image, arrival_time, dropped=index - consumed_count)
            consumed_count = received_count
