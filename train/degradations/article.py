"""The smooth CIoU article's low contrast: gamma 1.8, then a Gaussian blur of σ 0.8 pixels."""

import cv2
import numpy as np

from serve.media.images import Pixels
from train.degradations.optics import blur

GAMMA = 1.8
SIGMA = 0.8


def apply_gamma_and_blur(rgb: Pixels, severity: float, rng: np.random.Generator) -> Pixels:
    """Darken and blur a frame as the smooth CIoU article does."""
    gamma_table = np.rint(255 * (np.arange(256) / 255) ** (1 + (GAMMA - 1) * severity)).astype(np.uint8)
    return blur(cv2.LUT(rgb, gamma_table), SIGMA * severity)
