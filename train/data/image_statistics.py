"""Decoding every image once, to detect corrupt files and compute digests, statistics and perceptual hashes."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

from serve.base.concurrency import prefetch_map
from serve.base.console import show_progress
from serve.base.environment import get_cpu_count
from serve.base.errors import LowsightError
from serve.base.files import compute_sha256
from serve.media.images import UnreadableImageError, read_image
from train.data.dataset import Dataset, Problem, Sample

GRID_SIZE = 32
# A cell within this many grey levels of its neighbourhood's mean hashes to 0.
MIN_CELL_CONTRAST = 0.1
IMAGES_IN_FLIGHT = 512
DIGEST_LENGTH = 16


@dataclass(frozen=True, slots=True)
class ImageStatistics:
    """The grey-level statistics of an image. The arrays have `GRID_SIZE` ** 2 cells."""

    brightness: float
    """Mean grey level, 0 to 255."""
    contrast: float
    """Standard deviation of the grey level."""
    perceptual_hash: NDArray[np.int8]
    """The sign of each cell's local contrast, which is similar in all frames of a fixed camera."""
    thumbnail: NDArray[np.uint8]


def scan_images(dataset: Dataset) -> tuple[Dataset, list[ImageStatistics]]:
    """Return `dataset` with digests and without undecodable images, and the statistics of each remaining image."""
    samples = []
    statistics = []
    problems = list(dataset.problems)
    with show_progress("Checking images", len(dataset.samples)) as advance:
        for result in prefetch_map(_scan_image, dataset.samples, get_cpu_count(), IMAGES_IN_FLIGHT):
            if isinstance(result, Problem):
                problems.append(result)
            else:
                samples.append(result[0])
                statistics.append(result[1])
            advance()
    if not samples:
        raise LowsightError(f"None of the dataset's images can be decoded.\n  {problems[-1]}")
    return replace(dataset, samples=samples, problems=problems), statistics


def _scan_image(sample: Sample) -> tuple[Sample, ImageStatistics] | Problem:
    try:
        grey = Image.fromarray(read_image(sample.path, 5 * GRID_SIZE)).convert("F")
    except UnreadableImageError as error:
        return Problem("unreadable_image", str(sample.path), f"{error.reason}; image skipped")
    levels = np.asarray(grey)
    cells = np.asarray(grey.resize((GRID_SIZE, GRID_SIZE), Image.Resampling.BOX))
    # The high-pass filter removes the darkness, haze and vignetting that unrelated frames share.
    high_pass = cells - sliding_window_view(np.pad(cells, 1, mode="edge"), (3, 3)).mean(axis=(2, 3))
    # Keeping only the sign prevents a bright lamp or timestamp from dominating.
    perceptual_hash = (np.sign(high_pass) * (np.abs(high_pass) > MIN_CELL_CONTRAST)).astype(np.int8).ravel()
    thumbnail = cells.round().astype(np.uint8).ravel()
    statistics = ImageStatistics(float(levels.mean()), float(levels.std()), perceptual_hash, thumbnail)
    return replace(sample, digest=compute_sha256(sample.path)[:DIGEST_LENGTH]), statistics
