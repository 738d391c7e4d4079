"""Sampling diverse frames from footage of any length into a directory of JPEG files."""

import math
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import BaseModel

from serve.base.console import log, show_progress
from serve.base.errors import LowsightError
from serve.base.files import walk_files
from serve.media.images import is_image, read_size_and_orientation
from serve.media.video.burst_sampling import (
    BURST_FRAMES,
    BURST_INTERVAL_SECONDS,
    Burst,
    SampledFrame,
    get_evenly_spaced_indices,
    read_video_duration,
    sample_image_bursts,
    sample_video_bursts,
)
from serve.media.video.containers import is_video
from train.data.dataset import Sample
from train.data.time_order import get_natural_sort_key
from train.footage.scenes import compute_descriptor

# This multiple of the requested frames is read at even intervals, and the most diverse are kept.
OVERSAMPLING = 2
JPEG_QUALITY = 92
MAX_STEM_LENGTH = 60


class FootageFrame(BaseModel):
    """A sampled frame. Frames are listed in time order within each source."""

    file: str
    size_wh: tuple[int, int]
    origin: str
    """The video or image that it came from."""
    seconds: float | None
    burst: int
    """The index of its burst of consecutive frames."""

    def to_sample(self, directory: Path) -> Sample:
        """Return the frame as a training sample without boxes."""
        no_boxes = np.zeros((0, 4), np.float32), np.zeros(0, np.int64), np.zeros(0, bool)
        return Sample(directory / self.file, self.size_wh, *no_boxes, split="train", model_labelled=True)


def parse_timestamp(image: Path) -> tuple[str, float] | None:
    """Parse the video name and the time in seconds from the file name of a sampled frame."""
    match = re.match(r"\d{5}-(.*)-(\d+_\d)s", image.stem)
    return (match[1], float(match[2].replace("_", "."))) if match else None


def find_footage(paths: Sequence[Path]) -> list[Path | list[Path]]:
    """List the sources in `paths`: each video, and each directory's images in time order."""
    videos: dict[Path, None] = {}
    images_by_directory = defaultdict(set)
    for path in paths:
        if not path.exists():
            raise LowsightError(f"There is no footage at {path}. Pass a video, or a directory of videos or images.")
        files = [file for file in (walk_files(path) if path.is_dir() else [path]) if is_image(file) or is_video(file)]
        if not files:
            raise LowsightError(f"{path} holds no video or image. Pass a video, or a directory of videos or images.")
        for file in files:
            if is_image(file):
                images_by_directory[file.parent].add(file)
            else:
                videos[file] = None
    sequences = [
        sorted(images, key=lambda file: get_natural_sort_key(file.name)) for images in images_by_directory.values()
    ]
    return [*videos, *sequences]


def sample_footage(
    paths: Sequence[Path], directory: Path, frame_count: int, side: int, burst_frames: int = BURST_FRAMES
) -> list[FootageFrame]:
    """Write up to `frame_count` frames into `directory`, with a longer side of at most `side` pixels."""
    directory.mkdir(parents=True, exist_ok=True)
    bursts: list[list[FootageFrame]] = []
    descriptors = []
    count = math.ceil(frame_count / burst_frames)
    sources = find_footage(paths)
    with show_progress("Sampling the footage", None) as advance:
        for burst in filter(None, _read_bursts(sources, OVERSAMPLING * count, burst_frames, side)):
            index = len(bursts)
            bursts.append(
                [_save_frame(frame, directory, index, index * burst_frames + i, side) for i, frame in enumerate(burst)]
            )
            descriptors.append(compute_descriptor(burst[0].rgb))
            advance()
    if not bursts:
        raise LowsightError("No frame of the footage can be read. Check that the files are complete.")
    kept = set(_select_diverse(np.stack(descriptors), count))
    for frame in (frame for index, burst in enumerate(bursts) if index not in kept for frame in burst):
        (directory / frame.file).unlink()
    return [frame for index in sorted(kept) for frame in bursts[index]]


def _read_bursts(sources: list[Path | list[Path]], count: int, length: int, side: int) -> Iterator[Burst]:
    sources = [sources[i] for i in get_evenly_spaced_indices(len(sources), count)]
    seconds = {}
    sizes = np.zeros(len(sources))
    for i, source in enumerate(sources):
        try:
            if isinstance(source, Path):
                seconds[source] = read_video_duration(source)
                sizes[i] = (seconds[source] or 3600) / (BURST_INTERVAL_SECONDS / 4)
            else:
                sizes[i] = len(source)
        except LowsightError as error:
            _skip_source(error, sources)
    for source, quota in zip(sources, _allocate_quotas(count, np.ceil(sizes / length)), strict=True):
        try:
            if quota and isinstance(source, Path):
                yield from sample_video_bursts(source, seconds[source], quota, length)
            elif isinstance(source, list):
                yield from sample_image_bursts(source, quota, length, side)
        except LowsightError as error:
            _skip_source(error, sources)


def _skip_source(error: LowsightError, sources: Sequence[object]) -> None:
    if len(sources) == 1:
        raise error
    log.warning("%s It is skipped.", error)


def _allocate_quotas(count: int, available: np.ndarray) -> list[int]:
    """Divide `count` equally among the sources, and redistribute whatever exceeds a source's `available`."""
    quotas = [0] * len(available)
    for done, source in enumerate(np.argsort(available, kind="stable").tolist()):
        quotas[source] = int(min(available[source], count // (len(available) - done)))
        count -= quotas[source]
    return quotas


def _select_diverse(descriptors: np.ndarray, count: int) -> list[int]:
    """Select half of `count` at even intervals, to preserve the distribution, and half by farthest-point sampling."""
    chosen = get_evenly_spaced_indices(len(descriptors), math.ceil(count / 2))
    distance = np.min([np.linalg.norm(descriptors - descriptors[i], axis=1) for i in chosen], axis=0)
    while len(chosen) < min(count, len(descriptors)):
        distance[chosen] = -1
        chosen.append(int(distance.argmax()))
        distance = np.minimum(distance, np.linalg.norm(descriptors - descriptors[chosen[-1]], axis=1))
    return chosen


def _save_frame(frame: SampledFrame, directory: Path, burst: int, index: int, side: int) -> FootageFrame:
    stem = re.sub(r"[^A-Za-z0-9_-]+", "-", frame.origin.stem)[:MAX_STEM_LENGTH]
    time_suffix = "" if frame.seconds is None else f"-{max(frame.seconds, 0):.1f}s".replace(".", "_")
    path = directory / f"{index:05d}-{stem}{time_suffix}.jpg"
    image = Image.fromarray(frame.rgb)
    is_jpeg = frame.seconds is None and frame.origin.suffix.lower() in (".jpg", ".jpeg")
    if is_jpeg and max(image.size) <= side and read_size_and_orientation(frame.origin) == (image.size, 1):
        shutil.copyfile(frame.origin, path)
    else:
        image.thumbnail((side, side), Image.Resampling.BILINEAR)
        image.save(path, quality=JPEG_QUALITY)
    origin = str(frame.origin).encode(errors="replace").decode()
    return FootageFrame(file=path.name, size_wh=image.size, origin=origin, seconds=frame.seconds, burst=burst)
