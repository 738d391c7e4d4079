"""Decoding of a video file, or of one connection to a stream, into timestamped frames as displayed."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from fractions import Fraction
from itertools import chain

import av

from serve.base.console import log
from serve.base.counts import format_count
from serve.base.environment import get_codec_thread_count
from serve.base.errors import LowsightError
from serve.media.video.address import Address, Location
from serve.media.video.clock import VideoClock, to_fraction
from serve.media.video.containers import (
    demux_packets,
    has_known_length,
    is_file_download,
    open_container,
    select_video_stream,
)
from serve.media.video.display import apply_display_transforms
from serve.media.video.frame import Frame
from serve.media.video.keyframe_gate import KeyframeGate
from serve.media.video.options import READ_TIMEOUT_SECONDS
from serve.media.video.packet_loss import detect_packet_loss

DEFAULT_FRAME_RATE = Fraction(25)
# Containers round their duration, and include a longer audio stream in it.
DURATION_TOLERANCE_SECONDS = 1.0
# Decoding starts at a keyframe, and cameras that save bandwidth have long keyframe intervals.
DECODE_TIMEOUT_SECONDS = 60
CAMERA_POLL_SECONDS = 0.005

PacketHandler = Callable[[av.Packet, bool], None]
"""Called before decoding with each video packet, and with whether the source is live."""


class VideoReader(AbstractContextManager["VideoReader"]):
    """Yields every frame in order. A live connection ends after `read_timeout` seconds without video.

    With `is_camera`, a URL is live unless it is a file download, because snapshots, ended HLS playlists and some RTSP
    cameras also report a duration or size.
    """

    interrupt = None
    """None, unlike `LiveFrameBuffer.interrupt`: only a live reader blocks while waiting for frames."""

    def __init__(self, location: Location, read_timeout: float = READ_TIMEOUT_SECONDS, is_camera: bool = False) -> None:
        self.location = location
        self._read_timeout = read_timeout
        self._container = open_container(location, read_timeout)
        try:
            self.stream = stream = select_video_stream(self._container, location)
        except LowsightError:
            self._container.close()
            raise
        self.is_hls = self._container.format.name == "hls"
        self.has_known_length = has_known_length(self._container)
        is_recording = (self.has_known_length and not is_camera) or is_file_download(self._container)
        self.is_live = isinstance(location, Address) and not is_recording
        # Frame threading adds one frame of latency for each thread.
        stream.codec_context.thread_type = "SLICE" if self.is_live else "AUTO"
        stream.codec_context.thread_count = get_codec_thread_count()
        self.rate = to_fraction(stream.guessed_rate) or to_fraction(stream.average_rate) or DEFAULT_FRAME_RATE
        self.time_base = to_fraction(stream.time_base) or 1 / self.rate
        self.expected_frame_count = stream.frames or None
        self.clock = VideoClock(self.time_base, self.rate, self._container.format.name)
        self.is_finished = False
        self.damage: str | None = None
        """After the last frame of a damaged file, a description such as "is truncated at 2.00 s of 8.00 s"."""
        self.stop_event = threading.Event()
        """Set it from any thread to stop a live source at the next packet of any stream."""
        self.on_packet: PacketHandler | None = None
        self.gate: KeyframeGate | None = None
        """If set, skips the decoding of a live source's inter frames while the scene is static."""
        self._first_damage_time: Fraction | None = None
        self._read_failed = False
        self._last_frame_time = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._container.close()

    def __iter__(self) -> Iterator[Frame]:
        frame_count = 0
        try:
            pixel_aspect = to_fraction(self.stream.sample_aspect_ratio)
            for frame_count, image in enumerate(apply_display_transforms(self._iter_timed_frames(), pixel_aspect), 1):
                assert image.pts is not None and image.time_base is not None
                yield Frame(frame_count - 1, image.pts * image.time_base, image)
        except av.FFmpegError as error:
            raise LowsightError(f"Cannot convert frame {frame_count} of {self.location}: {error.strerror}.") from None
        if not frame_count:
            raise LowsightError(f"{self.location} has no frame that can be decoded.")
        if not self.is_live:
            self.report_damage(frame_count)
        self.is_finished = True

    def _iter_timed_frames(self) -> Iterator[av.VideoFrame]:
        for frame in self.iter_decoded_frames():
            # AVI stores timestamps in decoding order, which B-frames make unusable.
            is_reordered = self._container.format.name == "avi" and self.stream.codec_context.has_b_frames
            frame.pts = self.clock.advance_pts(None if is_reordered and self.clock.offsets else frame.pts)
            frame.time_base = self.time_base
            yield frame
            self._last_frame_time = time.monotonic()

    def iter_packets(self) -> Iterator[av.Packet]:
        """Yield a file's video packets without decoding them. The caller must advance `clock`."""
        try:
            yield from (packet for packet in self._iter_file_packets() if packet.size)
        except av.FFmpegError:
            self._record_damage()

    def iter_decoded_frames(self) -> Iterator[av.VideoFrame]:
        """Yield the decoder's frames, without display transforms or corrected timestamps."""
        try:
            if self.gate and self.is_live and not self.is_hls:
                yield from self.gate.decode_frames(self.stream, self._iter_video_packets(), self._decode_packet)
            else:
                yield from chain.from_iterable(map(self._decode_packet, self._iter_video_packets()))
        except av.FFmpegError:
            self._read_failed = True
            self._record_damage()
            yield from self._decode_packet(None)

    def _iter_video_packets(self) -> Iterator[av.Packet]:
        for packet in self._iter_live_packets() if self.is_live else self._iter_file_packets():
            if self.on_packet:
                self.on_packet(packet, self.is_live)
            yield packet

    def _iter_file_packets(self) -> Iterator[av.Packet]:
        return detect_packet_loss(
            demux_packets(self._container, self.stream), self._container.format.name, self._record_damage
        )

    def _iter_live_packets(self) -> Iterator[av.Packet]:
        """Yield video packets until they stop. FFmpeg's own timeout is not enough, because audio alone resets it."""
        last_packet_time = time.monotonic()
        for packet in self._poll_packets():
            if packet is not None and packet.stream_index == self.stream.index:
                yield packet
                last_packet_time = time.monotonic()
            is_timed_out = not self.is_hls and time.monotonic() - last_packet_time > self._read_timeout
            is_undecodable = time.monotonic() - self._last_frame_time > DECODE_TIMEOUT_SECONDS
            if is_timed_out or is_undecodable or self.stop_event.is_set():
                return

    def _poll_packets(self) -> Iterator[av.Packet | None]:
        """Yield the packets of every stream, and None whenever a non-blocking device (AVFoundation) has none ready."""
        while True:
            try:
                yield from demux_packets(self._container)
                return
            except av.BlockingIOError:
                time.sleep(CAMERA_POLL_SECONDS)
                yield None

    def _decode_packet(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        try:
            frames = self.stream.decode(packet)
        except av.FFmpegError:
            self._record_damage()
            return []
        if any(frame.is_corrupt for frame in frames):
            self._record_damage()
        return frames

    def _record_damage(self) -> None:
        if self._first_damage_time is None:
            self._first_damage_time = self.clock.time

    def report_damage(self, frame_count: int) -> None:
        """Set `damage` and warn if the file was corrupt or truncated. Raise an error for an incomplete download."""
        end_time = self.clock.time
        header_duration = self.stream.duration * self.time_base if self.stream.duration else None
        if header_duration is None and len(self._container.streams) == 1 and self._container.duration:
            header_duration = Fraction(self._container.duration, av.time_base) - self.clock.offsets[0]
        # The header's duration is wrong for concatenated recordings.
        is_concatenated = len(self.clock.offsets) > 1
        is_complete = is_concatenated or (self.expected_frame_count and frame_count >= self.expected_frame_count)
        tolerance = DURATION_TOLERANCE_SECONDS + 1 / self.rate
        is_truncated = header_duration and not is_complete and header_duration - end_time > tolerance
        if isinstance(self.location, Address) and (is_truncated or self._read_failed):
            raise LowsightError(
                f"The download of {self.location} was interrupted at {float(end_time):.2f} s. Retry it."
            )
        if is_truncated:
            self.damage = f"is truncated at {float(end_time):.2f} s of {float(header_duration or 0):.2f} s"
        elif self._first_damage_time is not None:
            self.damage = f"is damaged near {float(self._first_damage_time):.2f} s"
        if self.damage:
            frame_count_text = format_count(frame_count, "frame was", "frames were")
            log.warning("%s %s; %s read.", self.location, self.damage, frame_count_text)
