"""A short history of frames, which supplies pixel evidence where detections are sparse."""

from collections import deque
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from serve.events.rules.geometry import is_adjacent
from serve.events.rules.region import MATCH_SIMILARITY, MISMATCH_SIMILARITY, LumaFrame, StationaryRegion
from serve.events.sample import FrameSample
from serve.events.tracked_object import ObjectHistory, TrackedObject
from serve.media.background import BackgroundModel, blur_grid, crop_grid

SAMPLE_INTERVAL_SECONDS = 0.45
HISTORY_SECONDS = 10
# Limits for foreground that is one object: its area as a fraction of the box, and its longer side over the box's.
MIN_FOREGROUND_FRACTION = 0.05
MIN_SIZE_RATIO = 0.4
MAX_SIZE_RATIO = 1.5
DILATION_CELLS = 5
# The size excludes this fraction of the foreground on each side, as noise.
OUTLIER_FRACTION = 0.05


class _Entry(NamedTuple):
    time: float
    luma: np.ndarray
    boxes: list[np.ndarray]


class FrameHistory:
    """The luma grids and tracked boxes of the last `HISTORY_SECONDS`."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque()

    def append(self, sample: FrameSample) -> None:
        """Store `sample`, unless the previous one is less than `SAMPLE_INTERVAL_SECONDS` old."""
        if self._entries and sample.time - self._entries[-1].time < SAMPLE_INTERVAL_SECONDS:
            return
        boxes = [observation.box for observation in sample.observations]
        self._entries.append(_Entry(sample.time, sample.get_luma(), boxes))
        while sample.time - self._entries[0].time > HISTORY_SECONDS:
            self._entries.popleft()

    def is_background(self, sample: FrameSample, box: np.ndarray) -> bool:
        """Return whether the pixels under `box` match in every stored frame, over at least half of the history."""
        if not self._entries or sample.time - self._entries[0].time < HISTORY_SECONDS / 2:
            return False
        region = StationaryRegion.from_frame(LumaFrame(sample.get_luma(), sample.time), box, ObjectHistory())
        frames = (LumaFrame(entry.luma, entry.time) for entry in self._entries)
        return all(region.compare(frame, box) >= MATCH_SIMILARITY for frame in frames)

    def may_have_been_empty(self, region: StationaryRegion, start_time: float) -> bool:
        """Return whether a frame after `start_time` shows neither the object of `region` nor motion at its position.

        Motion is measured after lighting compensation, since headlights change every pixel of an empty position.
        """
        frames = [LumaFrame(entry.luma, entry.time) for entry in self._entries if entry.time > start_time]
        for previous, frame in pairwise(frames):
            previous_region = StationaryRegion.from_frame(previous, region.box, ObjectHistory())
            has_motion = previous_region.compare(frame, region.box) < MISMATCH_SIMILARITY
            if not (has_motion or region.compare(frame, region.box) >= MATCH_SIMILARITY):
                return True
        return False

    def has_stayed_in_view(self, sample: FrameSample, tracked_object: TrackedObject, box: np.ndarray) -> bool:
        """Return whether the frames since `tracked_object` was last detected show a continuous path to `box`.

        Each must show one undetected object of its size, as foreground that differs from both that frame and `sample`.
        """
        earlier = [entry for entry in self._entries if entry.time <= tracked_object.last_time]
        between = [entry for entry in self._entries if entry.time > tracked_object.last_time]
        if not earlier or not between:
            return False
        last_box = tracked_object.box
        region = StationaryRegion.from_frame(LumaFrame(earlier[-1].luma, earlier[-1].time), last_box, ObjectHistory())
        if region.compare(LumaFrame(sample.get_luma(), sample.time), last_box, [box]) >= MATCH_SIMILARITY:
            return False  # It is still at its last position.
        background = BackgroundModel(earlier[-1].luma)
        # Foliage and on-screen clocks change in every frame, so only cells on which those two agree are informative.
        is_informative = (
            blur_grid(background.compute_change(sample.get_luma()) > 1, DILATION_CELLS, DILATION_CELLS) == 0
        )
        # They also agree if both show an object at one position, and then the empty position would be foreground.
        crop_grid(is_informative, box)[:] = False
        for entry in between:
            if entry.luma.shape != is_informative.shape:
                return False
            is_foreground = is_informative & (background.compute_change(entry.luma) > 1)
            for tracked_box in entry.boxes:
                crop_grid(is_foreground, tracked_box)[:] = False
            foreground_box = _locate_single_object(is_foreground, box)
            if foreground_box is None or not is_adjacent(last_box, foreground_box):
                return False
            last_box = foreground_box
        return is_adjacent(last_box, box)


def _locate_single_object(is_foreground: np.ndarray, box: np.ndarray) -> np.ndarray | None:
    """Return the normalized `box` moved onto the mask's one object, if that has its size and is clear of the edges."""
    box_shape = np.array(crop_grid(is_foreground, box).shape)
    cells = np.argwhere(is_foreground)
    if len(cells) <= MIN_FOREGROUND_FRACTION * box_shape.prod():
        return None
    near, far = np.quantile(cells, (OUTLIER_FRACTION, 1 - OUTLIER_FRACTION), axis=0)
    center = (near + far) / 2
    is_inside_frame = (np.minimum(center, is_foreground.shape - center) > box_shape / 2).all()
    if not (is_inside_frame and MIN_SIZE_RATIO <= max(far - near) / max(*box_shape, 1) <= MAX_SIZE_RATIO):
        return None
    return box + np.tile((center / is_foreground.shape)[::-1] - (box[:2] + box[2:]) / 2, 2)
