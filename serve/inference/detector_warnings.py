"""Warnings that a detector's results may be incomplete."""

import threading

from serve.base.console import log
from serve.model.letterbox import MAX_DETECTIONS, Letterbox

# The model detects few objects of less than this height in its input.
MIN_OBJECT_PIXELS = 20
# Downscaling by more than this factor loses clearly visible objects.
MAX_DOWNSCALE_FACTOR = 4


class DetectorWarnings:
    """Logs each of one detector's warnings once, or never with `is_quiet`."""

    def __init__(self, is_quiet: bool) -> None:
        self._is_quiet = is_quiet
        self._logged = set[str]()
        self._lock = threading.Lock()

    def warn_truncated(self) -> None:
        """Warn that an image reached the model's detection limit."""
        self._warn_once(
            "An image reached the model's limit of %d objects, so the lowest scores are missing. Such results are "
            'marked "truncated". Raise the threshold, or use --tile, which gives each tile that limit.',
            MAX_DETECTIONS,
        )

    def check_downscale(self, letterbox: Letterbox) -> None:
        """Suggest tiling if `letterbox` downscales by more than `MAX_DOWNSCALE_FACTOR`."""
        if (factor := max(letterbox.source_wh) / max(letterbox.scaled_wh)) > MAX_DOWNSCALE_FACTOR:
            self._warn_once(
                "The model sees %d×%d images at %d×%d, so it may miss objects under about %d px tall. To find "
                "them, use `detect --tile`, or set `tile` to true for a camera or a Detector.",
                *letterbox.source_wh,
                *letterbox.scaled_wh,
                round(MIN_OBJECT_PIXELS * factor, -1),
            )

    def _warn_once(self, message: str, *values: float) -> None:
        with self._lock:
            is_new = message not in self._logged
            self._logged.add(message)
        if is_new and not self._is_quiet:
            log.warning(message, *values)
