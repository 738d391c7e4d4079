"""The files that hold a job's events: the table, the snapshots and the page."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from serve.base.files import create_file_atomically, get_partial_path, write_text
from serve.events.event import Event
from serve.events.report import EVENTS_PAGE, render_report
from serve.events.table import COLUMNS, EVENTS_FILE, SUPPRESSED_FILE, EventTable

# The page is rewritten whole, so its write rate is limited.
PAGE_BYTES_PER_SECOND = 200_000


class EventStore:
    """Writes events into an output directory. Not thread-safe."""

    def __init__(self, output_directory: Path) -> None:
        render_report([])  # A missing dependency fails here, before any frame is processed.
        self._output_directory = output_directory
        self._table = EventTable(output_directory / EVENTS_FILE)
        self._suppressed_table = EventTable(output_directory / SUPPRESSED_FILE, [*COLUMNS, "reason"])
        self._events: dict[int, Event] = {}
        self._unfinished: dict[str, set[int]] = defaultdict(set)
        """The recordings that still have their partial names, with the numbers of the events that start in them."""
        self._is_started = False
        self._page_is_outdated = False
        self._page_due = 0.0

    def save(self, changed: Mapping[int, Event], snapshots: Mapping[int, bytes]) -> None:
        """Store events and their JPEG snapshots by number. Call it periodically, so that it sees recordings finish."""
        for number, snapshot in snapshots.items():  # First, so that no row names a missing file.
            with create_file_atomically(self._output_directory / changed[number].snapshot) as temporary_path:
                temporary_path.write_bytes(snapshot)
        self._events |= changed
        numbers = set(changed)
        for number, event in changed.items():
            if event.recording:
                self._unfinished[event.recording].add(number)
        for recording in [name for name in self._unfinished if (self._output_directory / name).exists()]:
            numbers |= self._unfinished.pop(recording)
        if numbers or not self._is_started:
            rows = {number: self._resolve_recording_name(number) for number in sorted(numbers)}
            self._table.update({number: row for number, row in rows.items() if not row.reason})
            if suppressed := {number: row for number, row in rows.items() if row.reason}:
                self._suppressed_table.update(suppressed)
            self._is_started = True
            self._page_is_outdated = True
        if self._page_is_outdated and time.monotonic() >= self._page_due:
            self._write_page()

    def finalize(self) -> None:
        """Sort the tables by event number, and rewrite the page."""
        self._table.write_sorted()
        if any(event.reason for event in self._events.values()):
            self._suppressed_table.write_sorted()
        self._write_page()

    def _resolve_recording_name(self, number: int) -> Event:
        """Return the event with its recording's current file name, which stays valid if the process is killed."""
        event = self._events[number]
        if event.recording and event.recording in self._unfinished:
            return replace(event, recording=get_partial_path(Path(event.recording)).as_posix())
        return event

    def _write_page(self) -> None:
        page = render_report([self._resolve_recording_name(number) for number in sorted(self._events)])
        write_text(self._output_directory / EVENTS_PAGE, page)
        self._page_is_outdated = False
        self._page_due = time.monotonic() + len(page) / PAGE_BYTES_PER_SECOND
