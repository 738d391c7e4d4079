"""Sampling of evenly spaced bursts of frames from a video or an image sequence."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from serve.base.console import log
from serve.base.environment import get_cpu_count
from serve.media.images import Pixels, UnreadableImageError, read_image
from serve.media.inputs import load_rgb
from serve.media.video.clock import to_fraction
from serve.media.video.containers import open_container, select_video_stream
from serve.media.video.display import apply_display_transforms
from serve.media.video.reader import VideoReader

BURST_FRAMES = 3
# The time between a burst's frames: long enough for objects to move, and short enough to track them.
BURST_INTERVAL_SECONDS = 0.2
# A longer video is sampled by seeking to keyframes. A shorter one is decoded sequentially.
MIN_SEEK_DURATION_SECONDS = 120
MAX_FRAMES_DECODED_PER_BURST = 240
MAX_PACKETS_TO_KEYFRAME = 1000
# The maximum period of bursts that share a keyframe, because every frame between them must be decoded.
MAX_SHARED_KEYFRAME_PERIOD = 1.0


@dataclass(frozen=True)
class SampledFrame:
    """A sampled frame and the path of its source file."""

    rgb: Pixels
    origin: Path
    seconds: float | None = None
    """The time in the video, or None for an image file."""


Burst = list[SampledFrame]


def sample_image_bursts(images: list[Path], count: int, length: int, min_side: int) -> Iterator[Burst]:
    """Yield about `count` evenly spaced bursts of `length` images from `images`, which must be in time order.

    A JPEG may be decoded at reduced size, down to a longer side of `min_side`.
    """
    starts = range(0, len(images), length)
    for index in get_evenly_spaced_indices(len(starts), count):
        start = starts[index]
        burst = []
        for path in images[start : start + length]:
            try:
                burst.append(SampledFrame(read_image(path, min_side), path))
            except UnreadableImageError as error:
                log.warning("%s It is skipped.", error)
        yield burst


def read_video_duration(video: Path) -> float | None:
    """Return the duration in the container's header, in seconds. Return None if it has none, as in raw H.264."""
    with open_container(video) as container:
        return container.duration / av.time_base if container.duration and container.duration > 0 else None


def sample_video_bursts(video: Path, duration: float | None, count: int, length: int) -> Iterator[Burst]:
    """Yield about `count` evenly spaced bursts of `length` frames."""
    if duration and duration > min(MIN_SEEK_DURATION_SECONDS, 10 * count):
        bursts = _sample_by_seeking(video, duration, count, length)
        # Some files are not seekable, or have a single keyframe.
        first_bursts = list(islice(bursts, 2))
        if len(first_bursts) == min(count, 2):
            yield from first_bursts
            yield from bursts
            return
    yield from _sample_sequentially(video, duration or _measure_duration(video), count, length)


def get_evenly_spaced_indices(total: int, count: int) -> list[int]:
    """Divide `range(total)` into at most `count` equal intervals, and return the index at the centre of each."""
    count = min(count, total)
    return ((np.arange(count) + 0.5) * total / max(count, 1)).astype(int).tolist()


def _measure_duration(video: Path) -> float:
    with VideoReader(video) as reader:
        return float(sum(1 for _ in reader.iter_packets()) / reader.rate)


def _collect_bursts(
    video: Path, frames: Iterable[tuple[float, av.VideoFrame]], length: int, interval: float, period: float
) -> Iterator[Burst]:
    """Yield a burst every `period` seconds, of `length` frames that are `interval` seconds apart.

    `frames` holds (seconds, image) pairs. The last burst may be shorter.
    """
    burst: Burst = []
    burst_time = next_time = None
    for time, image in frames:
        if next_time is not None and time < next_time - 1e-3:
            continue
        if burst_time is None:
            burst_time = time
        burst.append(SampledFrame(load_rgb(image), video, time))
        next_time = time + interval
        if len(burst) == length:
            yield burst
            burst = []
            burst_time += period
            next_time = burst_time
    if burst:
        yield burst


def _sample_sequentially(video: Path, duration: float, count: int, length: int) -> Iterator[Burst]:
    # A short clip needs a shorter interval to yield enough frames.
    interval = min(BURST_INTERVAL_SECONDS, max(duration / (count * length), BURST_INTERVAL_SECONDS / 4))
    period = max(duration / count, interval * length)
    with VideoReader(video) as reader:
        frames = ((float(frame.time), frame.picture) for frame in reader)
        # The limit applies if the header understates the duration.
        yield from islice(_collect_bursts(video, frames, length, interval, period), 2 * count + 1)


def _sample_by_seeking(video: Path, duration: float, count: int, length: int) -> Iterator[Burst]:
    with open_container(video) as container:
        stream = select_video_stream(container, video)
        stream.codec_context.thread_type = "AUTO"
        stream.codec_context.thread_count = min(get_cpu_count(), 4)
        offset = (container.start_time or 0) / av.time_base
        spacing = duration / count
        groups = _group_by_keyframe(container, stream, [offset + spacing * (index + 0.5) for index in range(count)])
        if len(groups) < min(count, 2):
            return
        period = max(min(spacing, MAX_SHARED_KEYFRAME_PERIOD), BURST_INTERVAL_SECONDS * length)
        sampled_times = set[float | None]()
        for times in groups:
            burst_count = max(min(len(times), int(len(times) * spacing / period)), 1)
            with suppress(av.FFmpegError):  # Corrupt data loses only this group's bursts.
                container.seek(round(times[0] * av.time_base))
                images = apply_display_transforms(container.decode(stream), to_fraction(stream.sample_aspect_ratio))
                images = islice(images, burst_count * MAX_FRAMES_DECODED_PER_BURST)
                frames = (((image.time or 0) - offset, image) for image in images)
                new_frames = ((time, image) for time, image in frames if time not in sampled_times)
                bursts = _collect_bursts(video, new_frames, length, BURST_INTERVAL_SECONDS, period)
                for burst in islice(bursts, burst_count):
                    sampled_times.update(frame.seconds for frame in burst)
                    yield burst


def _group_by_keyframe(container: InputContainer, stream: av.VideoStream, times: list[float]) -> list[list[float]]:
    """Group `times` by the keyframe that seeking to them reaches, without decoding."""
    groups = defaultdict(list)
    for time in times:
        with suppress(av.FFmpegError):
            container.seek(round(time * av.time_base))
            packets = islice(container.demux(stream), MAX_PACKETS_TO_KEYFRAME)
            keyframe = next((packet for packet in packets if packet.is_keyframe), None)
            if keyframe is not None:
                groups[keyframe.dts if keyframe.pts is None else keyframe.pts].append(time)
    return list(groups.values())
