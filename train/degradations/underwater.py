"""Underwater: attenuation that is strongest in red, backscatter, blur and suspended particles."""

import numpy as np

from serve.media.images import Pixels
from train.degradations.optics import blur, from_linear, generate_depth_map, get_scale, resize_like, to_linear

# RGB attenuation over the longest path, and the backscatter colour. The rows are open sea and coastal water.
ATTENUATION = np.array([[3.2, 1.1, 0.7], [2.8, 0.9, 1.5]])
BACKSCATTER_COLOUR = np.array([[0.005, 0.09, 0.22], [0.02, 0.16, 0.11]])
BACKSCATTER_DEPTH = 1.3
MAX_PARTICLES = 250


def simulate_underwater(rgb: Pixels, severity: float, rng: np.random.Generator) -> Pixels:
    water = rng.dirichlet([1, 1])
    path = severity * generate_depth_map(rng, unevenness=0.2)
    direct = resize_like(np.exp(-(water @ ATTENUATION) * (path + 0.2 * severity)), rgb)
    backscatter = resize_like((water @ BACKSCATTER_COLOUR) * (1 - np.exp(-BACKSCATTER_DEPTH * path)), rgb)

    light = to_linear(rgb) * direct + backscatter
    count = round(MAX_PARTICLES * severity * rng.uniform(0.2, 1) * get_scale(rgb))
    rows = rng.integers(rgb.shape[0], size=count)
    columns = rng.integers(rgb.shape[1], size=count)
    light[rows, columns] += rng.uniform(0.1, 1.5, (count, 1)) * get_scale(rgb) ** 2 * severity
    return from_linear(blur(light, 1.4 * severity * get_scale(rgb)))
