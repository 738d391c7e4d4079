"""Line crossings."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from serve.events.rules.geometry import Point, compute_signed_distance, get_foot_point, has_moved
from serve.events.sample import Observation
from serve.events.tracked_object import EventBuilder, TrackedObject, Transition

# An object has crossed once it is this fraction of its box's shorter side past the line.
MARGIN_FRACTION = 0.1


@dataclass
class _Trajectory:
    foot: Point
    is_right: bool
    """The side on which the object last was by more than the margin."""
    anchor_box: np.ndarray | None
    """Its box at the first observation or the last crossing. None once it has moved from there."""
    intersects_line: bool = False
    """It last changed sides between the line's end points."""
    was_outside_ignore: bool = False
    """It was outside every `ignore` polygon at some time before `pending`."""
    pending: EventBuilder | None = None
    """Its last crossing, while a rule suppresses it."""


@dataclass
class Line:
    """Counts the objects of `classes` (by default all) that cross towards one of `directions`."""

    name: str
    start: Point
    end: Point
    classes: Collection[str] | None
    directions: Collection[str]
    _trajectories: dict[TrackedObject, _Trajectory] = field(default_factory=dict)

    def update(
        self, visible: Mapping[TrackedObject, Observation], ignored: Collection[TrackedObject], time: float
    ) -> Iterator[Transition]:
        """Yield the transitions for the frame at `time`. `ignored` objects are inside an `ignore` polygon.

        A crossing stays pending while a rule suppresses it, and is counted once none does.
        """
        for tracked_object, observation in visible.items():
            if tracked_object not in self._trajectories:
                foot = get_foot_point(observation.box)
                is_right = compute_signed_distance(self.start, self.end, foot) > 0
                self._trajectories[tracked_object] = _Trajectory(foot, is_right, observation.box)
            trajectory = self._trajectories[tracked_object]
            if direction := self._detect_crossing(trajectory, observation.box):
                if trajectory.pending:
                    yield "suppress", trajectory.pending
                    trajectory.pending = None
                if direction in self.directions and (not self.classes or tracked_object.label in self.classes):
                    trajectory.pending = EventBuilder(self.name, tracked_object, time, direction=direction)
                    trajectory.pending.update(observation, time)
            event = trajectory.pending
            if not event:
                trajectory.was_outside_ignore |= tracked_object not in ignored
            elif tracked_object in ignored or not trajectory.was_outside_ignore:
                event.reason = "ignore"
            else:
                event.reason = "stationary" if tracked_object.is_stationary else tracked_object.rejection_reason
                if not event.reason:
                    trajectory.pending = None
                    yield "cross", event

    def expire(self, live_objects: Collection[TrackedObject]) -> Iterator[Transition]:
        """Report the pending crossings of the objects that are not among `live_objects` as suppressed."""
        for tracked_object in [key for key in self._trajectories if key not in live_objects]:
            if event := self._trajectories.pop(tracked_object).pending:
                yield "suppress", event

    def _detect_crossing(self, trajectory: _Trajectory, box: np.ndarray) -> str | None:
        """Advance `trajectory` to `box`, and return the side to which it has crossed, if any."""
        foot = get_foot_point(box)
        distance = compute_signed_distance(self.start, self.end, foot)
        is_right = distance > 0
        if is_right != (compute_signed_distance(self.start, self.end, trajectory.foot) > 0):
            sides = [compute_signed_distance(trajectory.foot, foot, point) for point in (self.start, self.end)]
            trajectory.intersects_line = sides[0] * sides[1] <= 0
        trajectory.foot = foot
        if trajectory.anchor_box is not None and not has_moved(trajectory.anchor_box, box):
            return None
        trajectory.anchor_box = None
        is_past_margin = abs(distance) > MARGIN_FRACTION * (box[2:] - box[:2]).min()
        if is_right == trajectory.is_right or not is_past_margin:
            return None
        trajectory.is_right = is_right
        trajectory.anchor_box = box
        if not trajectory.intersects_line:
            return None
        return "right" if is_right else "left"
