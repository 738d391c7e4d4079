"""The sink that runs one camera's event engine, and stores and publishes its events."""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from weakref import WeakKeyDictionary

from serve.apps.watch.config import CameraConfig
from serve.apps.watch.rules.camera_rules import CameraRules
from serve.apps.watch.storage.clips import CameraClipRecorder
from serve.apps.watch.storage.database import Database, build_state_update
from serve.apps.watch.storage.events import CROP_SUFFIX, EventLog, WatchEvent, generate_event_id
from serve.apps.watch.storage.files import FileStore
from serve.apps.watch.storage.regions import RegionStore
from serve.apps.watch.storage.samples import FrameSampler
from serve.base.console import log
from serve.detections import Detections
from serve.events.clips import Clip
from serve.events.report import REASON_DESCRIPTIONS
from serve.events.snapshots import crop_object, draw_observation
from serve.events.tracked_object import EventBuilder, Transition
from serve.media.video.frame import Frame
from serve.sinks.base import FrameWriter, OpenVideo, OutputConfig, Sink
from serve.stages.chain import StageChain

SAVE_INTERVAL_SECONDS = 10
# While frames arrive, their timestamps end events. A stalled model must not end them.
SILENCE_TIMEOUT_SECONDS = 10


class RuleSink(Sink):
    """One camera's sink. Its times are by `time.monotonic`, or for a video file the seconds into it."""

    def __init__(
        self,
        name: str,
        config: CameraConfig,
        model: StageChain,
        database: Database,
        files: FileStore,
        events: EventLog,
    ) -> None:
        super().__init__(OutputConfig(files.directory))
        self._name = name
        self._files = files
        self._events = events
        self.rules = CameraRules(config, model)
        self.clips = CameraClipRecorder(files)
        self._regions = RegionStore(name, database, self.rules.engine.registry)
        self._sampler = FrameSampler(name, database, files) if files.retain.training_frames else None
        self.counts: dict[tuple[str, str], int] = {
            (line, side): database.load_state(f"count/{name}/{line}/{side}", 0)
            for line, settings in config.lines.items()
            for side in settings.directions
        }
        """The crossings of each line towards each side, since the directory was first used."""
        self.suppressed_counts = Counter(dict.fromkeys(REASON_DESCRIPTIONS, 0))
        """The suppressed events by reason, since the process started."""
        self._rows: WeakKeyDictionary[EventBuilder, WatchEvent] = WeakKeyDictionary()
        self._unsaved: dict[EventBuilder, None] = {}
        """An ordered set."""
        self._open_clips: dict[EventBuilder, Clip | None] = {}
        """The events that have alerted and not ended."""
        self._lock = threading.Lock()
        self._now = self._saved_at = -math.inf
        self._time_origin = 0.0
        self._is_live = False

    @property
    def occupied_zones(self) -> list[str]:
        """The zone of each open event."""
        return [event.rule for event in self._open_clips.copy()]

    @contextmanager
    def open_video(self, video: OpenVideo) -> Iterator[FrameWriter]:
        try:
            yield self._write_frame
        finally:
            self.end_all_events()

    def expire_if_idle(self) -> None:
        """End the events and clips of a live camera that sends no frames."""
        if self.clips.is_live and (now := time.monotonic()) - self._now > SILENCE_TIMEOUT_SECONDS:
            self.end_all_events(now)

    def end_all_events(self, now: float = math.inf) -> None:
        """End all events, and the clips that are over by `now`."""
        with self._lock:
            self._apply_transitions(self.rules.engine.expire())
            self._regions.save(force=True)
            self.clips.advance(now)

    def _write_frame(self, frame: Frame, detections: Detections) -> None:
        with self._lock:
            self._is_live = frame.arrival_time is not None
            self._now = now = float(frame.time) if frame.arrival_time is None else frame.arrival_time
            self._time_origin = now - float(frame.time)
            self._apply_transitions(self.rules.update(frame, detections, now))
            for event, clip in self._open_clips.items():
                if clip:
                    clip.extend(event.first_time, event.last_time, now)
            self._regions.save()
            self.clips.advance(now)
            if self._sampler:
                self._sampler.sample_frame(frame, has_objects=len(detections) > 0)

    def _apply_transitions(self, transitions: list[Transition]) -> None:
        ended = [event for transition, event in transitions if transition == "end"]
        for transition, event in transitions:
            if transition in ("update", "end"):
                self._unsaved[event] = None
            else:
                self._open_event(event)
        if not ended and 0 <= self._now - self._saved_at < SAVE_INTERVAL_SECONDS:
            return
        self._saved_at = self._now
        unsaved = list(self._unsaved)
        self._unsaved.clear()
        for event in unsaved:
            row = self._rows[event] = self._update_row(event, self._rows[event])
            if event in ended and event in self._open_clips:
                del self._open_clips[event]
                self._events.publish_event("end", row)
            else:
                self._events.store_event(row, is_open=event in self._open_clips)

    def _open_event(self, event: EventBuilder) -> None:
        kind = "cross" if event.direction else "stay"
        row = WatchEvent(self._name, id=generate_event_id(), kind=kind, rule=event.rule, direction=event.direction)
        row = self._update_row(event, replace(row, first_clock=self._get_local_time(event.first_time)))
        if event.reason:
            self._rows[event] = replace(row, kind="suppressed")
            self.suppressed_counts[event.reason] += 1
            self._events.store_event(self._rows[event], is_open=False)
            return
        clip = None
        clip_name = f"clips/{row.file_stem}.mp4"
        with self._files.report_failure(clip_name):
            clip = self.clips.record(clip_name, event.first_time, self._now)
        if clip:
            row = replace(row, recording=clip.name, recording_time=max(event.first_time - clip.start_time, 0))
        self._rows[event] = row
        log.info("%s: %s", self._name, row.title)
        if event.direction:
            count = self.counts[event.rule, event.direction] = self.counts[event.rule, event.direction] + 1
            statement = build_state_update(f"count/{self._name}/{event.rule}/{event.direction}", count)
            self._events.publish_event("cross", row, statement, count=count)
        else:
            self._open_clips[event] = clip
            self._events.publish_event("start", row)

    def _get_local_time(self, event_time: float) -> datetime | None:
        """Convert from the sink's clock. A video file has no time of day."""
        timestamp = time.time() - time.monotonic() + event_time
        return datetime.fromtimestamp(timestamp).astimezone() if self._is_live else None

    def _update_row(self, event: EventBuilder, row: WatchEvent) -> WatchEvent:
        """Return the current row, and save a new best frame with its crop. A suppressed event keeps only the crop."""
        row = replace(event.update_row(row, self._time_origin), last_clock=self._get_local_time(event.last_time))
        best = event.pop_best_observation()
        if best is None or isinstance(best.image, bytes):
            return row
        stem = f"snapshots/{row.file_stem}"
        with self._files.report_failure(f"{stem}.jpg"):
            crop = crop_object(best.image, best.box)
            if self._files.save_image(f"{stem}.jpg", crop if event.reason else draw_observation(best.image, best)):
                row = replace(row, snapshot=f"{stem}.jpg")
                if not event.reason:
                    self._files.save_image(stem + CROP_SUFFIX, crop)
        return row
