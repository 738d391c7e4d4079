"""Seeded simulations of night, fog and underwater footage, for training, evaluation and previews."""

from collections.abc import Callable, Sequence

import numpy as np

from serve.media.images import Pixels
from train.config import Condition
from train.degradations.article import apply_gamma_and_blur
from train.degradations.fog import simulate_fog
from train.degradations.lamps import draw_lamps
from train.degradations.night import simulate_night
from train.degradations.underwater import simulate_underwater

__all__ = ["DEGRADATIONS", "degrade", "degrade_for_training"]

DEGRADATIONS: dict[Condition, Callable[[Pixels, float, np.random.Generator], Pixels]] = {
    "article": apply_gamma_and_blur,
    "night": simulate_night,
    "fog": simulate_fog,
    "underwater": simulate_underwater,
}
# The mean and standard deviation of the grey levels at which a frame's headroom is 0, and at which it is 1.
ZERO_HEADROOM_LEVELS = (45, 12)
FULL_HEADROOM_LEVELS = (105, 36)
TRAINING_SEVERITIES = (0.3, 1.0)


def degrade(rgb: Pixels, condition: Condition, severity: float = 1.0, seed: int | np.random.Generator = 0) -> Pixels:
    """Return a degraded copy of `rgb`. `severity` is from 0, which changes nothing, to 1.

    It is multiplied by the frame's headroom, so that objects in a dark or low-contrast frame stay visible.
    """
    if not 0 <= severity <= 1:
        raise ValueError(f"severity must be from 0 to 1, got {severity}.")
    severity *= measure_headroom(rgb)
    return DEGRADATIONS[condition](rgb, severity, np.random.default_rng(seed)) if severity else rgb.copy()


def degrade_for_training(
    rgb: Pixels, vehicles_xyxy: np.ndarray, conditions: Sequence[Condition], rng: np.random.Generator
) -> Pixels:
    """Degrade `rgb` with a random one of `conditions`. For "night", also draw lamps on the vehicles."""
    condition = conditions[int(rng.integers(len(conditions)))]
    severity = 1.0 if condition == "article" else rng.uniform(*TRAINING_SEVERITIES)  # The article specifies only one.
    degraded = degrade(rgb, condition, severity, rng)
    return draw_lamps(degraded, vehicles_xyxy, measure_headroom(rgb), rng) if condition == "night" else degraded


def measure_headroom(rgb: Pixels) -> float:
    """Return how far `rgb` can be degraded: 1 for a bright, high-contrast frame, down to 0 for a dark or flat one."""
    grey = rgb[::4, ::4] @ np.full(3, 1 / 3, np.float32)
    return compute_headroom(float(grey.mean()), float(grey.std()))


def compute_headroom(brightness: float, contrast: float) -> float:
    """Return the headroom for the mean (`brightness`) and standard deviation (`contrast`) of the grey levels."""
    ranges = np.subtract(FULL_HEADROOM_LEVELS, ZERO_HEADROOM_LEVELS)
    fractions = np.subtract([brightness, contrast], ZERO_HEADROOM_LEVELS) / ranges
    return float(fractions.min().clip(0, 1))
