"""The state of one tracked object, and of each of its events."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from serve.events.event import Event
from serve.events.rules.geometry import has_moved
from serve.events.sample import Observation

SCORE_WINDOW_SECONDS = 1
MIN_REST_SECONDS = 0.9
# A snapshot costs a colour conversion, so it is retaken only for a clearly higher score.
MIN_SNAPSHOT_SCORE_GAIN = 0.05

RowT = TypeVar("RowT", bound=Event)


@dataclass
class ObjectHistory:
    """The alerts of one physical object. Tracks that show the same stationary object share one history."""

    alerted_rules: set[str] = field(default_factory=set)
    events: dict[str, "EventBuilder"] = field(default_factory=dict)
    """The latest event by rule name, since the last gap in the footage."""
    first_time: float = -math.inf
    """When the object was first detected. The default stands for a time before the process started."""


class TrackedObject:
    """One track's class vote, confidence and latest position.

    Args:
        is_background: the pixels under the first box did not change when it was detected.
    """

    def __init__(self, observation: Observation, time: float, is_background: bool) -> None:
        self.track = observation.track
        self.label = observation.label
        self.first_box = self.box = observation.box
        self.last_time = time
        self.is_stationary = False
        """The pixels under its box have always matched a region that an earlier track left."""
        self.history = ObjectHistory(first_time=time)
        self._is_background = is_background
        self._rest_box = observation.box
        self._rest_start_time = time
        self._hit_count = 0
        self._is_confident = False
        self._votes: dict[str, float] = defaultdict(float)
        self._recent: deque[tuple[float, bool]] = deque()

    @property
    def is_at_rest(self) -> bool:
        """Whether it is stationary, or its box has not moved for `MIN_REST_SECONDS`."""
        return self.is_stationary or self.last_time - self._rest_start_time >= MIN_REST_SECONDS

    @property
    def rejection_reason(self) -> str | None:
        """Why its detections are not yet enough for an alert, or None once they are."""
        if self._is_background and self._hit_count == 1:
            return "single_detection"
        return None if self._is_confident else "conf"

    def update(self, observation: Observation, time: float) -> None:
        """Add the observation made at `time`."""
        self.box = observation.box
        self.last_time = time
        if has_moved(self._rest_box, self.box):
            self._rest_box = self.box
            self._rest_start_time = time
        self._votes[observation.label] += observation.score
        self.label = max(self._votes, key=self._votes.__getitem__)
        self._hit_count += 1
        if not self._is_confident:
            self._recent.append((time, observation.is_confident))
            while time - self._recent[0][0] >= SCORE_WINDOW_SECONDS:
                self._recent.popleft()
            self._is_confident = 2 * sum(is_confident for _, is_confident in self._recent) > len(self._recent)


@dataclass(eq=False)
class EventBuilder:
    """One object's time in a zone or its crossing of a line, with its best frame."""

    rule: str
    tracked_object: TrackedObject
    first_time: float
    last_time: float = 0
    best_time: float = 0
    best_score: float = -1
    direction: str | None = None
    """The side to which a line was crossed."""
    reason: str | None = None
    """Why it is suppressed: a key of `report.REASON_DESCRIPTIONS`."""
    is_reported: bool = False
    _best_observation: Observation | None = None

    def update(self, observation: Observation, time: float) -> None:
        """Extend the event to `time`."""
        self.last_time = time
        if observation.score >= self.best_score + MIN_SNAPSHOT_SCORE_GAIN:
            self.best_time = time
            self.best_score = observation.score
            self._best_observation = observation

    def pop_best_observation(self) -> Observation | None:
        """Return the best observation if it has changed since the last call, and release its frame."""
        observation = self._best_observation
        self._best_observation = None
        return observation

    def update_row(self, row: RowT, time_origin: float = 0) -> RowT:
        """Return `row` with the event's current state, and with times relative to `time_origin`."""
        return replace(
            row,
            track=self.tracked_object.track,
            label=self.tracked_object.label,
            first_time=self.first_time - time_origin,
            last_time=self.last_time - time_origin,
            best_time=self.best_time - time_origin,
            best_score=self.best_score,
            reason=self.reason,
        )


Transition = tuple[Literal["start", "suppress", "update", "end", "cross"], EventBuilder]
"""An event opens with `start`, or `suppress` if it has a reason, and closes with `end`. `cross` does both.
A suppressed crossing has only `suppress`.

An `update` can follow `end`: a stationary object that is detected again extends its original event.
"""
