"""Detecting re-encoded copies of labelled images among the images that were inferred to be negatives."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.spatial import KDTree

from serve.media.images import read_image
from train.data.dataset import Dataset, Problem, Sample
from train.data.image_statistics import GRID_SIZE, ImageStatistics

# In grey levels, for any grid cell. Re-encoding changes a cell by up to 2, and a moving car by 30 or more.
MAX_CELL_DIFFERENCE = 4
# In pixels. JPEG artefacts do not average out over a smaller cell.
MIN_CELL_SIDE = 12
# The nearest-neighbour search uses a coarser grid and a wider bound, as its JPEGs were decoded at reduced size.
SEARCH_GRID_SIZE = 8
MAX_SEARCH_DIFFERENCE = 12


def drop_reencoded_negatives(
    dataset: Dataset, statistics: Sequence[ImageStatistics]
) -> tuple[Dataset, list[ImageStatistics]]:
    """Remove each image without a label file that shows the same pixels as an image with boxes."""
    samples = dataset.samples
    inferred = {problem.file for problem in dataset.problems if problem.kind == "no_label_file"}
    labelled = [index for index, sample in enumerate(samples) if len(sample.xyxy)]
    originals = {}
    if inferred and labelled:
        index_tree = KDTree([_pool_thumbnail(statistics[index]) for index in labelled])
        for sample, image_statistics in zip(samples, statistics, strict=True):
            if str(sample.path) not in inferred or len(sample.xyxy):
                continue
            query = _pool_thumbnail(image_statistics)
            distance, position = index_tree.query(query, p=np.inf, distance_upper_bound=MAX_SEARCH_DIFFERENCE)
            if np.isfinite(distance) and _is_copy(sample.path, samples[labelled[position]]):
                originals[str(sample.path)] = samples[labelled[position]].path.name
    problems = [problem for problem in dataset.problems if problem.file not in originals]
    for file, name in originals.items():
        problems.append(Problem("not_labelled", file, f"has no label file, and is a copy of {name}; skipped"))
    kept = [index for index, sample in enumerate(samples) if str(sample.path) not in originals]
    return replace(dataset, samples=[samples[i] for i in kept], problems=problems), [statistics[i] for i in kept]


def _pool_thumbnail(statistics: ImageStatistics) -> np.ndarray:
    cells = statistics.thumbnail.reshape(SEARCH_GRID_SIZE, -1, SEARCH_GRID_SIZE, GRID_SIZE // SEARCH_GRID_SIZE)
    return cells.mean(axis=(1, 3)).ravel()


def _is_copy(path: Path, original: Sample) -> bool:
    """Return True if the image at `path` matches `original` as a whole, and inside each of its boxes."""
    images = [Image.fromarray(read_image(file)).convert("F") for file in (path, original.path)]
    # A small object hardly changes a cell of the whole image's grid, so each box has its own grid.
    regions = [((0, 0, *original.size_wh), (GRID_SIZE, GRID_SIZE))]
    for box in original.xyxy:
        regions.append((box, tuple(np.clip((box[2:] - box[:2]) // MIN_CELL_SIDE, 1, GRID_SIZE).astype(int))))
    for box, grid_size in regions:
        relative_box = np.clip(np.divide(box, original.size_wh * 2), 0, 1)
        first, second = (
            np.asarray(image.resize(grid_size, Image.Resampling.BOX, tuple(relative_box * (image.size * 2))))
            for image in images
        )
        if np.abs(first - second).max() > MAX_CELL_DIFFERENCE:
            return False
    return True
