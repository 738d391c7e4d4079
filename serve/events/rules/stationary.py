"""Re-identification of stationary objects, such as parked cars, from their pixels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from serve.detections import compute_box_areas, compute_pairwise_intersection
from serve.events.rules.geometry import has_moved, is_adjacent
from serve.events.rules.region import MATCH_SIMILARITY, MISMATCH_SIMILARITY, LumaFrame, StationaryRegion
from serve.events.sample import FrameSample
from serve.events.tracked_object import ObjectHistory, TrackedObject
from serve.media.background import GRID_SIDE, BackgroundModel, crop_grid, resample_grid
from serve.model.letterbox import Letterbox

CHECK_INTERVAL_SECONDS = 0.25
# A region without motion is compared this often, to follow gradual changes.
IDLE_INTERVAL_SECONDS = 10
# The fraction of a box that a region must cover to be compared with it, and to need no region of its own.
MIN_COVERAGE = 0.5
FULL_COVERAGE = 0.8
# An object still counts as an occluder for this long after its last detection.
OCCLUDER_SECONDS = 1.2
MIN_MOVING_FRACTION = 0.2
MAX_REGIONS = 200


class StationaryRegistry:
    """Keeps a region for each object's latest position until that position is seen empty.

    Args:
        is_enabled: if False, no object is marked as stationary.
    """

    def __init__(self, is_enabled: bool = True) -> None:
        self._is_enabled = is_enabled
        self._regions: list[StationaryRegion] = []
        """Least recently matched first."""
        self.object_regions: dict[TrackedObject, StationaryRegion] = {}
        """The region of each live object's latest box. It may have been removed from `_regions`."""
        self._background = BackgroundModel(np.empty(0))
        self._moving = np.empty(0, bool)
        self._checked_at = -math.inf
        self._recent_objects: list[TrackedObject] = []
        self._untracked_boxes: Sequence[np.ndarray] = ()

    def update(self, sample: FrameSample, objects: Sequence[TrackedObject]) -> None:
        """Set `is_stationary` on those of the live `objects` that `sample` shows, and delete regions seen empty."""
        self.object_regions = {one: self.object_regions[one] for one in objects if one in self.object_regions}
        visible = [tracked_object for tracked_object in objects if tracked_object.last_time == sample.time]
        self._recent_objects = [one for one in objects if sample.time - one.last_time <= OCCLUDER_SECONDS]
        is_due = not 0 <= sample.time - self._checked_at < CHECK_INTERVAL_SECONDS
        has_new_object = any(tracked_object not in self.object_regions for tracked_object in visible)
        if not (has_new_object or (is_due and (visible or self._regions))):
            return
        self._checked_at = sample.time
        frame = LumaFrame(sample.get_luma(), sample.time)
        has_changed = self._update_motion(frame)
        self._untracked_boxes = sample.untracked_boxes
        for tracked_object in visible:
            self._update_object(frame, tracked_object)
        self._remove_empty_regions(frame, visible, has_changed)
        del self._regions[:-MAX_REGIONS]

    def __contains__(self, region: StationaryRegion) -> bool:
        """Return whether `region` has contrast and has not been seen empty."""
        return region in self._regions

    def detach_events(self) -> None:
        """Prevent later tracks from extending earlier events, as after a gap in the footage."""
        for region in self._regions:
            region.history.events.clear()

    def dump_state(self) -> list[dict[str, Any]]:
        """Return the regions as JSON values."""
        return [region.to_json() for region in self._regions]

    def load_state(self, state: Sequence[dict[str, Any]]) -> None:
        """Restore the regions that `dump_state` returned."""
        self._regions = [StationaryRegion.from_json(region) for region in state]

    def _update_object(self, frame: LumaFrame, tracked_object: TrackedObject) -> None:
        box = tracked_object.box
        region = self.object_regions.get(tracked_object)
        if tracked_object.is_stationary or (region is None and self._is_enabled):
            # Headlights can shift a box along a car. Further than that, the object itself has moved.
            is_near = is_adjacent(tracked_object.first_box, box)
            region = self._match_region(frame, tracked_object) if is_near else None
            if region or tracked_object.is_stationary:
                tracked_object.history = region.history if region else ObjectHistory(first_time=frame.time)
            tracked_object.is_stationary = region is not None
        elif region is None or region not in self._regions:
            region = None
        elif self._compare_region(frame, region, region.box, tracked_object) < MATCH_SIMILARITY:
            self._regions.remove(region)
            region = None
        if region and region.compute_coverage(box) >= FULL_COVERAGE:
            self._regions.remove(region)
            self._regions.append(region)
        else:
            region = StationaryRegion.from_frame(frame, box, tracked_object.history)
            if region.compare(frame, box) >= MATCH_SIMILARITY:  # Without contrast, it could never be seen empty.
                self._regions.append(region)
        self.object_regions[tracked_object] = region

    def _match_region(self, frame: LumaFrame, tracked_object: TrackedObject) -> StationaryRegion | None:
        """Return a region that shows the same as the object's box. Only its current one needs no new evidence."""
        box = tracked_object.box
        candidates = [region for region in self._regions if region.compute_coverage(box) >= MIN_COVERAGE]
        fallback = None
        for region in sorted(candidates, key=lambda region: -region.compute_coverage(box)):
            similarity = self._compare_region(frame, region, box, tracked_object)
            if similarity >= MATCH_SIMILARITY:
                return region
            if region is self.object_regions.get(tracked_object):
                if similarity < MISMATCH_SIMILARITY and not has_moved(tracked_object.first_box, box):
                    # An undetected occluder shows as motion.
                    similarity = region.compare(frame, box, self._find_occluders(region, tracked_object), self._moving)
                fallback = None if similarity < MISMATCH_SIMILARITY else region
        return fallback

    def _update_motion(self, frame: LumaFrame) -> np.ndarray:
        """Set `_moving`, and return the cells that moved at this check or the previous one."""
        grid = resample_grid(frame.luma, Letterbox.fit(frame.luma.shape[::-1], GRID_SIDE).scaled_wh[::-1])
        was_moving = self._moving
        self._moving = self._background.compute_change(grid) > 1
        self._background.update(grid)
        return self._moving | was_moving if was_moving.shape == grid.shape else self._moving

    def _remove_empty_regions(self, frame: LumaFrame, visible: list[TrackedObject], has_changed: np.ndarray) -> None:
        """Remove the regions that differ where nothing is detected and nothing moves, as a passing occluder would."""
        owners = {region: tracked_object for tracked_object, region in self.object_regions.items()}
        in_use = {self.object_regions[tracked_object] for tracked_object in visible}
        for region in [region for region in self._regions if region not in in_use]:
            is_due = not 0 <= frame.time - region.compared_at < IDLE_INTERVAL_SECONDS
            if is_due or crop_grid(has_changed, region.box).any():
                occluders = self._find_occluders(region, owners.get(region))
                if region.compare(frame, region.box, occluders, self._moving) < MISMATCH_SIMILARITY:
                    self._regions.remove(region)

    def _compare_region(
        self, frame: LumaFrame, region: StationaryRegion, box: np.ndarray, owner: TrackedObject
    ) -> float:
        """Compare all pixels first, since an overlapping box may be a duplicate detection and no occluder."""
        similarity = region.compare(frame, box)
        if similarity < MATCH_SIMILARITY and (occluders := self._find_occluders(region, owner)):
            return region.compare(frame, box, occluders)
        return similarity

    def _find_occluders(self, region: StationaryRegion, owner: TrackedObject | None) -> list[np.ndarray]:
        """Return the boxes, other than `owner`'s, that overlap `region` and may be in front of it.

        A box is behind the region only if it was there first, is still, and covers most of it: a parked car's box
        around a person.
        """
        candidates = [(other.box, other.history.first_time) for other in self._recent_objects if other is not owner]
        candidates += [(box, math.inf) for box in self._untracked_boxes]
        occluders = []
        for box, first_time in candidates:
            overlap = compute_pairwise_intersection(region.box[None], box[None])[0, 0]
            moving = crop_grid(self._moving, box)
            is_behind = (
                first_time <= region.history.first_time
                and moving.sum() <= MIN_MOVING_FRACTION * moving.size
                and overlap >= MIN_COVERAGE * compute_box_areas(region.box)
            )
            if overlap > 0 and not is_behind:
                occluders.append(box)
        return occluders
