"""Day and night classification from the image, which needs no clock or location."""

import av
import numpy as np

from serve.media.inputs import load_rgb

THUMBNAIL_SIDE = 64
MAX_NIGHT_LEVEL = 60
# An infrared image can be bright and tinted, but its hue is uniform.
MAX_INFRARED_CHROMA_LEVELS = 3
# Exceeds the time for which passing headlights light a scene.
DEBOUNCE_SECONDS = 20
SAMPLE_INTERVAL_SECONDS = 1


def is_night_image(image: av.VideoFrame) -> bool:
    """Return whether `image` is dark or infrared."""
    rgb = load_rgb(image, THUMBNAIL_SIDE).reshape(-1, 3).astype(np.float32)
    gray = rgb.mean(axis=1, keepdims=True)
    tint = rgb.sum(axis=0) / max(float(gray.sum()), 1)
    chroma = np.percentile(np.abs(rgb - gray * tint).max(axis=1), 98)
    return bool(np.median(gray) < MAX_NIGHT_LEVEL or chroma < MAX_INFRARED_CHROMA_LEVELS)


class Daylight:
    """One camera's day or night state, debounced by `DEBOUNCE_SECONDS`."""

    def __init__(self) -> None:
        self.is_night = False
        self._sampled_at = self._confirmed_at = -np.inf

    def update(self, image: av.VideoFrame, now: float) -> None:
        """Update `is_night` with the frame at `now`, in seconds."""
        if now - self._sampled_at < SAMPLE_INTERVAL_SECONDS:
            return
        self._sampled_at = now
        is_night = is_night_image(image)
        if is_night == self.is_night or now - self._confirmed_at >= DEBOUNCE_SECONDS:
            self.is_night = is_night
            self._confirmed_at = now
