"""Frame sampling from images and videos, with letterboxing to the network's input size."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from serve.base.console import log, show_progress
from serve.base.errors import LowsightError
from serve.base.files import walk_files
from serve.media.images import Pixels, is_image, read_image, read_size_and_orientation
from serve.media.resize import get_image_size
from serve.media.video.burst_sampling import read_video_duration, sample_video_bursts
from serve.media.video.containers import is_video
from serve.model.letterbox import InputSize, Letterbox

Item = TypeVar("Item")


class LetterboxedFrame(NamedTuple):
    """A frame scaled and padded to the network's input size, with the transform that was applied."""

    letterbox: Letterbox
    pixels: Pixels

    @property
    def image(self) -> Pixels:
        """The scaled frame without its padding."""
        left, top = self.letterbox.offset_xy
        width, height = self.letterbox.scaled_wh
        return self.pixels[top : top + height, left : left + width]


def sample_evenly(items: Sequence[Item], count: int) -> list[Item]:
    """Select up to `count` items, evenly spaced from the first to the last."""
    return [items[i] for i in np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def read_frame(path: Path, size: InputSize) -> LetterboxedFrame:
    """Read an image file and letterbox it to the input size `size`."""
    letterbox = Letterbox.fit(read_size_and_orientation(path)[0], size)
    return LetterboxedFrame(letterbox, letterbox.apply(read_image(path, max(letterbox.scaled_wh))))


def sample_frames(source: Path, size: InputSize, count: int) -> list[LetterboxedFrame]:
    """Sample up to `count` frames from a video, an image, a directory, or the directory of a dataset's label file."""
    if not source.exists():
        raise LowsightError(f"There is no file or directory at {source}.")
    if source.suffix.lower() in (".yaml", ".yml", ".json", ".xml"):
        source = source.parent
    if source.is_file():
        return [read_frame(source, size)] if is_image(source) else _sample_video(source, size, count)
    files = walk_files(source)
    frames = []
    for path in sample_evenly([path for path in files if is_image(path)], count):
        with _skip_unreadable():
            frames.append(read_frame(path, size))
    remaining_count = count - len(frames)
    videos = sample_evenly([path for path in files if not is_image(path) and is_video(path)], remaining_count)
    for path in videos:
        with _skip_unreadable():
            frames += _sample_video(path, size, remaining_count // len(videos))
    if not frames:
        raise LowsightError(f"{source} contains no readable image or video. Pass another --data.")
    return frames


@contextmanager
def _skip_unreadable() -> Iterator[None]:
    try:
        yield
    except LowsightError as error:
        log.warning("Skipped: %s", error)


def _sample_video(path: Path, size: InputSize, count: int) -> list[LetterboxedFrame]:
    frames = []
    with show_progress(f"Reading {path.name}", count) as advance:
        for frame in chain.from_iterable(sample_video_bursts(path, read_video_duration(path), count, 1)):
            letterbox = Letterbox.fit(get_image_size(frame.rgb), size)
            frames.append(LetterboxedFrame(letterbox, letterbox.apply(frame.rgb)))
            advance()
    return sample_evenly(frames, count)
