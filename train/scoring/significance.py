"""A paired block bootstrap, for confidence intervals of mAP50 and of the difference between two models."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel
from scipy.special import stdtrit

from train.data.dataset import FULL_WEIGHT_BOX_COUNT
from train.scoring.matches import Matches

BOOTSTRAP_SAMPLES = 400
# Neighbouring frames are correlated, so they are resampled in blocks.
FRAMES_PER_BLOCK = 10
MIN_BLOCKS = 5
# A smaller difference in mAP50 or F1 is reported as unclear, even if it is statistically significant.
MIN_EFFECT_SIZE = 0.005


class Difference(BaseModel):
    """The difference between two scores on the same frames."""

    gain: float
    interval: tuple[float, float] | None
    """The 95% confidence interval of `gain`, or None with fewer than two blocks."""

    @property
    def verdict(self) -> Literal["better", "worse", "unclear"]:
        if self.interval is None or self.interval[0] <= 0 <= self.interval[1] or abs(self.gain) < MIN_EFFECT_SIZE:
            return "unclear"
        return "better" if self.gain > 0 else "worse"


def assign_frame_blocks(groups: Sequence[Sequence[int]], indices: Sequence[int]) -> np.ndarray:
    """Return a block index for each image in `indices`. Each of `groups` lists related images in time order."""
    selected = set(indices)
    block_length = min(max(len(selected) // MIN_BLOCKS, 1), FRAMES_PER_BLOCK)
    block_keys = {}
    for group_index, group in enumerate(groups):
        for position, index in enumerate(member for member in group if member in selected):
            block_keys[index] = (group_index, position // block_length)
    return np.unique([block_keys[index] for index in indices], axis=0, return_inverse=True)[1].ravel()


def draw_bootstrap_weights(blocks: np.ndarray) -> np.ndarray:
    """Return frame weights, shaped (1 + BOOTSTRAP_SAMPLES, frames). Row 0 is all ones: the original sample.

    The seed is fixed, so that differences between models are paired.
    """
    block_count = blocks.max() + 1
    draws = np.random.default_rng(0).multinomial(block_count, np.full(block_count, 1 / block_count), BOOTSTRAP_SAMPLES)
    return np.vstack([np.ones(block_count, int), draws]).astype(np.int16)[:, blocks]


class BootstrapScores:
    """One model's mAP50 on the original frames, at index 0, and on each bootstrap sample."""

    def __init__(self, matches: Matches, blocks: np.ndarray) -> None:
        weights = draw_bootstrap_weights(blocks)
        label_images = matches.labels.image_index
        detection_images = matches.detections.image_index
        ap50 = np.array([matches.compute_ap50(row[label_images], row[detection_images]) for row in weights])
        self.blocks = blocks
        self.unweighted = _average_classes(ap50, np.ones(ap50.shape[1]))
        self.weighted = _average_classes(ap50, _compute_class_weights(matches))
        """The mAP50 in which a class with under `FULL_WEIGHT_BOX_COUNT` boxes has proportionally less weight."""

    @property
    def interval(self) -> list[float] | None:
        """The 95% confidence interval of the unweighted mAP50."""
        interval = estimate_difference(self.unweighted, self.blocks).interval
        return None if interval is None else np.clip(interval, 0, 1).tolist()

    def compute_gain_over(self, other: "BootstrapScores") -> Difference:
        """Return the gain in weighted mAP50 over `other`."""
        return estimate_difference(self.weighted - other.weighted, self.blocks)


def compute_weighted_map50(matches: Matches) -> float:
    """Return the weighted mAP50, without bootstrapping."""
    ap50 = matches.compute_ap50(np.ones(len(matches.labels.image_index)), np.ones(len(matches.scores)))
    return float(_average_classes(ap50[None], _compute_class_weights(matches))[0])


def estimate_difference(gains: np.ndarray, blocks: np.ndarray) -> Difference:
    """Return the gain and its 95% interval, given one gain for each row of the bootstrap weights."""
    gain = float(gains[0])
    if blocks.max() == 0:
        return Difference(gain=gain, interval=None)
    margin = compute_margin(gains, blocks, quantile=0.975)
    return Difference(gain=gain, interval=(gain - margin, gain + margin))


def compute_margin(values: np.ndarray, blocks: np.ndarray, quantile: float) -> float:
    """Return the bootstrap standard error of `values`, multiplied by the `quantile` of Student's t distribution."""
    block_count = int(blocks.max()) + 1
    standard_error = np.nanstd(values[1:]) * np.sqrt(block_count / (block_count - 1))
    return float(stdtrit(block_count - 1, quantile) * standard_error)


def _compute_class_weights(matches: Matches) -> np.ndarray:
    return np.minimum(np.unique(matches.labels.class_id, return_counts=True)[1] / FULL_WEIGHT_BOX_COUNT, 1)


def _average_classes(ap50: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean of each row of `ap50`, ignoring NaN."""
    total_weight = ~np.isnan(ap50) @ weights
    return np.nan_to_num(ap50) @ weights / np.where(total_weight > 0, total_weight, np.nan)
