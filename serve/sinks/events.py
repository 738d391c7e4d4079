"""The sink that runs the event engine on each video of a job, and stores events as they change."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import count
from weakref import WeakKeyDictionary

from serve.detections import Detections
from serve.events.engine import EventEngine
from serve.events.event import Event
from serve.events.sample import FrameSample, Observation
from serve.events.snapshots import encode_crop, get_snapshot_name
from serve.events.store import EventStore
from serve.events.tracked_object import EventBuilder, Transition
from serve.media.sources import Source
from serve.media.video.frame import Frame
from serve.sinks.base import FrameWriter, OpenVideo, OutputConfig, Sink, get_arrival_time
from serve.stages.clock import Clock

SAVE_INTERVAL_SECONDS = 0.5


class EventSink(Sink):
    """Saves on its own thread, so that a stalled camera does not delay its last events."""

    def __init__(self, config: OutputConfig) -> None:
        super().__init__(config)
        self._store = EventStore(config.folder)
        self._numbers = count(1)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._changed: dict[int, Event] = {}
        self._best_observations: dict[int, Observation] = {}
        self._has_results = False
        """Without any, nothing is written, so the directory can be used again."""
        self._error: Exception | None = None
        self._saver = threading.Thread(target=self._save_periodically, name="lowsight-events", daemon=True)
        self._saver.start()

    @classmethod
    def is_enabled(cls, config: OutputConfig) -> bool:
        return bool(config.stages.get("track"))

    def add(self, source: Source, frame: Frame | None, detections: Detections) -> None:
        self._has_results = True

    @contextmanager
    def open_video(self, video: OpenVideo) -> Iterator[FrameWriter]:
        engine = EventEngine(suppress_stationary=self.config.suppress_stationary)
        clock = Clock()
        rows: WeakKeyDictionary[EventBuilder, tuple[int, Event]] = WeakKeyDictionary()
        last_frame: Frame | None = None

        def record_transitions(transitions: list[Transition], frame: Frame) -> None:
            with self._lock:
                self._has_results = True
                for builder in (builder for transition, builder in transitions if transition != "end"):
                    number, row = rows[builder] = rows.get(builder) or self._create_row(video, frame, builder)
                    last_clock = _get_local_time(frame, builder.last_time)
                    self._changed[number] = replace(builder.update_row(row), last_clock=last_clock)
                    if observation := builder.pop_best_observation():
                        self._best_observations[number] = observation

        def write(frame: Frame, detections: Detections) -> None:
            nonlocal last_frame
            if self._error:
                raise self._error
            last_frame = frame
            clock.advance(time := float(frame.time))
            record_transitions(engine.update(FrameSample.from_frame(frame, detections, time, clock.follows_gap)), frame)

        try:
            yield write
        finally:
            if last_frame:  # A rule may still be holding back a track, which is stored as suppressed.
                record_transitions(engine.expire(), last_frame)

    def close(self, is_complete: bool) -> None:
        self._closed.set()
        self._saver.join()
        if self._error:
            raise self._error
        if self._has_results:
            self._save()
            self._store.finalize()

    def _create_row(self, video: OpenVideo, frame: Frame, builder: EventBuilder) -> tuple[int, Event]:
        number = next(self._numbers)
        first_clock = _get_local_time(frame, builder.first_time)
        row = Event(video.source.name, snapshot=get_snapshot_name(number), first_clock=first_clock)
        if video.recording:
            recording = video.recording.relative_to(self.config.folder).as_posix()
            recording_time = max(builder.first_time - float(video.recording_start), 0.0)
            row = replace(row, recording=recording, recording_time=recording_time)
        return number, row

    def _save_periodically(self) -> None:
        try:
            while not self._closed.wait(SAVE_INTERVAL_SECONDS):
                if self._has_results:
                    self._save()
        except Exception as error:
            self._error = error

    def _save(self) -> None:
        with self._lock:
            changed = self._changed
            observations = self._best_observations
            self._changed = {}
            self._best_observations = {}
        self._store.save(changed, {number: encode_crop(best.image, best.box) for number, best in observations.items()})


def _get_local_time(frame: Frame, time: float) -> datetime | None:
    """Return the local time of day at the video time `time`, or None unless `frame` is from a live source."""
    arrival_time = get_arrival_time(frame)
    return arrival_time and (arrival_time - timedelta(seconds=float(frame.time) - time)).astimezone()
