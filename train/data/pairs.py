"""Finding the images that show one instant in different modalities, such as visible and infrared.

Their pixels have little in common, so they are matched by their paths and their labels.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import combinations, takewhile

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from serve.detections import pairwise_iou
from train.data.dataset import Sample
from train.data.grouping import group_indices
from train.data.modalities import ModalityPath, Tokens, is_multimodal, parse_modality
from train.data.time_order import strip_hash_prefixes, strip_roboflow_suffix
from train.data.tree import parse_split

BOX_DECIMALS = 3

Link = Sequence[int]


def find_pairs(samples: Sequence[Sample]) -> list[list[int]]:
    """Return the sets of images that show one instant, as ascending indices into `samples`."""
    original_paths = strip_hash_prefixes([sample.path for sample in samples])
    parts = [(*path.parent.parts, strip_roboflow_suffix(path.stem)) for path in original_paths]
    paths = _parse_paths(samples, parts)
    links = [*_link_by_modality(paths)]
    if len({sample.source for sample in samples}) > 1:
        links += _link_by_number(samples, [parse_modality(path[-1:]).key for path in parts])
        links += _link_by_number(samples, [path.key for path in paths])
        links += _link_by_labels(samples)
    components = DisjointSet(range(len(samples)))
    for first, *others in links:
        for other in others:
            components.merge(first, other)
    return sorted(sorted(members) for members in components.subsets() if len(members) > 1)


def _parse_paths(samples: Sequence[Sample], parts: Sequence[tuple[str, ...]]) -> list[ModalityPath]:
    """Parse each path. Its key is relative to its dataset's root; its modality may also be named by that root."""
    common_depth = _get_common_depth(parts)
    parsed = {}
    for members in group_indices(sample.source for sample in samples):
        depth = _get_common_depth([parts[index] for index in members])
        for index in members:
            key = parse_modality(parts[index][depth:]).key
            parsed[index] = ModalityPath(key, parse_modality(parts[index][common_depth:]).modality)
    return [parsed[index] for index in range(len(samples))]


def _get_common_depth(parts: Iterable[tuple[str, ...]]) -> int:
    columns = zip(*{path[:-1] for path in parts}, strict=False)
    return len(list(takewhile(lambda names: len(set(names)) == 1, columns)))


def _link_by_modality(paths: Sequence[ModalityPath]) -> Iterator[Link]:
    """Link paths that differ only in the modality, or in that and the split."""
    keys = [path.key for path in paths]
    keys_without_split = [tuple(token for token in key if not parse_split(token)) for key in keys]
    for members in (*group_indices(keys), *group_indices(keys_without_split)):
        if is_multimodal([paths[index].modality for index in members]):
            yield members


def _link_by_number(samples: Sequence[Sample], keys: Sequence[Tokens]) -> Iterator[Link]:
    """Link equally numbered images of two datasets if their boxes overlap. Unrelated cameras reuse numbers too."""
    numbers = [tuple(token.lstrip("0") for token in key if token.isdigit()) or key for key in keys]
    candidates = defaultdict(list)
    for members in _find_unique_across_datasets(samples, numbers):
        for first, second in combinations(members, 2):
            candidates[samples[first].source, samples[second].source].append((first, second))
    for links in candidates.values():
        labelled = [(samples[a], samples[b]) for a, b in links if len(samples[a].xyxy) and len(samples[b].xyxy)]
        if not labelled:
            continue
        first_samples, second_samples = zip(*labelled, strict=True)
        half = len(second_samples) // 2
        chance_iou = _compute_mean_iou(first_samples, second_samples[half:] + second_samples[:half])
        # The IoU must be at least halfway between chance level and 1.
        if _compute_mean_iou(first_samples, second_samples) >= (chance_iou + 1) / 2 - 10**-BOX_DECIMALS:
            yield from links


def _link_by_labels(samples: Sequence[Sample]) -> Iterator[Link]:
    """Link images of different datasets that have the same boxes, whatever their names."""
    keys = (tuple(sorted(_normalise_boxes(sample).round(BOX_DECIMALS).ravel().tolist())) for sample in samples)
    return (members for members in _find_unique_across_datasets(samples, keys) if len(samples[members[0]].xyxy))


def _find_unique_across_datasets(samples: Sequence[Sample], keys: Iterable[Hashable]) -> Iterator[Link]:
    """Yield the indices that share a key that occurs in several datasets, and only once in each."""
    for members in group_indices(keys):
        if len({samples[index].source for index in members}) == len(members) > 1:
            yield members


def _compute_mean_iou(first_samples: Sequence[Sample], second_samples: Sequence[Sample]) -> float:
    """Average the best IoU of each box in the image with fewer boxes: one modality may show more objects."""
    scores = []
    for first, second in zip(first_samples, second_samples, strict=True):
        fewer, more = sorted((_normalise_boxes(first), _normalise_boxes(second)), key=len)
        scores.append(pairwise_iou(fewer, more).max(axis=1).mean())
    return float(np.mean(scores))


def _normalise_boxes(sample: Sample) -> np.ndarray:
    return sample.xyxy / np.tile(sample.size_wh, 2)
