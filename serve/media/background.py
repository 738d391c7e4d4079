"""The background model behind motion gating, `search` and stationary suppression, and the luma grids that it takes."""

import math
import threading
from types import EllipsisType

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from serve.media.resize import fit_size, get_image_size

# Averaging into cells removes most sensor noise, while a distant person still covers several cells.
GRID_SIDE = 128
# The noise threshold is a multiple of the mean difference, capped so that a lighting change does not count as noise.
NOISE_MULTIPLE = 8
MIN_NOISE_LEVELS = 2
MAX_NOISE_LEVELS = 10

_thread_local = threading.local()


class BackgroundModel:
    """An exponential moving average of a luma grid. It is causal, and its state is one grid.

    Args:
        luma: the first grid.
        time_constant: the seconds in which an update's weight decays by 1/e. With 0, an update replaces the cells.
    """

    def __init__(self, luma: np.ndarray, time_constant: float = 0) -> None:
        self.luma = luma.astype(np.float32)
        self._time_constant = time_constant

    def update(
        self, luma: np.ndarray, elapsed_seconds: float = math.inf, where: np.ndarray | tuple | EllipsisType = ...
    ) -> None:
        """Blend in the cells of `luma` that the index `where` selects. A grid of another shape resets the model."""
        if luma.shape != self.luma.shape:
            self.luma = luma.astype(np.float32)
        weight = -math.expm1(-elapsed_seconds / self._time_constant) if self._time_constant else 1
        self.luma[where] += weight * (luma[where] - self.luma[where])

    def compute_change(self, luma: np.ndarray, min_noise: float = MIN_NOISE_LEVELS) -> np.ndarray:
        """Return each cell's difference from the model, in multiples of the noise threshold. Above 1, it has changed.

        `min_noise` is the minimum noise threshold, in luma levels.
        """
        if luma.shape != self.luma.shape:
            return np.full(luma.shape, np.inf)
        difference = np.abs(luma - self.luma)
        return difference / min(max(NOISE_MULTIPLE * float(difference.mean()), min_noise), MAX_NOISE_LEVELS)


def compute_luma(image: av.VideoFrame, max_side: int = GRID_SIDE) -> np.ndarray:
    """Average `image` into a grid of uint8 luma levels whose longer side is `max_side` cells."""
    # A reformatter keeps its filter tables between calls, but cannot be shared between threads.
    reformatter = vars(_thread_local).setdefault(f"reformatter_{max_side}", VideoReformatter())
    width, height = fit_size(get_image_size(image), (max_side, max_side))
    return reformatter.reformat(image, width, height, "gray", interpolation="AREA", threads=1).to_ndarray()


def resample_grid(grid: np.ndarray, shape: tuple[int, ...], box: np.ndarray | tuple = (0, 0, 1, 1)) -> np.ndarray:
    """Average the part of `grid` under the normalised `box` into a float32 grid of `shape` (rows, columns)."""
    pixel_box = np.multiply(box, grid.shape[::-1] * 2).tolist()
    image = Image.fromarray(np.asarray(grid, np.float32))
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR, pixel_box))


def crop_grid(grid: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return a writable view of the cells that the normalised `box` touches."""
    left, top, right, bottom = (box.clip(0, 1) * (grid.shape[::-1] * 2)).tolist()
    return grid[int(top) : math.ceil(bottom), int(left) : math.ceil(right)]


def blur_grid(grid: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Apply a box filter of `rows` by `columns` cells, with the edges replicated."""
    for axis, size in enumerate((rows, columns)):
        indices = np.arange(size)[:, None] - size // 2 + np.arange(grid.shape[axis])
        grid = grid.take(indices, axis, mode="clip").sum(axis, np.float32) / size
    return grid
