"""Night: underexposure, glare, a colour cast, sensor noise and JPEG compression."""

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from serve.media.images import Pixels
from train.degradations.optics import blur, from_linear, get_scale, resize_like, to_linear

MAX_STOPS = 4.0
# Sodium, white LED and mercury light.
CASTS = np.array([[1.3, 0.95, 0.55], [0.85, 1.0, 1.15], [0.8, 1.1, 0.9]], np.float32)
SHOT_NOISE = 0.035
READ_NOISE = 0.004
GLARE_GRID = 96
NOISE_SLICE_LENGTH = 251
_NOISE = np.random.default_rng(0).standard_normal(2**18, np.float32)


def simulate_night(rgb: Pixels, severity: float, rng: np.random.Generator) -> Pixels:
    desaturation = severity * rng.uniform(0.3, 0.9)  # Cameras desaturate at high gain.
    cast = CASTS[rng.integers(len(CASTS))] ** np.float32(severity * rng.uniform())
    mixing = 2 ** (-MAX_STOPS * severity) * cast[:, None] * ((1 - desaturation) * np.eye(3) + desaturation / 3)
    light = cv2.transform(to_linear(rgb), mixing)
    light = blur(light, severity * rng.uniform(0.3, 1.6) * get_scale(rgb))
    light += resize_like(_generate_glare(rgb, rng)[..., None] * cast * severity, rgb)

    gain = severity * rng.uniform(0.3, 1)
    deviation = np.sqrt((gain * SHOT_NOISE) ** 2 * light + (gain * READ_NOISE) ** 2, dtype=np.float32)
    light += deviation * _sample_noise(light.size, rng).reshape(light.shape)
    quality = round(95 - severity * rng.uniform(5, 45))
    bgr = cv2.cvtColor(from_linear(light), cv2.COLOR_RGB2BGR)
    _, jpeg = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])
    return cv2.cvtColor(cv2.imdecode(jpeg, cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)


def _sample_noise(count: int, rng: np.random.Generator) -> np.ndarray:
    """Return standard normal noise, as random slices of a precomputed array: sampling would dominate the run time."""
    starts = rng.integers(len(_NOISE) - NOISE_SLICE_LENGTH, size=count // NOISE_SLICE_LENGTH + 1)
    return sliding_window_view(_NOISE, NOISE_SLICE_LENGTH)[starts].ravel()[:count]


def _generate_glare(rgb: Pixels, rng: np.random.Generator) -> np.ndarray:
    """Return a coarse map of 1 to 5 light sources, each a bright core with a wide, faint halo."""
    height, width = (max(2, round(GLARE_GRID * side / max(rgb.shape[:2]))) for side in rgb.shape[:2])
    y, x = np.ogrid[:height, :width]
    glare = np.full((height, width), rng.uniform(0, 0.015))
    for _ in range(rng.integers(1, 6)):
        distance_squared = (x - rng.uniform(0, width)) ** 2 + (y - rng.uniform(0, 0.7 * height)) ** 2
        core = rng.uniform(0.3, 1.2)
        glare += 2 * np.exp(-distance_squared / core) + 0.12 / (1 + distance_squared / (8 * core))
    return glare
