"""Selecting a validation set by groups of correlated images, stratified by class and by dataset."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from train.data.dataset import FULL_WEIGHT_BOX_COUNT, Sample

VALIDATION_RATIO = 0.2
# A group this long is a continuous recording. Its early and late frames show different objects, so it is split by time.
LONG_SEQUENCE_FRAMES = 30
# A shorter group, down to this length, is split by time only if it contains most of a class or a dataset.
MIN_SEQUENCE_FRAMES = 10
IMAGE_COUNT_WEIGHT = 4.0
EMPTY_STRATUM_COST = 10.0
# A window at the end of a sequence has one boundary with the training frames, and tests on later frames as deployment
# does. Any other window must lower the cost by this much: about one class at half or twice the target ratio.
INNER_WINDOW_COST = 0.02
MAX_WINDOW_CANDIDATES = 100
OPTIMISATION_PASSES = 3

Candidates = list[tuple[list[int], float]]
"""The subsets of a group that may be held out, each with an additional cost. The first is the initial choice."""


def select_holdout(samples: Sequence[Sample], groups: list[list[int]], ratio: float = VALIDATION_RATIO) -> set[int]:
    """Select about `ratio` of the sample indices in `groups`, by deterministic coordinate descent on the imbalance.

    A small group is held out entirely or not at all. A long sequence contributes one contiguous window.
    """
    strata = _Strata(samples, [i for group in groups for i in group], ratio)
    parts = [part for group in groups for part in _split_by_dataset(samples, group)]
    candidates = [_list_candidates(part, strata) if len(parts) > 1 else _list_windows(part, ratio) for part in parts]
    selected = [options[0][0] for options in candidates]
    held_out_counts = strata.count_members([i for members in selected for i in members])
    for index in np.random.default_rng(0).permutation(len(parts)).tolist() * OPTIMISATION_PASSES:
        held_out_counts -= strata.count_members(selected[index])
        costs = [strata.compute_cost(held_out_counts, members) + cost for members, cost in candidates[index]]
        selected[index] = candidates[index][np.argmin(costs)][0]
        held_out_counts += strata.count_members(selected[index])
    held_out = {i for members in selected for i in members}
    if not held_out and len(groups) > 1:
        shuffled = [groups[index] for index in np.random.default_rng(0).permutation(len(groups))]
        smallest_group = min(shuffled, key=len)
        return set(smallest_group)
    return held_out


class _Strata:
    """The quantities to split at `ratio`: all images, each dataset's images, and each class's boxes, in that order."""

    def __init__(self, samples: Sequence[Sample], members: list[int], ratio: float) -> None:
        class_offset = 2 + max(sample.source for sample in samples)
        self._stratum_ids = {
            i: np.array([0, 1 + samples[i].source, *(class_offset + samples[i].class_ids[~samples[i].ignored])], int)
            for i in members
        }
        self.ratio = ratio
        self.totals = np.maximum(np.bincount(np.concatenate(list(self._stratum_ids.values()))), 1)
        self._weights = np.minimum(self.totals / FULL_WEIGHT_BOX_COUNT, 1)
        self._weights[0] = IMAGE_COUNT_WEIGHT

    def count_members(self, members: list[int]) -> np.ndarray:
        """Return the count in each stratum for the sample indices `members`."""
        stratum_ids = np.concatenate([np.empty(0, int), *(self._stratum_ids[i] for i in members)])
        return np.bincount(stratum_ids, minlength=len(self.totals))

    def compute_cost(self, held_out_counts: np.ndarray, members: list[int]) -> float:
        """Return the weighted squared error of the held-out ratios if `members` were added to `held_out_counts`."""
        ratios = (held_out_counts + self.count_members(members)) / self.totals
        return float(self._weights @ np.square(ratios - self.ratio) + EMPTY_STRATUM_COST * (ratios >= 1).sum())


def _split_by_dataset(samples: Sequence[Sample], group: list[int]) -> list[list[int]]:
    """Divide a long sequence that spans several datasets, so that each contributes validation frames."""
    by_source = sorted(group, key=lambda i: samples[i].source)
    parts = [list(members) for _, members in groupby(by_source, key=lambda i: samples[i].source)]
    return parts if len(group) > LONG_SEQUENCE_FRAMES and min(map(len, parts)) >= MIN_SEQUENCE_FRAMES else [group]


def _list_candidates(group: list[int], strata: _Strata) -> Candidates:
    is_long = len(group) > max(strata.ratio * strata.totals[0], LONG_SEQUENCE_FRAMES)
    if is_long or (len(group) >= MIN_SEQUENCE_FRAMES and (strata.count_members(group) > strata.totals / 2).any()):
        return _list_windows(group, strata.ratio)
    return [([], 0.0), (group, 0.0)]


def _list_windows(sequence: list[int], ratio: float) -> Candidates:
    length = min(max(1, round(ratio * len(sequence))), len(sequence) - 1)
    last_start = len(sequence) - length
    starts = np.unique(np.linspace(0, last_start, MAX_WINDOW_CANDIDATES).round().astype(int))[::-1].tolist()
    costs = {0: INNER_WINDOW_COST / 2, last_start: 0.0}  # The first window also has only one boundary.
    return [(sequence[start : start + length], costs.get(start, INNER_WINDOW_COST)) for start in starts]
