"""Assignment of audio packets to the segments of a file of concatenated recordings."""

from collections import deque
from collections.abc import Iterator
from fractions import Fraction

import av
from av.container import InputContainer

from serve.media.video.clock import is_discontinuity
from serve.media.video.containers import HEADERLESS_FORMATS, demux_packets, get_video_streams


def iter_audio_segments(container: InputContainer, audio: av.AudioStream) -> Iterator[tuple[av.Packet, int]]:
    """Yield each audio packet with its segment index. Video timestamps reveal the segments that have no audio."""
    video = get_video_streams(container)[:1] if container.format.name in HEADERLESS_FORMATS else []
    last_times: dict[int, Fraction] = {}
    audio_segment = video_segment = 0

    def starts_segment(packet: av.Packet) -> bool:
        if packet.dts is None or not packet.time_base:
            return False
        time = packet.dts * packet.time_base
        stream_index = packet.stream_index
        step = time - last_times.get(stream_index, time)
        last_times[stream_index] = time
        return is_discontinuity(step, container.format.name)

    def assign_segment(packet: av.Packet) -> tuple[av.Packet, int]:
        nonlocal audio_segment
        audio_segment = max(audio_segment + starts_segment(packet), video_segment)
        return packet, audio_segment

    # The demuxer emits video later than audio, so queue each audio packet until the video passes its byte offset.
    queued: deque[av.Packet] = deque()
    for packet in demux_packets(container, audio, *video):
        if not video:
            yield assign_segment(packet)
        elif packet.stream_index == audio.index:
            queued.append(packet)
        else:
            while queued and (packet.pos is None or (queued[0].pos or 0) < packet.pos):
                yield assign_segment(queued.popleft())
            video_segment += starts_segment(packet)
    yield from map(assign_segment, queued)
