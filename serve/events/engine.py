"""The event lifecycle."""

import math
from collections.abc import Sequence

import numpy as np

from serve.events.rules.frame_history import FrameHistory
from serve.events.rules.geometry import FULL_FRAME, Point, get_foot_point, is_adjacent, is_inside
from serve.events.rules.lines import Line
from serve.events.rules.region import MATCH_SIMILARITY, LumaFrame
from serve.events.rules.rest_positions import RestPositions
from serve.events.rules.stationary import StationaryRegistry
from serve.events.rules.zones import Zone
from serve.events.sample import FrameSample, Observation
from serve.events.tracked_object import TrackedObject, Transition

UNSEEN_TIMEOUT_SECONDS = 5.0
# The tracker can pass an id to the next visitor at one position. After this long, pixels must confirm the id.
MIN_ABSENCE_SECONDS = 1.0


class EventEngine:
    """Turns one video's samples into event transitions.

    Args:
        zones: by default, one zone that covers the frame.
        ignore: normalized polygons in which objects are suppressed.
        suppress_stationary: suppress a track if the pixels show an object that already has an event.
    """

    def __init__(
        self,
        zones: Sequence[Zone] | None = None,
        lines: Sequence[Line] = (),
        ignore: Sequence[Sequence[Point]] = (),
        suppress_stationary: bool = True,
    ) -> None:
        self.registry = StationaryRegistry(suppress_stationary)
        if zones is None:
            zones = [Zone("frame", FULL_FRAME)]
        self._rules: list[Zone | Line] = [*zones, *lines]
        self._ignore = ignore
        self._suppress_stationary = suppress_stationary
        self._objects: dict[int, TrackedObject] = {}
        self._history = FrameHistory()
        self._rest_positions = RestPositions()
        self._previous_time = -math.inf

    def update(self, sample: FrameSample) -> list[Transition]:
        """Process the next sample."""
        transitions = self.expire() if sample.follows_gap else []
        observations = {observation.track: observation for observation in sample.observations}
        self._objects = {
            track: tracked_object
            for track, tracked_object in self._objects.items()
            if not self._is_gone(tracked_object, observations.get(track), sample)
        }
        self._previous_time = sample.time
        visible: dict[TrackedObject, Observation] = {}
        for track, observation in observations.items():
            if track not in self._objects:
                self._objects[track] = self._resume_or_create_object(observation, sample)
            self._objects[track].update(observation, sample.time)
            visible[self._objects[track]] = observation
        if sample.is_decoded or self._objects:
            self._history.append(sample)
        self.registry.update(sample, list(self._objects.values()))
        self._rest_positions.update(self.registry.object_regions)
        ignored = {tracked_object for tracked_object in visible if self._is_ignored(tracked_object)}
        for rule in self._rules:
            transitions += rule.update(visible, ignored, sample.time)
            transitions += rule.expire(set(self._objects.values()))
        return transitions

    def expire(self) -> list[Transition]:
        """End all events, as at the end of a video or a gap in it."""
        self._objects = {}
        self._history = FrameHistory()
        self.registry.detach_events()
        return [transition for rule in self._rules for transition in rule.expire(set())]

    def _is_ignored(self, tracked_object: TrackedObject) -> bool:
        return any(is_inside(get_foot_point(tracked_object.box), polygon) for polygon in self._ignore)

    def _resume_or_create_object(self, observation: Observation, sample: FrameSample) -> TrackedObject:
        """Return the object for a new track: an undetected one that stayed in view, or else a new one."""
        visible_tracks = {other.track for other in sample.observations}
        for track, tracked_object in self._objects.items():
            is_candidate = track not in visible_tracks and tracked_object.label == observation.label
            if not is_candidate or self._rest_positions.is_other_object(sample, tracked_object, observation.box):
                continue
            if self._history.has_stayed_in_view(sample, tracked_object, observation.box):
                return self._objects.pop(track)
        is_background = self._suppress_stationary and self._history.is_background(sample, observation.box)
        return TrackedObject(observation, sample.time, is_background)

    def _is_gone(self, tracked_object: TrackedObject, observation: Observation | None, sample: FrameSample) -> bool:
        """Return whether `tracked_object` has timed out, or its track id has passed to another object."""
        if observation and self._rest_positions.is_other_object(sample, tracked_object, observation.box):
            return True
        # Samples can be far apart, so an object times out only if a sample was without it.
        if observation and tracked_object.last_time == self._previous_time:
            return False
        unseen_seconds = sample.time - tracked_object.last_time
        if unseen_seconds > UNSEEN_TIMEOUT_SECONDS:
            return True
        if not observation or unseen_seconds <= MIN_ABSENCE_SECONDS:
            return False
        is_near = is_adjacent(tracked_object.box, observation.box)
        return is_near and not self._is_same_object(sample, tracked_object, observation.box)

    def _is_same_object(self, sample: FrameSample, tracked_object: TrackedObject, box: np.ndarray) -> bool:
        """Return whether `tracked_object` kept its position, has the same pixels at `box`, or stayed in view."""
        region = self.registry.object_regions[tracked_object]
        if region in self.registry and not self._history.may_have_been_empty(region, tracked_object.last_time):
            return True
        similarity = region.translate(box).compare(LumaFrame(sample.get_luma(), sample.time), box)
        return similarity >= MATCH_SIMILARITY or self._history.has_stayed_in_view(sample, tracked_object, box)
