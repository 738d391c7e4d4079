"""Headlamps and tail lamps, which dominate a vehicle's appearance at night."""

import numpy as np

from serve.media.images import Pixels
from train.degradations.optics import from_linear, to_linear

VEHICLES = ("car", "bus", "truck", "van")
HEAD_LAMP = np.array([1.0, 0.95, 0.85])
TAIL_LAMP = np.array([1.0, 0.25, 0.18])
MAX_LAMP_PROBABILITY = 0.85


def draw_lamps(rgb: Pixels, vehicles_xyxy: np.ndarray, strength: float, rng: np.random.Generator) -> Pixels:
    """Draw headlamps or tail lamps on each vehicle, with a probability proportional to `strength`, from 0 to 1."""
    if not (strength and len(vehicles_xyxy)):
        return rgb
    light = to_linear(rgb)
    has_lamps = rng.random(len(vehicles_xyxy)) < MAX_LAMP_PROBABILITY * strength
    for left, top, right, bottom in vehicles_xyxy[has_lamps].tolist():
        width = right - left
        height = bottom - top
        is_oncoming = rng.random() < 0.5
        if is_oncoming:
            colour = (HEAD_LAMP + rng.uniform(-0.15, 0.15, 3)) * rng.uniform(1, 4)
        else:
            colour = TAIL_LAMP * rng.uniform(0.5, 2)
        radius = max(0.5, min(width, height) * rng.uniform(0.04, 0.1))
        y = top + height * rng.uniform(0.55, 0.8)
        inset = width * rng.uniform(0.12, 0.28)
        for x in (left + inset, right - inset):
            _add_glow(light, (x, y), (radius, radius), colour)
            _add_glow(light, (x, y), (3 * radius, 3 * radius), 0.04 * colour)
        if is_oncoming:  # Headlamps also light the road.
            _add_glow(light, ((left + right) / 2, bottom + 0.3 * height), (0.5 * width, 0.5 * height), 0.04 * colour)
    return from_linear(light)


def _add_glow(
    light: np.ndarray, centre_xy: tuple[float, float], sigma_xy: tuple[float, float], colour: np.ndarray
) -> None:
    columns, x_weights = _compute_gaussian(centre_xy[0], sigma_xy[0], light.shape[1])
    rows, y_weights = _compute_gaussian(centre_xy[1], sigma_xy[1], light.shape[0])
    light[rows, columns] += y_weights[:, None, None] * (x_weights[:, None] * colour.astype(np.float32))


def _compute_gaussian(centre: float, sigma: float, size: int) -> tuple[slice, np.ndarray]:
    """Return the pixels within three `sigma` of `centre`, and an unnormalised Gaussian's value at each."""
    start = max(0, int(centre - 3 * sigma))
    stop = max(start, min(size, int(centre + 3 * sigma) + 1))
    offsets = np.arange(start, stop, dtype=np.float32) + (0.5 - centre)
    return slice(start, stop), np.exp(offsets * offsets * (-0.5 / sigma**2))
