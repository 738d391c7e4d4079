"""Scene change detection."""

from itertools import product

import numpy as np
from PIL import Image

from serve.media.images import Pixels

# Frames are compared as grids of about this many cells along the longer side, which averages out noise.
GRID_SIDE = 32
MIN_CHANGE_LEVELS = 2.0
# In a pan, consecutive frame differences are similar. A scene change is this many times the previous one.
MIN_CHANGE_RATIO = 2.5
# A lighting change preserves the correlation between frames.
SAME_LAYOUT_CORRELATION = 0.5
# Camera shake shifts the frame. Gradients are compared, since luma would match at some shift by chance.
MAX_SHIFT_FRACTION = 0.2
SAME_EDGES_CORRELATION = 0.45
# A frame is blank if nearly all cells lie within this many levels. A timestamp overlay may remain.
BLANK_LEVELS = 3
BLANK_PERCENTILES = (5, 95)
# A lamp or a caption deviates from the median level by this many median absolute deviations.
OVERLAY_DEVIATIONS = 4


class SceneChangeDetector:
    """Detects whether each frame of a video shows another scene than the previous frame."""

    def __init__(self) -> None:
        self._cells: np.ndarray | None = None
        self.change = 0.0
        """The median absolute luma difference between the last two frames."""
        self.is_blank = False
        """The last frame was blank, as in a glitch or a flash. The next is compared with the one before it."""

    def __call__(self, rgb: Pixels, has_detections: bool = False) -> bool:
        before = self._cells
        cells = _compute_luma_grid(rgb)
        self.is_blank = before is not None and not has_detections and _is_blank(cells) and not _is_blank(before)
        if self.is_blank:
            return False
        self._cells = cells
        if before is None or before.shape != cells.shape:
            return before is not None
        # Black bars stay the same across a cut, so blank rows and columns are left out.
        content = np.ix_(*(np.maximum(np.ptp(before, axis), np.ptp(cells, axis)) > 1 for axis in (1, 0)))
        if before[content].size < cells.size / 4:  # More than borders is blank.
            content = np.ix_(*map(np.arange, cells.shape))
        before = before[content]
        cells = cells[content]
        min_change = max(MIN_CHANGE_LEVELS, MIN_CHANGE_RATIO * self.change)
        self.change = float(np.median(np.abs(cells - before)))
        return self.change > min_change and not _is_same_scene(before, cells)


def _compute_luma_grid(rgb: Pixels) -> np.ndarray:
    return np.asarray(Image.fromarray(rgb).convert("L").reduce(max(1, max(rgb.shape[:2]) // GRID_SIDE)), np.float32)


def _is_blank(cells: np.ndarray) -> bool:
    return bool(np.ptp(np.percentile(cells, BLANK_PERCENTILES)) <= BLANK_LEVELS)


def _suppress_overlays(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Set static outliers to the median in both grids, since they would dominate the correlation."""
    both = np.array([before, after])
    medians = np.median(both, axis=(1, 2), keepdims=True)
    deviations = np.abs(both - medians)
    is_outlier = deviations > OVERLAY_DEVIATIONS * np.median(deviations, axis=(1, 2), keepdims=True)
    is_overlay = is_outlier.all(axis=0) & (np.abs(after - before) <= MIN_CHANGE_LEVELS)
    # The cells on its edge are partly overlay.
    is_overlay = np.lib.stride_tricks.sliding_window_view(np.pad(is_overlay, 1), (3, 3)).any(axis=(2, 3))
    rest = np.where(is_overlay, medians, both)
    return both if any(map(_is_blank, rest)) else rest


def _is_same_scene(before: np.ndarray, after: np.ndarray) -> bool:
    before, after = _suppress_overlays(before, after)
    if _compute_correlation(before, after) > SAME_LAYOUT_CORRELATION:
        return True
    if min(before.shape) < 2:
        return False
    before_edges = np.array(np.gradient(before))
    after_edges = np.array(np.gradient(after))
    return any(
        _compute_correlation(before_edges[:, rows[0], columns[0]], after_edges[:, rows[1], columns[1]])
        > SAME_EDGES_CORRELATION
        for rows, columns in product(*map(_list_shifted_slices, before.shape))
    )


def _list_shifted_slices(length: int) -> list[tuple[slice, slice]]:
    """Return, for each shift along an axis of `length` cells, the slices of two grids that overlap."""
    limit = int(MAX_SHIFT_FRACTION * length)
    parts = [slice(max(shift, 0), length + min(shift, 0)) for shift in range(-limit, limit + 1)]
    return list(zip(parts, reversed(parts), strict=True))


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.mean((first - first.mean()) * (second - second.mean())) / max(first.std() * second.std(), 1e-6))
