"""events.csv, suppressed.csv and events.html, written from the database."""

import sqlite3
import time
from collections import deque
from contextlib import closing, suppress
from pathlib import Path

from serve.apps.watch.storage.database import Database
from serve.apps.watch.storage.events import COLUMNS, CROP_SUFFIX, WatchEvent, parse_event_row
from serve.base.files import get_partial_path
from serve.events.report import EVENTS_PAGE, render_report
from serve.events.table import EVENTS_FILE, SUPPRESSED_FILE, encode_header, encode_row

MAX_PAGE_EVENTS = 1000
# The files are rewritten whole, so the write rate is limited to reduce flash wear.
BYTES_PER_SECOND = 10_000
RETRY_SECONDS = 10
_SELECTED = ", ".join(name for name in COLUMNS if name not in ("snapshot", "recording"))
# Snapshots and clips can be deleted before their events.
_QUERY = f"""
SELECT {_SELECTED}, coalesce(snapshots.path, '') AS snapshot, clips.path AS recording, crops.path AS crop FROM events
LEFT JOIN files AS snapshots ON snapshots.path = snapshot LEFT JOIN files AS clips ON clips.path = recording
LEFT JOIN files AS crops ON crops.path = substr(snapshot, 1, length(snapshot) - length('.jpg')) || '{CROP_SUFFIX}'
WHERE (reason NOT NULL) = ? ORDER BY substr(id, 1, instr(id, '-')), julianday(first_clock), first_time
"""


class ReportWriter:
    """Writes the tables of all stored events, and a page of the newest."""

    def __init__(self, database: Database) -> None:
        self._database_path = database.path
        self._data_loss = database.data_loss
        self.paths = [database.path.with_name(name) for name in (EVENTS_FILE, SUPPRESSED_FILE, EVENTS_PAGE)]
        render_report([])  # A missing dependency fails here, before any camera starts.
        self.next_write_time = 0.0
        """The earliest time for the next write, by `time.monotonic`."""

    def write(self) -> bool:
        """Replace the files. Returns False if that failed, as on a full disk."""
        # The names are fixed, so that killed processes do not accumulate temporary files.
        table, suppressed_table, page = temporary_paths = [get_partial_path(path) for path in self.paths]
        try:
            # A separate connection does not block the cameras' writes.
            with closing(sqlite3.connect(self._database_path)) as connection:
                connection.row_factory = sqlite3.Row
                newest = _write_table(connection, table, is_suppressed=False)
                newest += _write_table(connection, suppressed_table, is_suppressed=True)
            page.write_bytes(render_report(newest, "here, newest first").encode())
            size = sum(temporary_path.stat().st_size for temporary_path in temporary_paths)
            for temporary_path, path in zip(temporary_paths, self.paths, strict=True):
                temporary_path.replace(path)
        except (OSError, sqlite3.OperationalError) as error:
            self._data_loss.report("reports", "write_failed", f"{table}: {error}")
            for temporary_path in temporary_paths:
                with suppress(OSError):
                    temporary_path.unlink()
            self.next_write_time = time.monotonic() + RETRY_SECONDS
            return False
        self.next_write_time = time.monotonic() + size / BYTES_PER_SECOND
        return True


def _write_table(connection: sqlite3.Connection, path: Path, is_suppressed: bool) -> list[WatchEvent]:
    """Write the suppressed events or the others as CSV, and return the newest `MAX_PAGE_EVENTS`, newest first."""
    columns = [name for name in COLUMNS if is_suppressed or name != "reason"]
    newest: deque[WatchEvent] = deque(maxlen=MAX_PAGE_EVENTS)
    with path.open("wb") as file:
        file.write(encode_header(columns))
        for event in map(parse_event_row, connection.execute(_QUERY, [is_suppressed])):
            file.write(encode_row(getattr(event, name) for name in columns))
            newest.appendleft(event)
    return list(newest)
