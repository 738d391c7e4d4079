"""The tracker's output: every confident detection, and interpolated boxes in a track's short gaps."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from serve.detections import NO_TRACK_ID, Detections, pairwise_iou
from serve.stages.tracking.track import Track
from serve.stages.tracking.tracker import TrackedFrame

# The gap that is filled grows with a track's hits, so that a false track does not persist.
SECONDS_PER_HIT = 0.02
MAX_FILLED_SECONDS = 1.0
# A stream has no later frames to interpolate towards, so a box stays where it was for this long.
COAST_SECONDS = 0.2
# With a longer frame interval, or a box of the same class nearby, an added box is more often wrong than right.
MAX_FILLED_INTERVAL = 0.15
MAX_ADDED_IOU = 0.05

FrameT = TypeVar("FrameT")


class _Box(NamedTuple):
    xyxy: np.ndarray
    score: float
    class_id: int
    track_id: int


class Reporter(Generic[FrameT]):
    """Converts one video's tracked frames, in order, into output detections."""

    def __init__(self, names: Sequence[str], is_live: bool) -> None:
        self._names = names
        self._is_live = is_live
        self._last_seen: dict[int, tuple[float, _Box, Track]] = {}
        self._time = 0.0
        self._queue: deque[tuple[FrameT, TrackedFrame]] = deque()

    def enqueue(self, frame: FrameT, tracked: TrackedFrame) -> None:
        """Add the next frame."""
        self._queue.append((frame, tracked))

    def flush(self, look_ahead_count: int = 0) -> Iterator[tuple[FrameT, Detections]]:
        """Yield the queued frames with their detections, except for the last `look_ahead_count`."""
        while len(self._queue) > look_ahead_count:
            frame, tracked = self._queue.popleft()
            yield frame, self._create_detections(tracked)

    def _create_detections(self, current: TrackedFrame) -> Detections:
        boxes = [_get_box(current, row) for row in np.flatnonzero(current.is_confident).tolist()]
        self._last_seen = {
            track_id: entry
            for track_id, entry in self._last_seen.items()
            if current.time - entry[0] <= MAX_FILLED_SECONDS and not current.starts_scene
        }
        for row, track in current.tracks.items():
            if track.id:
                self._last_seen[track.id] = current.time, _get_box(current, row), track
        if current.time - self._time <= MAX_FILLED_INTERVAL:
            for track_id in self._last_seen.keys() - {box.track_id for box in boxes}:
                added = self._fill_gap(track_id, current.time)
                same_class_boxes = [box for box in boxes if added and box.class_id == added.class_id]
                if added and not (pairwise_iou(added.xyxy[None], _stack_boxes(same_class_boxes)) > MAX_ADDED_IOU).any():
                    boxes.append(added)
        self._time = current.time
        boxes.sort(key=lambda box: -box.score)
        return Detections(
            _stack_boxes(boxes),
            np.array([box.score for box in boxes], np.float32),
            np.array([box.class_id for box in boxes], np.int64),
            [self._names[box.class_id] for box in boxes],
            np.array([box.track_id for box in boxes], np.int64),
            current.detections.truncated,
        )

    def _fill_gap(self, track_id: int, now: float) -> _Box | None:
        """Return a low-score, held or interpolated box for a track that has no confident detection at `now`."""
        last_time, before, track = self._last_seen[track_id]
        # The last confident detection may lie ahead, so a track that is about to recover stays in view.
        if now - track.last_confident.time > min(SECONDS_PER_HIT * track.hit_count, MAX_FILLED_SECONDS):
            return None
        if last_time == now or (self._is_live and now - last_time <= COAST_SECONDS):
            return before
        for _, later in self._queue:
            for row, other in later.tracks.items():
                if other.id == track_id:
                    after = _get_box(later, row)
                    fraction = (now - last_time) / (later.time - last_time)
                    xyxy = before.xyxy + fraction * (after.xyxy - before.xyxy)
                    return before._replace(xyxy=xyxy, score=before.score + fraction * (after.score - before.score))
        return None


def _get_box(tracked: TrackedFrame, row: int) -> _Box:
    """Return the box in `row`. A confident detection keeps its class, and a low-score one takes its track's."""
    detections = tracked.detections
    track = tracked.tracks.get(row)
    class_id = (
        track.last_confident.class_id if track and not tracked.is_confident[row] else int(detections.class_ids[row])
    )
    return _Box(
        detections.xyxy[row], float(detections.scores[row]), class_id, track.id if track and track.id else NO_TRACK_ID
    )


def _stack_boxes(boxes: Sequence[_Box]) -> np.ndarray:
    return np.array([box.xyxy for box in boxes], np.float32).reshape(-1, 4)
