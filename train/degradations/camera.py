"""Low-light camera effects: overexposure, infrared greyscale and motion blur."""

import cv2
import numpy as np

from serve.media.images import Pixels

GAINS = (1.2, 2.5)
BLUR_WIDTHS = (1, 3)
BLUR_HEIGHTS = (3, 5)


def apply_camera_effects(rgb: Pixels, probability: float, rng: np.random.Generator) -> Pixels:
    """Apply each effect independently, with the given `probability`."""
    if rng.random() < probability:
        rgb = cv2.convertScaleAbs(rgb, alpha=rng.uniform(*GAINS))
    if rng.random() < probability:
        rgb = cv2.cvtColor(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    if rng.random() < probability:
        rgb = cv2.blur(rgb, (int(rng.choice(BLUR_WIDTHS)), int(rng.choice(BLUR_HEIGHTS))))
    return rgb
