"""The state of one track."""

from collections import deque
from typing import NamedTuple

import numpy as np

from serve.stages.tracking.appearance import compute_appearance_distances

VELOCITY_WINDOW = 6
AVERAGE_WINDOW = 8
# Priors for a new track.
INITIAL_POSITION_ERROR = 0.6
INITIAL_APPEARANCE_CHANGE = 0.15


class TrackObservation(NamedTuple):
    """One detection of an object."""

    time: float
    """Seconds on the tracker's clock."""
    xyxy: np.ndarray
    class_id: int
    margin: float
    """(score - threshold) / (1 - threshold). It is negative for a low-score detection."""
    appearance: np.ndarray
    is_reused: bool = False
    """It is copied from an earlier frame, in a static region."""


class Track:
    """A tracklet, which starts with a confident detection. The tracklets of one object share an `id`."""

    def __init__(self, observation: TrackObservation) -> None:
        self.id: int | None = None
        """The output id, once the track is confirmed."""
        self.is_id_final = False
        self.first = [observation]
        self.recent = deque([observation], maxlen=VELOCITY_WINDOW)
        self.last_confident = observation
        self.class_ids = {observation.class_id}
        self.appearance = observation.appearance
        self.hit_count = 1
        self.total_margin = observation.margin
        self.mean_position_error = INITIAL_POSITION_ERROR
        """The moving average of the distance from the predicted position, in box sizes."""
        self.mean_appearance_change = INITIAL_APPEARANCE_CHANGE
        """The moving average of the observations' distance from `appearance`."""

    @property
    def last(self) -> TrackObservation:
        """The latest observation, of any score."""
        return self.recent[-1]

    def add(self, observation: TrackObservation, position_error: float) -> None:
        """Extend the track. A low-score or reused observation updates only its position."""
        self.recent.append(observation)
        if len(self.first) < VELOCITY_WINDOW:
            self.first.append(observation)
        if observation.margin >= 0:
            self.last_confident = observation
        if observation.margin >= 0 and not observation.is_reused:
            self.class_ids.add(observation.class_id)
            self.hit_count += 1
            self.total_margin += observation.margin
            weight = 1 / min(self.hit_count, AVERAGE_WINDOW)
            change = compute_appearance_distances(self.appearance[None], observation.appearance[None])[0, 0]
            self.mean_position_error += weight * (position_error - self.mean_position_error)
            self.mean_appearance_change += weight * (change - self.mean_appearance_change)
            self.appearance = (1 - weight) * self.appearance + weight * observation.appearance
