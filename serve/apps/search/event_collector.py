"""Running the tracker and the event engine on a file's segments in order, so that their boundaries have no effect."""

import io
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from serve.apps.search.results import PartialResult, StoredEvent
from serve.detections import Detections
from serve.events.engine import EventEngine
from serve.events.sample import FrameSample
from serve.events.snapshots import encode_crop
from serve.events.tracked_object import EventBuilder, Transition
from serve.media.resize import get_image_size
from serve.media.video.frame import Frame
from serve.stages.clock import Clock
from serve.stages.tracking import LOOK_AHEAD_FRAMES
from serve.stages.tracking.appearance import DESCRIPTOR_LENGTH
from serve.stages.tracking.features import FrameFeatures
from serve.stages.tracking.reporting import Reporter
from serve.stages.tracking.track import Track
from serve.stages.tracking.tracker import Tracker


class EventCollector:
    """Turns the sampled frames of one file into events. `result` is any of its segments, and gives the format."""

    def __init__(self, result: PartialResult, suppress_stationary: bool) -> None:
        self._size_wh = result.size_wh
        self._names = [name for name, _ in result.thresholds]
        self._tracker = Tracker(np.array([threshold for _, threshold in result.thresholds], np.float32))
        self._reporter = Reporter[tuple[Frame, bool, dict[Track, bytes]]](self._names, is_live=False)
        self._engine = EventEngine(suppress_stationary=suppress_stationary)
        self._clock = Clock()
        self._tracker_time = 0.0
        self._latest_crops: dict[int | None, bytes] = {}
        self._events: list[EventBuilder] = []

    def add_segment(self, result: PartialResult) -> None:
        """Process the frames of the next segment."""
        for frame in result.frames:
            if frame.luma:
                luma = av.VideoFrame.from_ndarray(np.asarray(Image.open(io.BytesIO(frame.luma))), format="gray")
            rows = np.reshape(frame.rows, (-1, 6 + DESCRIPTOR_LENGTH))
            class_ids = rows[:, 5].astype(np.int64)
            labels = [self._names[class_id] for class_id in class_ids]
            detections = Detections(rows[:, :4].astype(np.float32), rows[:, 4].astype(np.float32), class_ids, labels)
            camera_motion = None if frame.camera_motion is None else np.array(frame.camera_motion)
            features = FrameFeatures(self._size_wh, rows[:, 6:], frame.is_scene_change, camera_motion)
            self._tracker_time += frame.tracker_interval
            self._clock.advance(self._tracker_time)
            tracked = self._tracker.update(self._tracker_time, detections, features)
            rows_with_crop = tracked.tracks.keys() & frame.crop_indices.keys()
            crops = {tracked.tracks[row]: result.crops[frame.crop_indices[row]] for row in rows_with_crop}
            self._reporter.enqueue((Frame(0, Fraction(frame.time), luma), self._clock.follows_gap, crops), tracked)
            self._run_engine(LOOK_AHEAD_FRAMES)

    def collect_events(self) -> list[StoredEvent]:
        """Return the events in order of arrival. Call it once, after the last segment."""
        self._run_engine(0)
        self._add_events(self._engine.expire())
        return [_convert_event(event) for event in self._events]

    def _run_engine(self, look_ahead_count: int) -> None:
        for (frame, follows_gap, crops), detections in self._reporter.flush(look_ahead_count):
            scale = np.tile(np.divide(get_image_size(frame.picture), self._size_wh), 2)
            scaled = replace(detections, xyxy=detections.xyxy * scale)
            sample = FrameSample.from_frame(frame, scaled, float(frame.time), follows_gap)
            self._latest_crops |= {track.id: crop for track, crop in crops.items()}
            observations = [
                replace(observation, image=self._latest_crops.get(observation.track, observation.image))
                for observation in sample.observations
            ]
            self._add_events(self._engine.update(replace(sample, observations=observations)))

    def _add_events(self, transitions: list[Transition]) -> None:
        self._events += [event for transition, event in transitions if transition in ("start", "suppress")]


def _convert_event(event: EventBuilder) -> StoredEvent:
    best = event.pop_best_observation()
    assert best
    box = tuple(best.box.tolist())
    return StoredEvent(
        path=[(event.first_time, box), (event.last_time, box)],
        votes={event.tracked_object.label: event.best_score},
        best_time=event.best_time,
        best_score=event.best_score,
        snapshot=encode_crop(best.image, best.box),
        reason=event.reason,
    )
