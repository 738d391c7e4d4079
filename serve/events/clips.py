"""Event clips for `watch` and `search`, remuxed from a video's buffered packets."""

import io
import math
import threading
from collections import deque
from contextlib import suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import av
from av.container import OutputContainer

from serve.base.errors import LowsightError
from serve.base.files import get_partial_path
from serve.media.video.transcode import transcode_for_browser
from serve.media.video.writer import MP4_OPTIONS

PRE_ROLL_SECONDS = POST_ROLL_SECONDS = 3
DEFAULT_MAX_SECONDS = 300
# Covers the pre-roll and the time that it takes to confirm an event.
BUFFER_SECONDS = 10


class ClipPacket(NamedTuple):
    """One compressed frame. `time` is in seconds on the events' clock; `pts` and `dts` are in the time base."""

    time: float
    content: bytes
    pts: int
    dts: int
    is_keyframe: bool


class Clip:
    """One open clip file, shared by overlapping events. `start_time` is the time of its first frame."""

    def __init__(self, name: str, path: Path, template: av.VideoStream, first: ClipPacket, max_seconds: float) -> None:
        self.name = name
        self.start_time = self.end_time = self.expiry_time = first.time
        self.error: Exception | None = None
        self._max_seconds = max_seconds
        self._time_base = template.time_base
        self._first_pts = first.pts
        self._last_dts = first.dts
        self._pending: deque[ClipPacket] = deque()
        format_name = template.container.format.name
        options = MP4_OPTIONS | {"frag_duration": "1000000"} if format_name == "mp4" else {}
        self._container = av.open(path.absolute(), "w", format_name, container_options=options)
        self._stream = _copy_stream(template, self._container)

    def extend(self, first_time: float, last_time: float, now: float = -math.inf) -> None:
        """Cover an event up to `last_time`. Passing `now` keeps the clip open while its object is undetected."""
        limit = max(first_time, self.start_time) + self._max_seconds
        self.end_time = max(self.end_time, min(last_time + POST_ROLL_SECONDS, limit))
        self.expiry_time = max(self.expiry_time, self.end_time, min(now, limit))

    def write(self, *packets: ClipPacket) -> None:
        """Queue `packets`, and mux the queue up to `end_time`. A failure sets `error`."""
        self._pending.extend(packets)
        try:
            while self._pending and self._pending[0].time <= self.end_time and not self.error:
                self._mux(self._pending.popleft())
        except (av.FFmpegError, OSError) as error:
            self.error = error

    def close(self) -> None:
        """Write the rest of the file. A failure sets `error`."""
        self.write()
        try:
            self._container.close()
        except (av.FFmpegError, OSError) as error:
            self.error = self.error or error

    def _mux(self, source: ClipPacket) -> None:
        packet = av.Packet(source.content)
        packet.stream = self._stream
        packet.time_base = self._time_base
        packet.pts = max(source.pts, source.dts) - self._first_pts
        packet.dts = source.dts - self._first_pts
        packet.duration = max(source.dts - self._last_dts, 1)  # Players drop a last frame that has no duration.
        packet.is_keyframe = source.is_keyframe
        self._last_dts = source.dts
        self._container.mux(packet)


class ClipRecorder:
    """Buffers one video's packets and writes clips under `output_directory`. Thread-safe.

    The reader calls `set_stream` and `append`. The detector, which lags behind it, calls `record` and `advance`.
    A clip follows each event for at most `max_seconds`.
    """

    def __init__(self, output_directory: Path, max_seconds: float, max_buffer_bytes: int) -> None:
        self._output_directory = output_directory
        self._max_seconds = max_seconds
        self._max_buffer_bytes = max_buffer_bytes
        self._lock = threading.RLock()
        self._template: av.VideoStream | None = None
        self._gops: deque[list[ClipPacket]] = deque()
        self._buffer_bytes = 0
        self.open_clips: list[Clip] = []

    def set_stream(self, stream: av.VideoStream, time_base: Fraction) -> None:
        """Close the open clips and start on `stream`. Raises `LowsightError` if no container supports its codec."""
        with self._lock:
            self.advance()
            # The source stream is freed on disconnection, so keep a copy. Clips that are not MP4 are transcoded later.
            for format_name in ("mp4", "avi" if stream.container.format.name == "avi" else "nut", "matroska"):
                with suppress(ValueError):
                    self._template = _copy_stream(stream, av.open(io.BytesIO(), "w", format_name))
                    self._template.time_base = time_base
                    return
            raise LowsightError(f"Cannot record clips of the codec {stream.codec_context.name}. Use H.264.")

    def append(self, packet: ClipPacket) -> None:
        """Add the next packet in decoding order."""
        with self._lock:
            for clip in self.open_clips:
                clip.write(packet)
            if packet.is_keyframe:
                self._gops.append([])
            if self._gops:
                self._gops[-1].append(packet)
                self._buffer_bytes += len(packet.content)
            while self._buffer_bytes > self._max_buffer_bytes:
                self._drop_oldest_gop()

    def record(self, name: str, first_time: float, last_time: float) -> Clip | None:
        """Return the clip for a new event: an overlapping one, or a new one at the relative path `name`."""
        with self._lock:
            start_time = first_time - PRE_ROLL_SECONDS
            clip = self.open_clips[-1] if self.open_clips else None
            if not clip or clip.error or start_time > min(clip.end_time, clip.start_time + self._max_seconds):
                gops = [gop for gop in self._gops if gop[-1].time >= first_time - BUFFER_SECONDS]
                del gops[: max(sum(gop[0].time <= start_time for gop in gops) - 1, 0)]
                if not (self._template and gops) or not (path := self._create_path(name)):
                    return None
                clip = Clip(name, path, self._template, gops[0][0], self._max_seconds)
                clip.write(*chain.from_iterable(gops))
                self.open_clips.append(clip)
            clip.extend(first_time, last_time)
            clip.write()
            return None if clip.error else clip

    def advance(self, now: float = math.inf) -> None:
        """Close the clips that failed or expired before `now`, and release old packets. By default, all of both."""
        with self._lock:
            for clip in [clip for clip in self.open_clips if clip.error or clip.expiry_time < now]:
                self.open_clips.remove(clip)
                clip.close()
                self._finish_clip(clip)
            # The newest GOP may be incomplete, and later packets depend on it.
            while len(self._gops) > (now < math.inf) and self._gops[0][-1].time < now - BUFFER_SECONDS:
                self._drop_oldest_gop()

    def _drop_oldest_gop(self) -> None:
        self._buffer_bytes -= sum(len(packet.content) for packet in self._gops.popleft())

    def _create_path(self, name: str) -> Path | None:
        """Return the path at which to write the clip `name`, or None to skip it."""
        (self._output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        return get_partial_path(self._output_directory / name)

    def _finish_clip(self, clip: Clip) -> None:
        """Transcode a closed clip if necessary and give it its final name, or raise its error."""
        temporary_path = get_partial_path(self._output_directory / clip.name)
        try:
            if clip.error:
                raise clip.error
            transcode_for_browser(temporary_path)
            temporary_path.replace(self._output_directory / clip.name)
        finally:
            temporary_path.unlink(missing_ok=True)


def _copy_stream(source: av.VideoStream, container: OutputContainer) -> av.VideoStream:
    stream = container.add_stream_from_template(source, opaque=True)
    if source.codec_context.name == "rawvideo":  # Only the tag records its pixel format.
        stream.codec_context.codec_tag = source.codec_context.codec_tag
    return stream
