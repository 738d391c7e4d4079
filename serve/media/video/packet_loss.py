"""Detection of packet loss, excluding the boundaries between concatenated recordings."""

from collections.abc import Callable, Iterable, Iterator

import av

# Continuity counters restart where MPEG-TS files are concatenated. FFmpeg then flags a packet as corrupt, up to this
# many packets before the keyframe that starts the second recording.
MAX_PACKETS_BEFORE_BOUNDARY = 2


def detect_packet_loss(
    packets: Iterable[av.Packet], format_name: str, on_loss: Callable[[], None]
) -> Iterator[av.Packet]:
    """Yield `packets`, and call `on_loss` for a corrupt packet that no segment boundary explains."""
    lookahead = MAX_PACKETS_BEFORE_BOUNDARY if format_name == "mpegts" else 0
    corrupt_index: int | None = None
    for index, packet in enumerate(packets):
        if packet.is_keyframe:
            corrupt_index = None
        if packet.is_corrupt and corrupt_index is None:
            corrupt_index = index
        if corrupt_index is not None and index - corrupt_index >= lookahead:
            on_loss()
            corrupt_index = None
        yield packet
    if corrupt_index is not None:
        on_loss()
