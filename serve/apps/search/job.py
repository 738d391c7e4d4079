"""A search job: files are split into segments, whose results are checkpointed and turned into events."""

import shlex
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from serve.apps.search.checkpoints import CheckpointStore
from serve.apps.search.clips import write_clips
from serve.apps.search.event_collector import EventCollector
from serve.apps.search.recording import VideoFormat, read_format, read_groups
from serve.apps.search.results import PartialResult, StoredEvent
from serve.apps.search.segments import Segment, split_segments
from serve.apps.search.workers import Workers, WorkersFailedError
from serve.base.concurrency import prefetch_map
from serve.base.console import log, show_progress
from serve.base.errors import LowsightError
from serve.events.event import Event
from serve.events.snapshots import get_snapshot_name
from serve.events.store import EventStore
from serve.media.sources import Source
from serve.media.video.reader import VideoReader
from serve.sinks.summary import DetectionResult, SourcesFailedError, SourceSummary, describe_failure

# Saving the table after each of many images would take longer than searching them.
SAVE_INTERVAL_SECONDS = 2
# Results are consumed in order, so these extra tasks keep the workers busy while one segment is slow.
PREFETCH_TASK_COUNT = 4


@dataclass
class _File:
    """The state of one video or image."""

    source: Source
    path: Path
    number: int
    byte_count: int
    video: VideoFormat | None = None
    collector: EventCollector | None = None
    result: PartialResult = field(default_factory=PartialResult)
    container_damage: str | None = None
    """Found, and logged, by the demuxer."""
    error: str | None = None


@dataclass
class _Task:
    """A segment or an image to search. Without an `index`, it marks the end of a file."""

    file: _File
    work: Segment | Path | None = None
    index: int | None = None
    result: PartialResult | None = None
    byte_count: int = 0


class SearchJob:
    """Searches `footage` and writes the events into `output_directory`."""

    def __init__(
        self,
        footage: dict[Path, Source],
        workers: Workers,
        checkpoints: CheckpointStore,
        output_directory: Path,
        clip_seconds: float,
        suppress_stationary: bool,
    ) -> None:
        self._clip_seconds = clip_seconds
        self._suppress_stationary = suppress_stationary
        self._workers = workers
        self._checkpoints = checkpoints
        self._output_directory = output_directory
        self._event_store = EventStore(output_directory)
        self._files = [
            _File(source, path, checkpoints.numbers[path], checkpoints.sizes[path]) for path, source in footage.items()
        ]
        self._event_numbers = count(1)
        self._save_time = time.monotonic()
        self._unsaved_events: dict[int, Event] = {}
        self._unsaved_snapshots: dict[int, bytes] = {}

    def run(self) -> None:
        """Search every file.

        Raises:
            SourcesFailedError: at the end, if a file could not be read. It does not stop the others.
        """
        workers = self._workers
        in_flight = workers.thread_count + PREFETCH_TASK_COUNT
        tasks = prefetch_map(self._run_task, self._generate_tasks(), workers.thread_count, in_flight, workers.stop)
        total_bytes = max(sum(file.byte_count for file in self._files), 1)
        searched_bytes = 0
        try:
            with show_progress("Searching, in percent", 100) as advance, closing(tasks):
                for task in tasks:
                    self._consume_result(task)
                    percent = 100 * searched_bytes // total_bytes
                    searched_bytes += task.byte_count
                    for _ in range(percent, 100 * searched_bytes // total_bytes):
                        advance()
        except (KeyboardInterrupt, WorkersFailedError):
            quoted_path = shlex.quote(str(self._output_directory))
            log.warning("The search is not finished. Run it again with --out %s to continue.", quoted_path)
            raise
        self._save_events()
        self._event_store.finalize()
        if any(file.error for file in self._files):
            summaries = [SourceSummary(file.source.name, error=file.error) for file in self._files]
            raise SourcesFailedError(DetectionResult(self._output_directory, summaries))

    def _generate_tasks(self) -> Iterator[_Task]:
        """Yield every file's tasks. Runs on its own thread, ahead of the workers."""
        for file in self._files:
            stored = self._checkpoints.load(file.number)
            remaining_bytes = file.byte_count
            if stored and all((self._output_directory / event.clip).exists() for event in stored.visits if event.clip):
                yield _Task(file, result=stored, byte_count=remaining_bytes)
                continue
            try:
                for task in [_Task(file, file.path, 0)] if file.source.image_path else self._split_video(file):
                    remaining_bytes -= task.byte_count
                    yield task
            except Exception as error:
                _record_failure(file, error)
            yield _Task(file, byte_count=remaining_bytes)

    def _split_video(self, file: _File) -> Iterator[_Task]:
        file.video = read_format(file.path)
        with VideoReader(file.path) as reader:
            frame_count = 0
            for index, segment in enumerate(split_segments(file.video, read_groups(reader))):
                packets = segment.list_packets()
                frame_count += len(packets)
                stored = self._checkpoints.load(file.number, index)
                yield _Task(file, segment, index, stored, sum(len(packet.content) for packet in packets))
            if not frame_count:
                raise LowsightError(f"{file.path} marks no frame as a keyframe. Use `detect --track` on it.")
            reader.report_damage(frame_count)
            file.container_damage = reader.damage

    def _run_task(self, task: _Task) -> _Task:
        """Fill in `task.result`. Runs on several threads at once."""
        if task.work is not None and task.result is None:
            try:
                task.result = self._workers.search(task.work)
            except Exception as error:
                _record_failure(task.file, error)
            else:
                if not task.file.source.image_path:
                    self._checkpoints.save(task.result, task.file.number, task.index)
        task.work = None
        return task

    def _consume_result(self, task: _Task) -> None:
        file = task.file
        result = task.result
        if task.index is None:
            if result and result.damage:
                log.warning("%s %s.", file.path, result.damage)
            self._add_events(file.source, (result or self._finish_file(file)).visits)
        elif result:
            file.result.visits += result.visits
            file.result.damage = file.result.damage or result.damage
            if result.frames:
                file.collector = file.collector or EventCollector(result, self._suppress_stationary)
                file.collector.add_segment(result)

    def _finish_file(self, file: _File) -> PartialResult:
        """Write the clips of a file whose last segment has been consumed, and checkpoint its events."""
        if file.result.damage and not file.container_damage:
            log.warning("%s %s.", file.path, file.result.damage)
        events = file.collector.collect_events() if file.collector else file.result.visits
        result = PartialResult(visits=events, damage=file.container_damage or file.result.damage)
        file.collector = None
        file.result = PartialResult()
        try:
            reported = [event for event in events if not event.reason]
            if file.video and reported:
                prefix = f"clips/{file.number:06}"
                write_clips(file.path, file.video, reported, self._output_directory, prefix, self._clip_seconds)
        except Exception as error:
            _record_failure(file, error)
        if not file.error:
            self._checkpoints.save(result, file.number)
        return result

    def _add_events(self, source: Source, events: list[StoredEvent]) -> None:
        for track, event in enumerate(sorted(events, key=lambda event: event.reason is not None), 1):
            number = next(self._event_numbers)
            times = event.first_time, event.last_time, event.best_time
            row = Event(source.name, track, event.label, *times, event.best_score, get_snapshot_name(number))
            row = replace(row, recording=event.clip, recording_time=event.clip_time, reason=event.reason)
            self._unsaved_events[number] = row
            self._unsaved_snapshots[number] = event.snapshot
        if time.monotonic() - self._save_time > SAVE_INTERVAL_SECONDS:
            self._save_events()

    def _save_events(self) -> None:
        self._event_store.save(self._unsaved_events, self._unsaved_snapshots)
        self._unsaved_events = {}
        self._unsaved_snapshots = {}
        self._save_time = time.monotonic()


def _record_failure(file: _File, error: Exception) -> None:
    """Mark `file` as failed. Raise `error` if every later file would fail too."""
    if isinstance(error, WorkersFailedError):
        raise error
    file.error = describe_failure(file.source, error)
