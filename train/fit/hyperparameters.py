"""The training policy: a pure function from dataset statistics to hyperparameters."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from serve.model.decoding import DEFAULT_CONF
from train.config import TrainConfig
from train.fit.schedule import compute_default_epochs

# The learning rate at regularization strength 0 and 1.
MAX_LR = 3.5e-4
MIN_LR = 5e-5
# Regularization strength reaches 1 at this scene count and this initial mAP50.
SATURATION_SCENE_COUNT = 30
SATURATION_MAP50 = 0.5
# The WiSE-FT coefficients that model selection compares. 0 gives the initial weights, and 1 the fine-tuned ones.
ALPHA_GRID = (0.0, 0.15, 0.3, 0.6, 1.0)
# The initial weights contribute nothing to a new class, so a lower alpha would leave it undetected.
NEW_CLASS_MIN_ALPHA = 0.6
# The prior alpha falls to its minimum at this product of regularization strength and scene diversity.
PRIOR_SATURATION = 0.4
MAX_DEGRADATION_PROBABILITY = 0.5
# Overfitting ramps from 0 to 1 over both of these ranges.
OVERFITTING_EPOCHS = (10, 60)
OVERFITTING_STEPS = (300, 600)
# Values at overfitting 0 and 1. A long EMA at a high learning rate generalises better than converged weights.
EMA_WINDOW_FRACTIONS = (0.15, 0.5)
FINAL_LR_FRACTIONS = (0.01, 0.6)
CONFIDENCE_THRESHOLDS = (DEFAULT_CONF, 0.4)
# ultralytics accumulates gradients only as far as leaves this many optimiser steps.
STOCK_MIN_STEPS = 400


@dataclass(frozen=True)
class DatasetStatistics:
    """Everything that the policy knows about the training images and the initial weights."""

    image_count: int
    class_count: int
    scene_count: float
    """The effective number of distinct scenes. A clip or a fixed camera counts once."""
    headroom: float
    """The lower quartile of the images' degradation headroom, from 0 (dark or flat) to 1 (bright and clear)."""
    is_pretrained: bool
    initial_map50: float
    has_new_class: bool
    """Whether the initial weights lack a labelled class."""

    @property
    def scene_diversity(self) -> float:
        """0 for a single scene, up to 1."""
        return min(math.log(self.scene_count, SATURATION_SCENE_COUNT), 1)

    @property
    def regularization_strength(self) -> float:
        """The risk of catastrophic forgetting, from 0 to 1: high if the initial weights do well on diverse scenes."""
        return self.scene_diversity * min(self.initial_map50 / SATURATION_MAP50, 1)

    @property
    def min_alpha(self) -> float:
        """The lowest alpha at which fine-tuned weights may ship."""
        return NEW_CLASS_MIN_ALPHA if self.has_new_class else 0.0


def resolve_hyperparameters(config: TrainConfig, statistics: DatasetStatistics) -> TrainConfig:
    """Return `config` with each hyperparameter that is "auto" derived from `statistics`. Explicit values are kept."""
    optimiser = config.optimiser
    strength = statistics.regularization_strength
    epochs = compute_default_epochs(statistics.image_count) if config.epochs == "auto" else config.epochs
    # A long EMA needs weights that stay in one basin, which footage or a custom learning rate may leave.
    allows_long_ema = statistics.is_pretrained and not config.footage and optimiser.lr == "auto"
    overfitting = 0.0
    if allows_long_ema and optimiser.averaged_share == "auto":
        overfitting = estimate_overfitting(epochs, epochs * statistics.image_count / config.batch)
    derived = {
        "epochs": epochs,
        "tuned_share": compute_prior_alpha(statistics),
        "usual_conf": _interpolate_range(CONFIDENCE_THRESHOLDS, overfitting * (1 - strength)),
        "optimiser": {
            "lr": MAX_LR * (MIN_LR / MAX_LR) ** strength,
            "averaged_share": _interpolate_range(EMA_WINDOW_FRACTIONS, overfitting),
            "final_lr_share": _interpolate_range(FINAL_LR_FRACTIONS, overfitting),
        },
        "augment": {"degrade": compute_degradation_probability(statistics.headroom)},
    }
    settings = _fill_auto_values(config.model_dump(), derived)
    if optimiser.lr == "stock":
        settings["optimiser"]["lr"] = 0.01 / (4 + statistics.class_count)  # ultralytics' rule for AdamW.
    return TrainConfig.model_validate(settings)


def compute_prior_alpha(statistics: DatasetStatistics) -> float:
    """Return the alpha that ships unless the validation set shows another to be significantly better.

    It is 1 for a few cameras, and lowest for diverse scenes on which the initial weights do well: there, a small
    validation set can show a large gain, but not the forgetting of rare classes. It is rounded up to `ALPHA_GRID`.
    """
    estimate = 1 - (statistics.regularization_strength * statistics.scene_diversity / PRIOR_SATURATION) ** 2
    return min(alpha for alpha in ALPHA_GRID if alpha > 0 and alpha >= max(estimate, statistics.min_alpha))


def compute_degradation_probability(headroom: float) -> float:
    """Return the probability of synthetic degradation. Images that are already dark or flat need none."""
    return float(np.interp(headroom, [0.5, 1], [0, MAX_DEGRADATION_PROBABILITY]))


def estimate_overfitting(epochs: int, step_count: float) -> float:
    """Estimate how far a run's last weights overfit, from 0 to 1."""
    by_epochs = np.interp(math.log(epochs), np.log(OVERFITTING_EPOCHS), [0, 1])
    by_steps = np.interp(step_count, OVERFITTING_STEPS, [0, 1])
    return float(min(by_epochs, by_steps))


def limit_accumulation(config: TrainConfig, batch_count: int) -> TrainConfig:
    """Reduce `images_per_step` and `lr` for a short run of `batch_count` batches, as ultralytics does."""
    optimiser = config.optimiser
    nominal_count = max(1, round((optimiser.images_per_step or config.batch) / config.batch))
    accumulated_count = min(nominal_count, max(1, batch_count // STOCK_MIN_STEPS))
    update = {
        "images_per_step": accumulated_count * config.batch,
        "lr": float(optimiser.lr) * math.sqrt(accumulated_count / nominal_count),
    }
    return config.model_copy(update={"optimiser": optimiser.model_copy(update=update)})


def _interpolate_range(limits: tuple[float, float], fraction: float) -> float:
    return round(float(np.interp(fraction, [0, 1], limits)), 2)


def _fill_auto_values(settings: dict[str, Any], derived: dict[str, Any]) -> dict[str, Any]:
    filled = dict(settings)
    for key, value in derived.items():
        if isinstance(value, dict):
            filled[key] = _fill_auto_values(settings[key], value)
        elif settings[key] == "auto":
            filled[key] = value
    return filled
