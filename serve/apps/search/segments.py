"""Splitting a recording into segments that can be searched in parallel. The boundaries depend only on the file."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from serve.apps.search.decoding import PacketDecoder
from serve.apps.search.recording import Group, Packet, VideoFormat

MAX_SEGMENT_SECONDS = 60
MAX_SEGMENT_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Segment:
    """The frames of a recording after the keyframe at `start` seconds, up to and including the one at `end`."""

    video: VideoFormat
    groups: list[Group]
    """They begin before `start` if decoding cannot begin there."""
    start: float
    """Minus infinity for the first segment."""
    end: float
    """Infinity for the last segment."""

    def contains_time(self, time: float) -> bool:
        """Return whether the frame at `time` seconds belongs to the segment. A trimmed file's hidden frames do not."""
        return time >= 0 and self.start < time <= self.end

    def list_packets(self) -> list[Packet]:
        packets = (packet for group in self.groups for packet in group)
        return [packet for packet in packets if self.contains_time(self.video.get_time(packet))]

    def to_builtins(self) -> tuple[Any, ...]:
        """Return the segment as built-in types, which any cluster node can unpickle."""
        return asdict(self.video), [list(map(tuple, group)) for group in self.groups], self.start, self.end

    @classmethod
    def from_builtins(cls, video: dict[str, Any], groups: list[list[tuple]], start: float, end: float) -> "Segment":
        """The inverse of `to_builtins`."""
        return cls(VideoFormat(**video), [list(map(Packet._make, group)) for group in groups], start, end)


def split_segments(video: VideoFormat, groups: Iterable[Group]) -> Iterator[Segment]:
    """Yield segments that end at the first keyframe after `MAX_SEGMENT_SECONDS` or `MAX_SEGMENT_BYTES`."""
    decoder = PacketDecoder(video)
    current: list[Group] = []
    start = -math.inf
    byte_count = 0
    for group in groups:
        time = video.get_time(group[0])
        if current and (time - max(start, 0) >= MAX_SEGMENT_SECONDS or byte_count >= MAX_SEGMENT_BYTES):
            # In an open GOP, some frames that follow the keyframe in the file are presented before it.
            leading_packets = [packet for packet in group if packet.pts <= group[0].pts]
            yield Segment(video, [*current, leading_packets], start, time)
            # With intra refresh, a keyframe is not a whole image, so decoding needs the previous GOP.
            current = [] if decoder.decode_keyframe(group) else current[-1:]
            start = time
            byte_count = 0
        current.append(group)
        byte_count += sum(len(packet.content) for packet in group)
    if current:
        yield Segment(video, current, start, math.inf)
