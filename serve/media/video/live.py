"""Reading of live cameras and streams, with automatic reconnection."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from serve.base.console import log
from serve.base.errors import LowsightError
from serve.media.video.address import Address, Location
from serve.media.video.frame import Frame
from serve.media.video.keyframe_gate import KeyframeGate
from serve.media.video.live_buffer import LiveFrameBuffer
from serve.media.video.open_errors import LoginRefusedError
from serve.media.video.options import OPEN_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS
from serve.media.video.pacing import Pacer
from serve.media.video.reader import PacketHandler, VideoReader

# The delay after a connection that delivered frames. It is also the interval between requests for a snapshot.
RECONNECT_SECONDS = 0.25
RETRY_SECONDS = 1.0
# Cameras lock an account after repeated login failures.
LOGIN_RETRY_SECONDS = 60
# A connection that times out within this many frames may be to a low-rate camera, so the next gets a longer timeout.
LOW_RATE_FRAME_COUNT = 3
LOW_RATE_TIMEOUT_SECONDS = 12


def get_retry_seconds(error: Exception) -> float:
    """Return the delay between a connection attempt that failed with `error` and the next."""
    return LOGIN_RETRY_SECONDS if isinstance(error, LoginRefusedError) else RETRY_SECONDS


class LiveReader(LiveFrameBuffer):
    """Yields the newest frame of a camera. A background thread decodes and reconnects until the reader is closed."""

    def __init__(self, connection: VideoReader) -> None:
        super().__init__(connection.location, connection.rate)
        self._pacer = Pacer()
        self._is_reading_hls = False
        self._thread = threading.Thread(
            target=self._receive_frames, args=(connection,), name="lowsight-live", daemon=True
        )
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self.interrupt()
        self._thread.join(1)
        # An HLS read cannot be interrupted, and is safe to abandon. Any other read must be joined, because PyAV's
        # timeout callback calls into the interpreter, which may be shutting down.
        deadline = time.monotonic() + 2 * OPEN_TIMEOUT_SECONDS
        while self._thread.is_alive() and not self._is_reading_hls and time.monotonic() < deadline:
            self._thread.join(0.1)

    def _receive_frames(self, first_connection: VideoReader) -> None:
        connection: VideoReader | None = first_connection
        try:
            while connection:
                connection.on_packet = first_connection.on_packet
                connection.gate = first_connection.gate
                frame_count = self._read_until_lost(connection)
                connection = self._reconnect(frame_count)
        except Exception as error:
            self._error = error
            self.interrupt()

    def _reconnect(self, frame_count: int) -> VideoReader | None:
        """Reconnect after a connection that delivered `frame_count` frames. Return None if interrupted."""
        delay = RECONNECT_SECONDS if frame_count else RETRY_SECONDS
        read_timeout = READ_TIMEOUT_SECONDS if frame_count > LOW_RATE_FRAME_COUNT else LOW_RATE_TIMEOUT_SECONDS
        while not self._stop_event.wait(delay):
            try:
                connection = VideoReader(self.location, read_timeout, is_camera=True)
            except LowsightError as error:
                self.is_login_refused = isinstance(error, LoginRefusedError)
                self._mark_lost()
                if self.is_login_refused:
                    log.warning("%s", error)
                delay = get_retry_seconds(error)
            else:
                self.is_login_refused = False
                return connection
        return None

    def _read_until_lost(self, connection: VideoReader) -> int:
        """Buffer the frames of `connection` until it ends, and return their count."""
        initial_count = self._received_count
        connection.stop_event = self._stop_event
        with connection, suppress(LowsightError):
            # An ended playlist has only old segments. The next broadcast may reuse its timestamps, so reset the pacer.
            if connection.is_hls and connection.has_known_length:
                self._pacer = Pacer()
                self._mark_lost(": its HLS playlist has ended")
                return 0
            self._is_reading_hls = connection.is_hls
            for frame in self._pace_frames(connection) if connection.is_hls else connection:
                if self._stop_event.is_set():
                    break
                if self.is_lost:
                    log.info("%s is back.", self.location)
                self.put_frame(frame.picture, connection.gate.deferred_arrival_time if connection.gate else None)
        self._is_reading_hls = False
        frame_count = self._received_count - initial_count
        is_snapshot = frame_count == 1 and isinstance(self.location, Address) and self.location.is_http
        if not is_snapshot:
            self._mark_lost()
        return frame_count

    def _mark_lost(self, detail: str = "") -> None:
        if not self.is_lost and not self._stop_event.is_set():
            self.is_lost = True
            log.warning("Lost %s%s. Reconnecting.", self.location, detail)

    def _pace_frames(self, connection: VideoReader) -> Iterator[Frame]:
        """Yield frames in real time, skipping those that an earlier connection delivered."""
        for frame in connection:
            timestamp = connection.clock.offsets[-1] + frame.time
            if not self._pacer.has_played(timestamp):
                self._stop_event.wait(self._pacer.schedule_frame(timestamp))
                yield frame


Reader = VideoReader | LiveFrameBuffer


def open_video(
    location: Location,
    on_packet: PacketHandler | None = None,
    gate: KeyframeGate | None = None,
    is_camera: bool = False,
) -> Reader:
    """Open a file, stream or camera. Only live sources drop frames. See `VideoReader` for `is_camera`."""
    reader = VideoReader(location, is_camera=is_camera)
    reader.on_packet = on_packet
    reader.gate = gate
    return LiveReader(reader) if reader.is_live else reader
