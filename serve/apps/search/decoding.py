"""Decoding part of a video's packets: a keyframe, previews, a few frames a second, or the frames at given times."""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence, Set
from concurrent.futures import CancelledError
from contextlib import suppress
from itertools import chain

import av

from serve.apps.search.recording import Group, Packet, VideoFormat
from serve.media.resize import get_image_size
from serve.media.video.display import apply_display_transforms

# Non-reference frames are skipped only up to this frame interval. Beyond it, too few frames would be left.
MAX_SKIPPED_INTERVAL_SECONDS = 0.101
# FFmpeg's H.264 decoder conceals missing references with its last frame. Its HEVC decoder uses plain grey.
PREVIEW_CODECS = ("h264",)
PREVIEW_OPTIONS = {"flags": "+output_corrupt", "flags2": "+showall", "skip_loop_filter": "all"}
MAX_REORDER_DEPTH = 16


class PacketDecoder:
    """Decodes the packets of one video on the calling thread. Raises `CancelledError` once `stopped` is set."""

    def __init__(self, video: VideoFormat, stopped: threading.Event | None = None) -> None:
        self._video = video
        self._stopped = stopped
        self._keyframe_codec = self._open_codec({})
        self._preview_codec = self._open_codec(PREVIEW_OPTIONS)
        self._codec = self._open_codec({})
        self.damage_time: float | None = None
        """The time of the first packet that could not be decoded."""

    def decode_keyframe(self, group: Group) -> av.VideoFrame | None:
        """Return the first frame of `group`, or None if it is damaged or depends on earlier frames."""
        for frame in self._decode_independently(self._keyframe_codec, group[:1]):
            frame.pts = group[0].pts
            frame.time_base = self._video.time_base
            return frame
        return None

    def decode_previews(self, keyframe: Packet, packets: Sequence[Packet]) -> list[av.VideoFrame | None]:
        """Decode `keyframe` and then `packets`, without the frames between them. A frame that fails is None.

        The images are wrong, but each differs from the previous one wherever its packet encodes a change.
        """
        if self._video.codec not in PREVIEW_CODECS:
            return [None] * (1 + len(packets))
        self._preview_codec.reorder_depth = MAX_REORDER_DEPTH  # Or it drops frames that seem to be out of order.
        frames = {frame.pts: frame for frame in self._decode_independently(self._preview_codec, [keyframe, *packets])}
        return [frames.get(packet.pts) for packet in (keyframe, *packets)]

    def decode_at_rate(self, groups: Iterable[Group], fps: float) -> Iterator[av.VideoFrame]:
        """Yield the first decoded frame of each interval of 1 / `fps` seconds, counted from the file's start."""
        last_interval = -1.0
        max_step = float(MAX_SKIPPED_INTERVAL_SECONDS / self._video.time_base)

        def select_packets() -> Iterator[tuple[Packet, bool]]:
            last_dts = -math.inf
            for group in groups:
                # In MJPEG, every frame is a keyframe.
                if len(group) > 1 or self._video.get_time(group[0]) * fps // 1 > last_interval:
                    for packet in group:
                        yield packet, packet.dts - last_dts > max_step
                        last_dts = packet.dts

        for frame in self._decode_sequence(select_packets()):
            if self._video.get_time(frame) * fps // 1 > last_interval:
                last_interval = self._video.get_time(frame) * fps // 1
                yield frame

    def decode_at_times(self, groups: Sequence[Group], times: Set[float]) -> Iterator[tuple[float, av.VideoFrame]]:
        """Yield each of `times`, in order, with its frame as displayed. Frames that cannot be decoded are left out."""
        get_time = self._video.get_time
        ranges: list[range] = []
        for index, group in enumerate(groups):
            if selected := times & set(map(get_time, group)):
                start = index - 1 if index and min(selected) < get_time(group[0]) else index  # An open GOP.
                previous_stop = ranges[-1].stop if ranges else 0
                while start > previous_stop and not self.decode_keyframe(groups[start]):
                    start -= 1
                if ranges and start <= previous_stop:
                    start = ranges.pop().start
                ranges.append(range(start, index + 1))
        for indices in ranges:
            packets = [(packet, get_time(packet) in times) for index in indices for packet in groups[index]]
            while not packets[-1][1]:
                packets.pop()
            for frame in self._decode_sequence(packets):
                if get_time(frame) in times:
                    yield get_time(frame), self.convert_for_display(frame)

    def convert_for_display(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Convert a decoded `frame` as `detect` does: deinterlaced, rotated, and at the size of the file's first."""
        frames = [frame]
        if get_image_size(frame) != self._video.size_wh:
            # `apply_display_transforms` takes the size from its first frame.
            frames.insert(0, av.VideoFrame(*self._video.size_wh, frame.format.name))
            frames[0].pts = 0
            frames[0].time_base = self._video.time_base
        *_, image = apply_display_transforms(iter(frames), self._video.pixel_aspect, self._video.display_matrix)
        return image

    def _open_codec(self, options: dict[str, str]) -> av.VideoCodecContext:
        video = self._video
        codec = av.CodecContext.create(video.codec, "r")
        assert isinstance(codec, av.VideoCodecContext)
        codec.extradata = video.extradata
        codec.codec_tag = video.codec_tag
        codec.pix_fmt = video.pixel_format
        codec.width, codec.height = video.size_wh
        codec.bits_per_coded_sample = video.bits_per_coded_sample
        codec.thread_count = 1  # Segments are decoded in parallel.
        codec.options = dict(options)
        for name, value in video.colours.items():
            setattr(codec, name, value)
        return codec

    def _decode_sequence(self, packets: Iterable[tuple[Packet, bool]]) -> Iterator[av.VideoFrame]:
        """Decode consecutive packets, each with whether it is required. Other non-reference frames are skipped."""
        self._codec.flush_buffers()
        for packet, is_required in chain(packets, [(None, True)]):
            self._codec.skip_frame = "DEFAULT" if is_required else "NONREF"
            try:
                frames = self._codec.decode(packet and self._copy_packet(packet))
            except av.FFmpegError:
                frames = None
            if packet and self.damage_time is None and (frames is None or any(frame.is_corrupt for frame in frames)):
                self.damage_time = self._video.get_time(packet)
            for frame in frames or ():
                if frame.pts is not None:
                    frame.time_base = self._video.time_base
                    yield frame

    def _decode_independently(self, codec: av.VideoCodecContext, packets: Sequence[Packet]) -> list[av.VideoFrame]:
        """Return the undamaged frames of `packets`, decoded as if nothing came before or after them."""
        frames = []
        for packet in (*packets, None):
            with suppress(av.FFmpegError):
                frames += codec.decode(packet and self._copy_packet(packet))
        codec.flush_buffers()
        return [frame for frame in frames if not frame.is_corrupt]

    def _copy_packet(self, packet: Packet) -> av.Packet:
        if self._stopped and self._stopped.is_set():
            raise CancelledError
        copy = av.Packet(len(packet.content))  # Allocated by FFmpeg, with the padding that its decoders read into.
        copy.update(packet.content)
        copy.pts = packet.pts
        copy.dts = packet.dts
        return copy
