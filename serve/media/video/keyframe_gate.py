"""Keyframe-only decoding of a live stream while its scene is static.

Inter frames depend on their predecessors, so they cannot be skipped individually. Their packets are buffered instead,
and decoded afterwards only if the next keyframe differs from the previous one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from time import monotonic

import av
import numpy as np
from PIL import Image, ImageDraw

from serve.base.console import log
from serve.media.background import BackgroundModel, compute_luma
from serve.media.video.display import normalize_frame
from serve.media.video.rate_limit import RateLimiter

CODECS = ("h264", "hevc")
# Allows a keyframe interval of 4 s. With a longer one, events would be missed and clips would start late.
MAX_BUFFERED_SECONDS = 4.5
# Frames a second that are yielded from buffered packets.
CATCH_UP_FPS = 5

PacketDecoder = Callable[[av.Packet], Iterable[av.VideoFrame]]


class KeyframeGate:
    """Selects which packets of one camera are decoded, and when.

    Args:
        name: the camera's name, for log messages.
        ignored_polygons: regions, in normalised coordinates, in which changes are ignored.
    """

    def __init__(self, name: str, ignored_polygons: Sequence[Sequence[tuple[float, float]]] = ()) -> None:
        self._name = name
        self._ignored_polygons = ignored_polygons
        self._background = BackgroundModel(np.empty(0))
        self._has_warned = False
        self.deferred_arrival_time: float | None = None
        """The arrival time (`time.monotonic`) of the latest frame if its decoding was deferred, otherwise None."""

    def decode_frames(
        self, stream: av.VideoStream, packets: Iterable[av.Packet], decode: PacketDecoder
    ) -> Iterator[av.VideoFrame]:
        """Yield one connection's frames in order: all while the scene changes, and otherwise only the keyframes."""
        buffered: list[tuple[av.Packet, float]] = []
        backlog: _Backlog | None = None
        keyframe_time = None
        self._background = BackgroundModel(np.empty(0))
        with suppress(av.FFmpegError):  # The connection was lost. Buffered packets are still decoded below.
            for packet in packets:
                now = monotonic()
                static_frame = None
                is_overdue = keyframe_time is not None and now - keyframe_time > MAX_BUFFERED_SECONDS
                if packet.is_keyframe or is_overdue:
                    backlog = None
                if packet.is_keyframe and stream.codec_context.name in CODECS:
                    keyframe_time = now
                    static_frame = self._filter_static(_decode_keyframe(stream, packet))
                    if static_frame and is_overdue:
                        self._warn_of_long_intervals()
                if static_frame and not is_overdue:
                    buffered = [(packet, now)]
                    yield static_frame
                elif buffered:
                    buffered.append((packet, now))
                    if packet.is_keyframe or is_overdue:
                        backlog = _Backlog(stream, buffered, decode)
                        buffered = []
                        yield from self._yield_deferred(backlog.decode_buffered())
                elif backlog:
                    yield from self._yield_deferred(backlog.decode_next(packet, now))
                else:
                    yield from decode(packet)
        if len(buffered) > 1:
            yield from self._yield_deferred(_Backlog(stream, buffered, decode).decode_buffered())

    def _yield_deferred(self, frames: Iterator[tuple[av.VideoFrame, float]]) -> Iterator[av.VideoFrame]:
        for frame, arrival_time in frames:
            self.deferred_arrival_time = arrival_time
            yield frame
        self.deferred_arrival_time = None

    def _filter_static(self, image: av.VideoFrame | None) -> av.VideoFrame | None:
        """Return `image` if it differs from the previous keyframe only by noise, otherwise None."""
        if not image or (self._ignored_polygons and image.rotation):  # The polygons refer to the rotated image.
            self._background = BackgroundModel(np.empty(0))
            return None
        luma = compute_luma(normalize_frame(image))
        mask = Image.new("1", luma.shape[::-1], 1)
        for polygon in self._ignored_polygons:
            ImageDraw.Draw(mask).polygon((np.array(polygon) * mask.size).ravel().tolist(), fill=0)
        cells = luma[np.asarray(mask)]
        is_static = cells.size > 0 and self._background.compute_change(cells).max() <= 1
        self._background.update(cells)
        return image if is_static else None

    def _warn_of_long_intervals(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s sent keyframes over %g s apart, so the frames between were all decoded. "
                "Set its keyframe interval to 1 or 2 s.",
                self._name,
                MAX_BUFFERED_SECONDS,
            )


class _Backlog:
    """Decodes buffered packets and those that follow. Yields (frame, arrival time), at most `CATCH_UP_FPS` a second."""

    def __init__(self, stream: av.VideoStream, buffered: list[tuple[av.Packet, float]], decode: PacketDecoder) -> None:
        stream.codec_context.flush_buffers()  # The decoder may hold frames from before the static period.
        self._buffered = buffered
        self._decode = decode
        self._rate_limiter = RateLimiter(CATCH_UP_FPS)
        self._keyframe, start_time = buffered[0]
        _, self._arrival_time = buffered[-1]
        self._interval = (self._arrival_time - start_time) / (len(buffered) - 1)
        self._rate_limiter.accept_frame(start_time)

    def decode_buffered(self) -> Iterator[tuple[av.VideoFrame, float]]:
        while self._buffered:
            yield from self._decode_packet(*self._buffered.pop(0))

    def decode_next(self, packet: av.Packet, now: float) -> Iterator[tuple[av.VideoFrame, float]]:
        # The packet may have waited in the socket buffer, so estimate its arrival from the frame interval plus 10%.
        self._arrival_time = min(now, self._arrival_time + 1.1 * self._interval)
        return self._decode_packet(packet, self._arrival_time)

    def _decode_packet(self, packet: av.Packet, arrival_time: float) -> Iterator[tuple[av.VideoFrame, float]]:
        for frame in self._decode(packet):
            # The keyframe was already yielded. Skip it and any frame that is presented before it.
            is_new = frame.pts is None or self._keyframe.pts is None or frame.pts > self._keyframe.pts
            if is_new and self._rate_limiter.accept_frame(arrival_time):
                yield frame, arrival_time


def _decode_keyframe(stream: av.VideoStream, keyframe: av.Packet) -> av.VideoFrame | None:
    """Decode `keyframe` with a separate decoder, leaving the stream's state intact. Return None if it is corrupt."""
    decoder = av.CodecContext.create(stream.codec_context.name, "r")
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.extradata = stream.codec_context.extradata
    decoder.thread_count = 1
    with suppress(av.FFmpegError):
        return next((frame for frame in decoder.decode(keyframe) or decoder.decode(None) if not frame.is_corrupt), None)
    return None
