"""A video file as compressed packets, read once from start to end. Nothing seeks, since many files have no index."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av

from serve.base.errors import LowsightError
from serve.media.video.clock import to_fraction
from serve.media.video.display import get_display_matrix
from serve.media.video.reader import VideoReader

MAX_GROUP_BYTES = 2**31


class Packet(NamedTuple):
    """One compressed frame. Its timestamps count from the file's first frame."""

    content: bytes
    pts: int
    dts: int


Group = list[Packet]
"""A group of pictures (GOP): a keyframe and the packets up to the next one, in decoding order."""


@dataclass(frozen=True)
class VideoFormat:
    """The codec parameters needed to decode a file's packets without the file."""

    codec: str
    extradata: bytes | None
    codec_tag: str
    bits_per_coded_sample: int
    size_wh: tuple[int, int]
    pixel_format: str
    colours: dict[str, int]
    pixel_aspect: Fraction | None
    display_matrix: bytes | None
    time_base: Fraction

    def get_time(self, packet: Packet | av.VideoFrame) -> float:
        """Return the presentation time of a packet, or of its decoded frame, in seconds."""
        assert packet.pts is not None
        return packet.pts * self.time_base.numerator / self.time_base.denominator


def read_format(path: Path) -> VideoFormat:
    """Return the format of the video at `path`. Part of it is read from the first decoded frame."""
    with VideoReader(path) as reader:
        if (frame := next(reader.iter_decoded_frames(), None)) is None:
            raise LowsightError(f"{path} has no frame that can be decoded.")
        codec = reader.stream.codec_context
        return VideoFormat(
            codec.name,
            codec.extradata,
            codec.codec_tag,
            codec.bits_per_coded_sample,
            (frame.width, frame.height),
            frame.format.name,
            {name: int(getattr(frame, name)) for name in ("color_range", "color_trc", "color_primaries", "colorspace")},
            to_fraction(reader.stream.sample_aspect_ratio) or Fraction(1),
            get_display_matrix(frame),
            Fraction(reader.time_base),
        )


def read_groups(reader: VideoReader) -> Iterator[Group]:
    """Yield a file's GOPs, with the timestamps that `detect` gives their frames."""
    # AVI stores timestamps in decoding order.
    has_decode_order_times = reader.stream.container.format.name == "avi" and reader.stream.codec_context.has_b_frames
    origin = None
    last_dts = None
    for packets in _split_at_keyframes(reader):
        stored_pts = [packet.pts for packet in packets]
        order = list(range(len(packets)))
        if not (has_decode_order_times or None in stored_pts):
            order.sort(key=lambda index: stored_pts[index] or 0)
        sorted_pts = [
            reader.clock.advance_pts(None if has_decode_order_times else stored_pts[index]) for index in order
        ]
        pts = dict(zip(order, sorted_pts, strict=True))
        if origin is None:  # A file that was trimmed without encoding starts with frames that are not shown.
            origin = next((pts[index] for index in order if not packets[index].is_discard), None)
            if origin is None:
                continue
        delay = max(time - pts[index] for index, time in enumerate(sorted_pts))
        group = []
        for index, packet in enumerate(packets):
            dts = sorted_pts[index] - delay
            last_dts = dts if last_dts is None else max(dts, last_dts + 1)
            group.append(Packet(bytes(packet), pts[index] - origin, last_dts - origin))
        yield group


def _split_at_keyframes(reader: VideoReader) -> Iterator[list[av.Packet]]:
    """Yield the packets of each GOP. Those before the first keyframe cannot be decoded, and are dropped."""
    packets: list[av.Packet] = []
    byte_count = 0
    for packet in reader.iter_packets():
        if packet.is_keyframe and packets:
            yield packets
            packets = []
            byte_count = 0
        if packet.is_keyframe or packets:
            packets.append(packet)
            if (byte_count := byte_count + packet.size) > MAX_GROUP_BYTES:
                raise LowsightError(f"{reader.location} has over 2 GB between keyframes. Use `detect --track` on it.")
    if packets:
        yield packets
