"""Zones: when an object's event starts, is suppressed, and ends."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from serve.events.rules.geometry import Point, get_foot_point, has_moved, is_inside
from serve.events.sample import Observation
from serve.events.tracked_object import EventBuilder, TrackedObject, Transition

OUTSIDE_TIMEOUT_SECONDS = 2


@dataclass
class Zone:
    """Starts an event for each object of `classes` (by default all) that is inside `polygon` for `min_seconds`."""

    name: str
    polygon: Sequence[Point]
    classes: Collection[str] | None = None
    min_seconds: float = 0
    _events: dict[tuple[TrackedObject, str | None], EventBuilder] = field(default_factory=dict)
    """The open events, by object and by the reason that suppresses the whole event."""
    _inside_boxes: WeakKeyDictionary[TrackedObject, np.ndarray] = field(default_factory=WeakKeyDictionary)

    def update(
        self, visible: Mapping[TrackedObject, Observation], ignored: Collection[TrackedObject], time: float
    ) -> Iterator[Transition]:
        """Yield the transitions for the frame at `time`. `ignored` objects are inside an `ignore` polygon."""
        for tracked_object, observation in visible.items():
            is_open = (tracked_object, None) in self._events
            is_selected = is_open or not self.classes or tracked_object.label in self.classes
            if not is_selected or not self._contains(tracked_object):
                continue
            history = tracked_object.history
            original = history.events.get(self.name) if tracked_object.is_stationary else None
            is_repeat = tracked_object.is_stationary and self.name in history.alerted_rules and not is_open
            reason = "stationary" if is_repeat else None
            if tracked_object in ignored:
                reason = "ignore"
            if (tracked_object, reason) not in self._events:
                # Time towards `min_seconds` carries over between the tracks of one stationary object.
                first_time = original.first_time if original and not reason else time
                self._events[tracked_object, reason] = EventBuilder(self.name, tracked_object, first_time)
            event = self._events[tracked_object, reason]
            event.update(observation, time)
            if not reason:
                history.events[self.name] = event
            elif reason == "stationary" and original and not original.reason:
                original.last_time = time
                yield "update", original
            yield from self._report(event, reason)

    def expire(self, live_objects: Collection[TrackedObject]) -> Iterator[Transition]:
        """End the events whose object is not among `live_objects`, or has been outside for the timeout."""
        for key, event in list(self._events.items()):
            outside_seconds = event.tracked_object.last_time - event.last_time
            if event.tracked_object not in live_objects or outside_seconds > OUTSIDE_TIMEOUT_SECONDS:
                del self._events[key]
                if not event.is_reported:
                    yield "suppress", event
                yield "end", event

    def _contains(self, tracked_object: TrackedObject) -> bool:
        """Apply hysteresis, since the box of an object on the border jitters in and out."""
        if is_inside(get_foot_point(tracked_object.box), self.polygon):
            self._inside_boxes[tracked_object] = tracked_object.box
        elif tracked_object in self._inside_boxes and has_moved(self._inside_boxes[tracked_object], tracked_object.box):
            del self._inside_boxes[tracked_object]
        return tracked_object in self._inside_boxes

    def _report(self, event: EventBuilder, reason: str | None) -> Iterator[Transition]:
        if event.is_reported:
            yield "update", event
        elif reason:
            event.reason = reason
            event.is_reported = True
            yield "suppress", event
        elif event.tracked_object.rejection_reason:
            event.reason = event.tracked_object.rejection_reason
        elif event.last_time - event.first_time < self.min_seconds:
            event.reason = "min_seconds"
        else:
            event.reason = None
            event.is_reported = True
            event.tracked_object.history.alerted_rules.add(self.name)
            yield "start", event
