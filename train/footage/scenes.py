"""Scene analysis of sampled frames: nearest neighbours, fixed cameras, and motion masks."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from serve.media.images import Pixels, read_image
from train.degradations import measure_headroom

DESCRIPTOR_GRID = 16
MOTION_GRID = 128
NEIGHBOUR_COUNT = 30
MIN_NEIGHBOURS = 12
# Frames whose fine detail correlates this well show the same view. Unrelated photos give about 0.
SAME_VIEW_CORRELATION = 0.5
# A cell has changed if it differs from the background by this many grey levels, and by this multiple of the noise.
MIN_CHANGE_LEVELS = 10
NOISE_MULTIPLE = 5
BLOCK_GRID = 16
MOVING_BLOCK_FRACTION = 0.2


def compute_descriptor(rgb: Pixels) -> np.ndarray:
    """Compute a descriptor of scene and lighting: a 16 by 16 RGB thumbnail as a vector."""
    return cv2.resize(rgb, (DESCRIPTOR_GRID,) * 2, interpolation=cv2.INTER_AREA).ravel().astype(np.float32)


class Scenes:
    """Compares each frame with its nearest neighbours by descriptor."""

    def __init__(self, images: Sequence[Path]) -> None:
        thumbnails = [
            cv2.resize(read_image(path, 2 * MOTION_GRID), (MOTION_GRID,) * 2, interpolation=cv2.INTER_AREA)
            for path in images
        ]
        self.descriptors = np.stack([compute_descriptor(rgb) for rgb in thumbnails])
        self.headroom = np.array([measure_headroom(rgb) for rgb in thumbnails])
        """For each frame, from 1 if it is bright and clear to 0 if it is dark or flat."""
        squares = np.square(self.descriptors).sum(axis=1)
        distances = squares[:, None] + squares - 2 * self.descriptors @ self.descriptors.T
        self.neighbours = np.argsort(distances, axis=1, kind="stable")[:, :NEIGHBOUR_COUNT]
        """For each frame, the indices of its nearest neighbours, itself included."""
        self._greys = np.stack([cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY) for rgb in thumbnails])
        detail = np.stack([_compute_local_contrast(grey) for grey in self._greys])
        self.same_view = detail @ detail.T >= SAME_VIEW_CORRELATION
        """For each pair of frames, whether one fixed camera took both."""
        np.fill_diagonal(self.same_view, True)
        self.motion_masks = [self._compute_motion_mask(i) for i in range(len(thumbnails))]
        """For each frame of a fixed camera, a mask of the cells that differ from the background. Otherwise None."""

    @property
    def count(self) -> float:
        """The effective number of distinct views (the inverse Simpson index)."""
        return float(1 / self.same_view.mean())

    def compute_motion_fraction(self, frame: int, xyxy: np.ndarray) -> np.ndarray:
        """Compute the fraction of each normalised box in `xyxy` that differs from the background."""
        cells = self.motion_masks[frame]
        if cells is None:
            return np.ones(len(xyxy))
        low = np.floor(xyxy[:, :2] * MOTION_GRID).astype(int).clip(0, MOTION_GRID - 1)
        high = np.maximum(np.ceil(xyxy[:, 2:] * MOTION_GRID).astype(int), low + 1)
        return np.array([cells[y1:y2, x1:x2].mean() for (x1, y1), (x2, y2) in zip(low, high, strict=True)])

    def find_moving_blocks(self, frame: int) -> np.ndarray:
        """Return the blocks of a coarse grid that contain motion, as normalised boxes."""
        cells = self.motion_masks[frame]
        if cells is None:
            return np.zeros((0, 4))
        fractions = cv2.resize(cells.astype(np.float32), (BLOCK_GRID,) * 2, interpolation=cv2.INTER_AREA)
        corners = np.argwhere(fractions >= MOVING_BLOCK_FRACTION)[:, ::-1]
        return np.hstack([corners, corners + 1]) / BLOCK_GRID

    def _compute_motion_mask(self, frame: int) -> np.ndarray | None:
        others = [other for other in self.neighbours[frame] if self.same_view[frame, other]]
        if len(others) < MIN_NEIGHBOURS:
            return None
        change = self._greys[frame] - np.median(self._greys[others], axis=0).astype(np.float32)
        # Exposure and glare change wide areas evenly.
        lighting = cv2.medianBlur((change + 128).clip(0, 255).astype(np.uint8), MOTION_GRID // 4 + 1) - 128.0
        change = np.abs(change - lighting)
        return change > max(MIN_CHANGE_LEVELS, NOISE_MULTIPLE * float(np.median(change)))


def _compute_local_contrast(grey: np.ndarray) -> np.ndarray:
    """Compute local contrast as a unit vector, compressed so that a lamp does not dominate."""
    cells = cv2.resize(grey.astype(np.float32), (32, 32), interpolation=cv2.INTER_AREA)
    detail = np.tanh((cells - cv2.blur(cells, (3, 3))) / 2).ravel()
    return detail / max(float(np.linalg.norm(detail)), 1e-6)
