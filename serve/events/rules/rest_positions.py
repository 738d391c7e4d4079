"""Detection of id switches from an object at rest, such as a parked car, to one that passes it."""

from collections.abc import Mapping

import numpy as np

from serve.detections import compute_box_areas, compute_pairwise_intersection
from serve.events.rules.region import MATCH_SIMILARITY, MISMATCH_SIMILARITY, LumaFrame, StationaryRegion
from serve.events.sample import FrameSample
from serve.events.tracked_object import TrackedObject

# A box is still at a region's position if their intersection is this fraction of the smaller one.
MIN_OVERLAP_FRACTION = 0.5


class RestPositions:
    """The region in which each object was last at rest or first detected, until its box leaves that region."""

    def __init__(self) -> None:
        self._regions: dict[TrackedObject, StationaryRegion | None] = {}

    def update(self, latest_regions: Mapping[TrackedObject, StationaryRegion]) -> None:
        """Update the positions from the region of each live object's latest box."""
        previous = self._regions
        self._regions = {}
        for tracked_object, latest in latest_regions.items():
            region = latest if tracked_object.is_at_rest else previous.get(tracked_object, latest)
            self._regions[tracked_object] = region if region and _overlaps(region.box, tracked_object.box) else None

    def is_other_object(self, sample: FrameSample, tracked_object: TrackedObject, box: np.ndarray) -> bool:
        """Return whether `box` is away from the rest position of `tracked_object`, which has not left that position."""
        region = self._regions.get(tracked_object)
        # A box that overlaps the previous one is continuous movement, whatever the pixels show.
        if region is None or _overlaps(region.box, box) or _overlaps(tracked_object.box, box):
            return False
        similarity = region.compare(LumaFrame(sample.get_luma(), sample.time), region.box, [box])
        if tracked_object.is_at_rest:
            # A jump from rest needs evidence that the position was vacated. NaN, as in darkness, is no evidence.
            return not similarity < MISMATCH_SIMILARITY
        return similarity >= MATCH_SIMILARITY


def _overlaps(first: np.ndarray, second: np.ndarray) -> bool:
    intersection = compute_pairwise_intersection(first[None], second[None])[0, 0]
    return bool(intersection >= MIN_OVERLAP_FRACTION * min(compute_box_areas(first), compute_box_areas(second)))
