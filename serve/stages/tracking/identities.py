"""Track confirmation, id assignment, and re-identification of objects that were lost."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from serve.stages.tracking.appearance import compute_appearance_distances
from serve.stages.tracking.track import Track, TrackObservation

# Two high-score detections confirm a track, or up to ten that only just reach the threshold.
MIN_HITS = 2
EVIDENCE_PER_HIT = 0.1
MIN_EVIDENCE = 1.0
# At a low frame rate, the time that the detections cover confirms it sooner: one frame's interval, or several frames'.
SINGLE_HIT_SECONDS = 0.9
MULTIPLE_HIT_SECONDS = 0.6
MAX_GAP_SECONDS = 5.0
# Each of these differences between two tracks adds 1 to the cost of linking them. Distances are in box sizes.
DISTANCE = 0.3
DISTANCE_PER_SECOND = 0.5
APPEARANCE_DIFFERENCE = 0.25
LOG_SIZE_RATIO = 0.4
GAP_SECONDS = 3.0
MAX_LINK_COST = 2.0


class IdAssigner:
    """Assigns the ids of one scene's tracks."""

    def __init__(self, new_ids: Iterator[int], size_wh: tuple[int, int]) -> None:
        self._new_ids = new_ids
        self._size_wh = size_wh
        self._confirmed: list[Track] = []

    def confirm_tracks(self, tracks: Iterable[Track], time: float, frame_interval: float) -> list[Track]:
        """Assign an id to each of `tracks` that has enough evidence. Return the lost tracks whose ids were reused."""
        # A track may be confirmed well after it began, so lost tracks are kept for longer than the gap.
        self._confirmed = [track for track in self._confirmed if time - track.last.time <= 2 * MAX_GAP_SECONDS]
        continued = []
        for track in tracks:
            if track.is_id_final or not _has_enough_evidence(track, frame_interval):
                continue
            costs = {earlier: self._compute_link_cost(earlier, track) for earlier in self._confirmed}
            best = min(costs, key=costs.__getitem__, default=None)
            if not track.id:
                self._confirmed.append(track)
            # One detection gives no velocity, so re-identification is tried again at the second.
            track.is_id_final = track.hit_count >= MIN_HITS
            if best and costs[best] < MAX_LINK_COST:
                track.id = best.id
                track.is_id_final = True
                self._confirmed.remove(best)
                continued.append(best)
            elif not track.id:
                track.id = next(self._new_ids)
        return continued

    def _compute_link_cost(self, earlier: Track, later: Track) -> float:
        gap = later.first[0].time - earlier.last.time
        if not 0 < gap <= MAX_GAP_SECONDS or earlier.class_ids.isdisjoint(later.class_ids):
            return math.inf
        end = _get_center(earlier.last)
        start = _get_center(later.first[0])
        velocity = _compute_velocity(earlier.recent)
        predicted = end + velocity * min(gap, 1)
        if (predicted < 0).any() or (predicted > self._size_wh).any():
            return math.inf  # It left the frame, so an object that enters there may well be another.
        sizes = np.array([_compute_size(earlier.recent), _compute_size(later.first)])
        position_error = (
            np.linalg.norm(start - end - gap * (velocity + _compute_velocity(later.first)) / 2) / sizes.prod() ** 0.25
        )
        return float(
            (position_error / (DISTANCE + DISTANCE_PER_SECOND * gap)) ** 2
            + (
                compute_appearance_distances(earlier.appearance[None], later.appearance[None])[0, 0]
                / APPEARANCE_DIFFERENCE
            )
            ** 2
            + np.mean((np.log(sizes[0] / sizes[1]) / LOG_SIZE_RATIO) ** 2)
            + gap / GAP_SECONDS
        )


def _has_enough_evidence(track: Track, frame_interval: float) -> bool:
    if track.hit_count < MIN_HITS:
        return frame_interval >= SINGLE_HIT_SECONDS
    has_high_scores = track.total_margin + EVIDENCE_PER_HIT * track.hit_count >= MIN_EVIDENCE
    return has_high_scores or track.hit_count * frame_interval >= MULTIPLE_HIT_SECONDS


def _get_center(observation: TrackObservation) -> np.ndarray:
    return (observation.xyxy[:2] + observation.xyxy[2:]) / 2


def _compute_velocity(path: Sequence[TrackObservation]) -> np.ndarray:
    return (_get_center(path[-1]) - _get_center(path[0])) / (path[-1].time - path[0].time or 1)


def _compute_size(path: Sequence[TrackObservation]) -> np.ndarray:
    return np.median([observation.xyxy[2:] - observation.xyxy[:2] for observation in path], axis=0)
