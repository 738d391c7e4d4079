"""A camera's clip recorder, which repairs packet timestamps and stores clips under retention."""

import errno
import os
import time
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av

from serve.apps.watch.storage.files import FileStore
from serve.base.errors import LowsightError
from serve.events.clips import BUFFER_SECONDS, Clip, ClipPacket, ClipRecorder
from serve.media.video.clock import is_discontinuity
from serve.media.video.containers import RAW_FORMATS
from serve.media.video.reader import DEFAULT_FRAME_RATE

MAX_BUFFER_BYTES = 128 * 2**20
ARRIVAL_TIME_BASE = Fraction(1, 1000)


class CameraClipRecorder(ClipRecorder):
    """Never raises on a storage failure: it reports the loss, so that alerts continue."""

    def __init__(self, files: FileStore) -> None:
        super().__init__(files.directory, files.retain.clip_seconds, MAX_BUFFER_BYTES)
        self.is_live = True
        """If True, times are from `time.monotonic`; otherwise they are seconds from the file's first frame."""
        self._files = files
        self._source: av.VideoStream | None = None
        self._parameters: tuple[object, ...] = ()
        self._previous: ClipPacket | None = None
        self._offset = 0

    def add_packet(self, packet: av.Packet) -> None:
        """Add a demuxed packet. Each connection starts at its first keyframe."""
        is_new_source = packet.stream is not self._source
        if not packet.size or (is_new_source and not packet.is_keyframe):
            return
        with self._lock:
            if is_new_source:
                self._set_source(packet)
            self._previous = self._copy_packet(packet, is_new_source)
            if not self._files.has_space:
                for clip in self.open_clips:
                    clip.error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self.append(self._previous)

    def record(self, name: str, first_time: float, last_time: float) -> Clip | None:
        with self._lock:
            is_buffered = any(
                gop[0].time <= last_time and gop[-1].time >= first_time - BUFFER_SECONDS for gop in self._gops
            )
            if self._template and is_buffered:
                return super().record(name, first_time, last_time)
            self._files.report_loss(name, "no_video", "no keyframe is buffered, or the codec is unsupported")
            return None

    def _set_source(self, packet: av.Packet) -> None:
        """Switch to `packet`'s stream. Open clips continue, unless the stream's parameters change."""
        assert isinstance(packet.stream, av.VideoStream)
        self._source = stream = packet.stream
        self._format_name = stream.container.format.name
        # Streams such as MJPEG over HTTP have no timestamps, and FFmpeg invents them at 25 frames a second.
        self._is_timed_by_arrival = self.is_live and self._format_name in (*RAW_FORMATS.split(","), "image2")
        time_base = ARRIVAL_TIME_BASE if self._is_timed_by_arrival else packet.time_base
        self._time_base = Fraction(time_base.numerator, time_base.denominator)
        self._frame_ticks = round(
            1 / (stream.guessed_rate or stream.average_rate or DEFAULT_FRAME_RATE) / self._time_base
        )
        context = stream.codec_context
        parameters = (context.name, context.extradata, context.width, context.height, self._time_base)
        if parameters != self._parameters:
            self._parameters = parameters
            self._template = None
            for clip in self.open_clips:
                self._files.report_loss(clip.name, "no_video", "truncated, since the stream's format changed")
            with suppress(LowsightError):  # `record` reports each missing clip.
                self.set_stream(stream, self._time_base)

    def _copy_packet(self, packet: av.Packet, is_new_source: bool) -> ClipPacket:
        """Copy `packet` with monotonic timestamps. Sources omit, repeat and restart them, which MP4 forbids."""
        now = time.monotonic()
        previous = self._previous
        dts = packet.dts
        pts = dts if packet.pts is None else packet.pts
        if self._is_timed_by_arrival:
            pts = dts = round(now / self._time_base)
        if previous is None:  # A file trimmed by an edit list starts with discarded packets before time 0.
            self._offset = 0 if packet.is_discard else -(pts or 0)
        elif is_new_source:
            self._offset = previous.pts + round((now - previous.time) / self._time_base) - (pts or 0)
        elif pts is None:
            pts = dts = previous.dts + self._frame_ticks - self._offset
        elif dts is not None and is_discontinuity(
            (dts + self._offset - previous.dts) * self._time_base, self._format_name
        ):
            self._offset = previous.dts + self._frame_ticks - dts
        pts = (pts or 0) + self._offset
        if previous:
            dts = previous.dts + 1 if dts is None else max(dts + self._offset, previous.dts + 1)
        else:
            dts = pts if dts is None else dts + self._offset
        seconds = now if self.is_live else float(pts * self._time_base)
        return ClipPacket(seconds, bytes(packet), pts, dts, packet.is_keyframe)

    def _create_path(self, name: str) -> Path | None:
        return self._files.create_file(name)

    def _finish_clip(self, clip: Clip) -> None:
        if clip.error:
            self._files.report_loss(clip.name, "write_failed", clip.error)
        self._files.finish_clip(clip.name)
