"""Locating a camera's timestamp overlay, which would otherwise count as motion in every frame."""

import numpy as np

from serve.apps.search.samples import Sample, detect_changes
from serve.media.background import blur_grid, crop_grid

# The overlay lies within this fraction of the top or bottom edge.
EDGE_FRACTION = 0.12
MAX_AREA_FRACTION = 0.02
MIN_TICK_COUNT = 3
MIN_TICK_SECONDS = 0.7
# The mask is dilated to cover the minutes, which change too seldom to be detected.
DILATION_ROWS = 3
DILATION_COLUMNS = 13


class ClockOverlay:
    """Finds the cells that change every second although they hold no detection."""

    def __init__(self) -> None:
        self.mask: np.ndarray | None = None
        """The cells that the overlay covers, once it has been found."""
        self._tick_counts = np.zeros(())
        self._previous: Sample | None = None

    def update(self, sample: Sample) -> None:
        """Process the next sample of a segment."""
        previous = self._previous or sample
        if self.mask is not None or (self._previous and sample.time - previous.time < MIN_TICK_SECONDS):
            return
        self._previous = sample
        changed = detect_changes(previous.grid, sample.grid, window_sizes=[1])
        edge_rows = round(EDGE_FRACTION * len(changed))
        changed[edge_rows : len(changed) - edge_rows] = False
        is_ticking = blur_grid(changed, 3, 3) > 0
        for box in sample.boxes:
            crop_grid(is_ticking, box)[:] = False
        self._tick_counts = np.where(is_ticking, self._tick_counts + 1, 0)
        mask = blur_grid(self._tick_counts >= MIN_TICK_COUNT, DILATION_ROWS, DILATION_COLUMNS) > 0
        if 0 < mask.mean() <= MAX_AREA_FRACTION:
            self.mask = mask
