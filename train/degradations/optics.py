"""Shared by the degradations: linear light, blur and a synthetic depth map."""

import cv2
import numpy as np

from serve.media.images import Pixels

GAMMA = 2.2
# Blur widths and particle sizes are given for a frame with this longer side.
REFERENCE_SIDE = 640
DEPTH_GRID = 32
_TO_LINEAR = ((np.arange(256) / 255) ** GAMMA).astype(np.float32)


def to_linear(rgb: Pixels) -> np.ndarray:
    """Convert 8-bit pixels to linear light, from 0 to 1."""
    return cv2.LUT(rgb, _TO_LINEAR)


def from_linear(light: np.ndarray) -> Pixels:
    """Convert linear light back to 8-bit pixels."""
    return cv2.convertScaleAbs(cv2.pow(np.maximum(light, 1e-7, dtype=np.float32), 1 / GAMMA), alpha=255)


def get_scale(image: np.ndarray) -> float:
    """Return the factor that converts a length at `REFERENCE_SIDE` to pixels of `image`."""
    return max(image.shape[:2]) / REFERENCE_SIDE


def blur(image: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a Gaussian blur of `sigma` pixels."""
    return cv2.GaussianBlur(image, (0, 0), sigma) if sigma > 0.3 else image  # A smaller sigma changes pixels by < 2%.


def resize_like(coarse: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Resize the map `coarse` to the size of `image`."""
    return cv2.resize(coarse.astype(np.float32), image.shape[1::-1], interpolation=cv2.INTER_LINEAR)


def generate_depth_map(rng: np.random.Generator, unevenness: float) -> np.ndarray:
    """Return a random depth map, `DEPTH_GRID` cells a side, from about 0.3 at the bottom to 1 at the horizon."""
    horizon = rng.uniform(0.1, 0.45)
    by_row = np.interp(np.linspace(0, 1, DEPTH_GRID), [horizon, 1], [1.0, 0.3])
    patches = cv2.resize(rng.uniform(-1, 1, (4, 4)), (DEPTH_GRID, DEPTH_GRID), interpolation=cv2.INTER_CUBIC)
    return (by_row[:, None] * (1 + unevenness * patches))[..., None]
