"""Motion gating: selecting the regions of a fixed camera's frame on which the model must run."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import av
import numpy as np

from serve.media.background import BackgroundModel, compute_luma
from serve.stages.regions.views import View
from serve.stages.regions.windows import Window, choose_windows

TILE_CELL_PIXELS = 8
# Inside a known object's box, the change threshold is scaled by this.
OBJECT_THRESHOLD_RATIO = 0.6
# Changed cells are grouped in square blocks of this side.
BLOCK_CELLS = 8
# The model runs on a whole view this often, whether or not it has changed.
REFRESH_SECONDS = 1
# At most this fraction of the views is refreshed per frame, or a slow machine would do nothing else.
MAX_REFRESHED_FRACTION = 0.2


class InferenceRun(NamedTuple):
    """One forward pass: on a view (the whole frame or a tile), or on a window (a crop of that view's input)."""

    view_id: int
    window: Window | None = None


class MotionPlanner:
    """Plans the runs for one video's frames. With `use_windows`, a run may cover only part of a view."""

    def __init__(self, views: Sequence[View], use_windows: bool) -> None:
        self.views = views
        self._use_windows = use_windows
        # Cells are compared with those of the last run, so that slow motion accumulates.
        self._references: dict[int, BackgroundModel] = {}
        self._frame_count = 0
        self._refresh_times = np.full(len(views), -math.inf)

    def __call__(self, image: av.VideoFrame, time: float, objects: np.ndarray) -> list[InferenceRun]:
        """Return the runs for the next frame. `objects` are xyxy boxes, in pixels, that no window may truncate."""
        oldest = np.argsort(self._refresh_times, kind="stable")[: math.ceil(MAX_REFRESHED_FRACTION * len(self.views))]
        due = {i for i in oldest.tolist() if not 0 <= time - self._refresh_times[i] < REFRESH_SECONDS}
        # A track needs two detections, so tiles run on the first two frames.
        is_starting = self._frame_count < (2 if len(self.views) > 1 else 1)
        runs = []
        self._frame_count += 1
        for view_id, cells in enumerate(self._compute_grids(image)):
            is_due = is_starting or view_id in due
            view = self.views[view_id]
            windows = None if is_due else self._plan_windows(view, cells, self._references[view_id], objects)
            if windows is None:
                self._references[view_id] = BackgroundModel(cells)
                self._refresh_times[view_id] = time
                runs.append(InferenceRun(view_id))
            else:
                runs += [InferenceRun(view_id, window) for window in windows]
        return runs

    def _plan_windows(
        self, view: View, cells: np.ndarray, reference: BackgroundModel, objects: np.ndarray
    ) -> list[Window] | None:
        """Return windows that cover a view's changes, and update `reference`. None means the whole view."""
        change = reference.compute_change(cells)
        is_changed = change > 1
        origin = np.tile(view.content[:2], 2)
        cell_wh = np.tile(np.divide(view.letterbox.scaled_wh, cells.shape[::-1]), 2)
        objects = view.to_input(objects)
        for left, top, right, bottom in ((objects - origin) / cell_wh).round().clip(0).astype(int).tolist():
            inside = np.s_[top:bottom, left:right]
            is_changed[inside] |= change[inside] > OBJECT_THRESHOLD_RATIO
        if not is_changed.any():
            return []
        if not self._use_windows:
            return None
        windows = choose_windows(view, origin + cell_wh * _find_changed_boxes(is_changed), objects)
        for window in windows or ():
            left, top, right, bottom = ((window.focus - origin) / cell_wh).round().clip(0).astype(int).tolist()
            reference.update(cells, where=np.s_[top:bottom, left:right])
        return windows

    def _compute_grids(self, image: av.VideoFrame) -> list[np.ndarray]:
        """Return a luma grid for each view."""
        size_wh = self.views[0].letterbox.source_wh
        cells = [compute_luma(image)]
        if len(self.views) > 1:
            fine = compute_luma(image, math.ceil(max(size_wh) / TILE_CELL_PIXELS))
            grid_wh = fine.shape[::-1]
            for view in self.views[1:]:
                left, top, right, bottom = (np.array(view.xyxy) * (grid_wh * 2) / (size_wh * 2)).round().astype(int)
                cells.append(fine[top:bottom, left:right])
        return cells


def _find_changed_boxes(is_changed: np.ndarray) -> np.ndarray:
    """Return the bounds, in cells, of the changed cells in each block that has any."""
    rows, columns = np.nonzero(is_changed)
    blocks = rows // BLOCK_CELLS * is_changed.shape[1] + columns // BLOCK_CELLS
    order = np.argsort(blocks, kind="stable")
    points = np.column_stack([columns, rows])[order]
    starts = np.flatnonzero(np.diff(blocks[order], prepend=-1))
    return np.hstack([np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts) + 1])
