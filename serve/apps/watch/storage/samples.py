"""A bounded, varied sample of each camera's frames, for training a better model."""

import math
import time
from datetime import datetime

import numpy as np

from serve.apps.watch.storage.database import Database
from serve.apps.watch.storage.files import FileStore
from serve.media.background import compute_luma, resample_grid
from serve.media.inputs import load_rgb
from serve.media.video.frame import Frame

SAMPLES_DIRECTORY = "footage"
# The limits per hour of the day, for frames with and without detections.
MAX_FRAME_COUNTS = {"objects": 8, "empty": 2}
SAVE_INTERVAL_SECONDS = {"objects": 3600 / 4, "empty": 3600}
CHECK_INTERVAL_SECONDS = 5
FRAME_SIDE = 1280
GRID_SIDE = 24
MIN_CHANGE_LEVELS = 12


class FrameSampler:
    """Saves unannotated frames from every hour of the day. A new one replaces the oldest of its hour and kind."""

    def __init__(self, camera: str, database: Database, files: FileStore) -> None:
        self._prefix = f"{SAMPLES_DIRECTORY}/{camera}/{camera}"
        self._database = database
        self._files = files
        self._due = dict.fromkeys(MAX_FRAME_COUNTS, -math.inf)
        self._last_cells: dict[str, np.ndarray] = {}

    def sample_frame(self, frame: Frame, has_objects: bool, now: float | None = None) -> None:
        """Save `frame` if one of its kind is due, and it differs from the last. `now` is by `time.time`."""
        kind = "objects" if has_objects else "empty"
        now = time.time() if now is None else now
        if 0 < self._due[kind] - now <= SAVE_INTERVAL_SECONDS[kind]:  # Beyond that, the clock was set back.
            return
        self._due[kind] = now + CHECK_INTERVAL_SECONDS
        cells = resample_grid(compute_luma(frame.picture), (GRID_SIDE, GRID_SIDE))
        if kind in self._last_cells and np.abs(cells - self._last_cells[kind]).max() < MIN_CHANGE_LEVELS:
            return
        local_time = datetime.fromtimestamp(now)
        name = f"{self._prefix}-{local_time:%Y%m%d-%H%M%S}-{kind}.jpg"
        self._due[kind] = now + SAVE_INTERVAL_SECONDS[kind]
        if self._files.save_image(name, load_rgb(frame.picture, FRAME_SIDE)):
            self._last_cells[kind] = cells
            pattern = f"{self._prefix}-*-{local_time:%H}????-{kind}.jpg"
            rows = self._database.read("SELECT path FROM files WHERE path GLOB ? ORDER BY stored_at DESC", pattern)
            self._files.delete_files(*(row[0] for row in rows[MAX_FRAME_COUNTS[kind] :]))
