"""Fog, by the atmospheric scattering model: pixels blend towards the airlight as their distance grows."""

import numpy as np

from serve.media.images import Pixels
from train.degradations.optics import blur, from_linear, generate_depth_map, get_scale, resize_like, to_linear

MAX_OPTICAL_DEPTH = 1.7
MAX_AIRLIGHT = 0.7


def simulate_fog(rgb: Pixels, severity: float, rng: np.random.Generator) -> Pixels:
    optical_depth = MAX_OPTICAL_DEPTH * severity * generate_depth_map(rng, unevenness=0.3) ** 1.5
    transmission = np.exp(-optical_depth).repeat(3, axis=2)
    light = blur(to_linear(rgb), severity * get_scale(rgb))
    # The airlight is proportional to the scene's brightness, so fog is dim in a dim frame.
    brightness = min(rng.uniform(1.4, 2.6) * light[::4, ::4].mean(), MAX_AIRLIGHT)
    airlight = brightness * (1 + rng.uniform(-0.06, 0.06) * np.array([1, 0, -1]))
    return from_linear(light * resize_like(transmission, rgb) + resize_like(airlight * (1 - transmission), rgb))
