"""Grouping correlated images (duplicates, frames of one clip or fixed camera), and detecting leaks across splits."""

import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from train.data.dataset import Sample
from train.data.grouping import group_indices
from train.data.hold_out import LONG_SEQUENCE_FRAMES
from train.data.image_statistics import ImageStatistics
from train.data.time_order import get_natural_sort_key, infer_frame_order, strip_hash_prefixes, strip_roboflow_suffix

# Cosine similarity of perceptual hashes: 0 ± 0.05 if unrelated, 0.5 to 0.8 from one fixed camera, over 0.8 for a copy.
MIN_VIEW_SIMILARITY = 0.45
# A lower bound on the squared norm of a hash. Without it, nearly uniform frames match on a timestamp overlay alone.
MIN_NONZERO_CELLS = 300
# Up to this many images all pairs are compared. Above it, locality-sensitive hashing (LSH) selects candidate pairs.
MAX_EXHAUSTIVE_IMAGES = 2000
LSH_PASSES = 48
LSH_CELLS_PER_KEY = 24
PAIRS_PER_BATCH = 4096
ROWS_PER_BATCH = 256
# A sequence that changes split more often than once in this many frames was shuffled, not split by time.
MIN_FRAMES_PER_BOUNDARY = 25

_CLIP_FRAME = re.compile(r"^(.+?)[-_. ](?:(?:mp4|mov|avi|mkv|webm|m4v)[-_. ]*(?:t)?|frame[-_ ]?)\d+", re.IGNORECASE)


def find_related_groups(
    samples: Sequence[Sample], statistics: Sequence[ImageStatistics], copies: list[list[int]], pairs: list[list[int]]
) -> list[list[int]]:
    """Partition `samples` into groups of correlated images. Each group lists indices in temporal order.

    `copies` are the sets of identical files. The members of each of the multimodal `pairs` are adjacent in their group.
    """
    paths = strip_hash_prefixes([sample.path for sample in samples])
    name_order = sorted(range(len(samples)), key=lambda i: (get_natural_sort_key(paths[i].name), samples[i].path))
    origins = (_parse_origin(path) or sample.path for path, sample in zip(paths, samples, strict=True))
    same_origin = [*pairs, *copies, *group_indices(origins)]
    edges = [np.array([pair for members in same_origin for pair in pairwise(members)], int).reshape(-1, 2)]
    edges += _find_similar_pairs(np.stack([image.perceptual_hash for image in statistics]), np.array(name_order))

    rows, columns = np.concatenate(edges).T
    graph = coo_array((np.ones(len(rows), bool), (rows, columns)), shape=(len(samples),) * 2)
    component_ids = connected_components(graph, directed=False)[1]
    # Only the first modality of each pair is ordered, as frames of different modalities do not look consecutive.
    secondaries = {first: others for first, *others in pairs}
    secondary_indices = {index for others in secondaries.values() for index in others}
    groups = []
    for positions in group_indices(component_ids[name_order].tolist()):
        group = [name_order[position] for position in positions if name_order[position] not in secondary_indices]
        if len({paths[i].name for i in group}) < len(group):  # The frame numbers restart in each directory.
            group.sort(key=lambda i: get_natural_sort_key(str(paths[i].parent)))
        group = [group[position] for position in infer_frame_order([statistics[i].thumbnail for i in group])]
        groups.append([index for first in group for index in (first, *secondaries.get(first, ()))])
    return groups


def find_leaks(samples: Sequence[Sample], groups: list[list[int]], duplicates: list[list[int]]) -> list[list[int]]:
    """Return the `groups` that span the training split and another, unless they are sequences split by time.

    `duplicates` are the sets of exact copies and the multimodal pairs. They leak even across a split by time.
    """

    def spans_splits(members: list[int]) -> bool:
        splits = {samples[i].split for i in members}
        return "train" in splits and bool(splits & {"val", "test"})

    def is_split_by_time(group: list[int]) -> bool:
        boundary_count = sum(a != b for a, b in pairwise(samples[i].split for i in group if samples[i].split))
        return len(group) >= LONG_SEQUENCE_FRAMES and boundary_count <= max(2, len(group) / MIN_FRAMES_PER_BOUNDARY)

    leaks = [group for group in groups if spans_splits(group) and not is_split_by_time(group)]
    reported = {i for group in leaks for i in group}
    return leaks + [members for members in duplicates if spans_splits(members) and members[0] not in reported]


def _parse_origin(path: Path) -> Hashable:
    """Return a key for the source video or Roboflow source image that the file name indicates, or None."""
    if clip := _CLIP_FRAME.match(path.stem):
        return "clip", clip[1]
    original_stem = strip_roboflow_suffix(path.stem)
    return ("photo", original_stem) if original_stem != path.stem else None


def _find_similar_pairs(hashes: np.ndarray, name_order: np.ndarray) -> Iterator[np.ndarray]:
    """Yield (N, 2) batches of the index pairs whose similarity is at least `MIN_VIEW_SIMILARITY`."""
    squared_norms = np.maximum(np.count_nonzero(hashes, axis=1), MIN_NONZERO_CELLS)
    if len(hashes) <= MAX_EXHAUSTIVE_IMAGES:
        vectors = hashes / np.sqrt(squared_norms, dtype=np.float32)[:, None]
        for start in range(0, len(vectors), ROWS_PER_BATCH):
            similarities = vectors[start : start + ROWS_PER_BATCH] @ vectors[start:].T
            yield np.argwhere(similarities >= MIN_VIEW_SIMILARITY) + start
        return
    # Similar images tend to be adjacent in name order, and when sorted by a random subset of their hash cells.
    rng = np.random.default_rng(0)
    orders = [name_order]
    for _ in range(LSH_PASSES):
        cells = hashes[:, rng.choice(hashes.shape[1], LSH_CELLS_PER_KEY, replace=False)]
        orders.append(np.argsort(cells @ 3 ** np.arange(LSH_CELLS_PER_KEY), kind="stable"))
    for order in orders:
        pairs = np.concatenate([np.stack([order[:-gap], order[gap:]], axis=1) for gap in (1, 2)])
        for start in range(0, len(pairs), PAIRS_PER_BATCH):
            batch = pairs[start : start + PAIRS_PER_BATCH]
            dot_products = (hashes[batch[:, 0]] * hashes[batch[:, 1]]).sum(axis=1, dtype=np.int16)
            yield batch[dot_products >= MIN_VIEW_SIMILARITY * np.sqrt(squared_norms[batch].prod(axis=1))]
