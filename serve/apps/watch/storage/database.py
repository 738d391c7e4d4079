"""events.db: the state that `watch` keeps across restarts."""

import json
import math
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from serve.apps.watch.storage.data_loss import DataLossLog
from serve.base.console import log
from serve.base.errors import LowsightError

DATABASE_FILE = "events.db"
VERSION = 1
MAX_PENDING_WRITES = 50_000
# Python 3.10 does not expose SQLite's error codes.
DISK_FULL_MESSAGES = ("disk is full", "disk I/O error")
# A longer downtime is attributed to a system clock that was not set in one of the two runs.
MAX_DOWNTIME_SECONDS = 365 * 86400
MIN_CLOCK_JUMP_SECONDS = 60
SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA wal_autocheckpoint = 32;
PRAGMA journal_size_limit = 200000;
BEGIN;
CREATE TABLE IF NOT EXISTS events (
    id TEXT PRIMARY KEY, stored_at REAL, is_open INTEGER, kind TEXT, source TEXT, rule TEXT, direction TEXT,
    track INTEGER, label TEXT, first_time REAL, last_time REAL, best_time REAL, best_score REAL,
    first_clock TEXT, last_clock TEXT, snapshot TEXT, recording TEXT, recording_time REAL
);
CREATE INDEX IF NOT EXISTS events_by_age ON events (stored_at);
CREATE TABLE IF NOT EXISTS files (path TEXT PRIMARY KEY, stored_at REAL, bytes INTEGER);
CREATE INDEX IF NOT EXISTS files_by_age ON files (stored_at);
CREATE TABLE IF NOT EXISTS outbox (receiver TEXT, key TEXT, alert TEXT, PRIMARY KEY (receiver, key));
CREATE TABLE IF NOT EXISTS state (key TEXT PRIMARY KEY, value TEXT);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_AGED_TABLES = ("events", "files")

Statement = tuple[str, Sequence[Any]]


class Database:
    """A thread-safe SQLite connection. While the disk is full, writes are queued in memory."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / DATABASE_FILE
        self._lock = threading.RLock()
        self._pending: deque[Sequence[Statement]] = deque()
        self.data_loss = DataLossLog()
        self.is_failing = False
        self._is_in_memory = False
        try:
            try:
                self._connection = self._prepare_connection(self._connect(self.path))
            except sqlite3.OperationalError as error:
                if not any(message in str(error) for message in DISK_FULL_MESSAGES):
                    raise
                self._connection = self._prepare_connection(self._copy_to_memory())
                self._is_in_memory = True
            self._clock_origin = self._resume_clock() - time.monotonic()
            self._wall_origin = -math.inf
            self.record_wall_clock()
        except sqlite3.Error as error:
            advice = "Check that its disk has free space and is writable, or choose another --out."
            raise LowsightError(f"Cannot open {self.path}: {error}. {advice}") from error

    def _connect(self, path: Path | str) -> sqlite3.Connection:
        return sqlite3.connect(path, timeout=0.2, check_same_thread=False)

    def _prepare_connection(self, connection: sqlite3.Connection) -> sqlite3.Connection:
        """Check the version and apply `SCHEMA`. Closes `connection` on failure."""
        with ExitStack() as stack:
            stack.callback(connection.close)
            connection.row_factory = sqlite3.Row
            if connection.execute("PRAGMA user_version").fetchone()[0] > VERSION:
                raise LowsightError(f"A later Lowsight wrote {self.path}. Upgrade, or choose another --out.")
            connection.executescript(SCHEMA)
            if not connection.execute("SELECT 1 FROM pragma_table_info('events') WHERE name = 'reason'").fetchall():
                connection.execute("ALTER TABLE events ADD COLUMN reason TEXT")
            stack.pop_all()
        return connection

    def _copy_to_memory(self) -> sqlite3.Connection:
        """Return an in-memory copy, which serves reads until the disk has space to open the file."""
        with closing(self._connect(self.path)) as source:
            source.execute("PRAGMA locking_mode = EXCLUSIVE")  # Reads the WAL without creating a shared-memory file.
            copy = self._connect(":memory:")
            source.backup(copy)
        return copy

    def get_time(self) -> float:
        """Return the retention clock in seconds. It continues across restarts, and ignores system clock changes."""
        return self._clock_origin + time.monotonic()

    def record_wall_clock(self) -> None:
        """Store the wall clock if it has jumped, so that the next start can compute the downtime."""
        origin = time.time() - time.monotonic()
        if abs(origin - self._wall_origin) > MIN_CLOCK_JUMP_SECONDS:
            self._wall_origin = origin
            self.write(build_state_update("clock", [self.get_time(), time.time()]))

    def _resume_clock(self) -> float:
        stored_time, wall_time = self.load_state("clock", [time.time()] * 2)
        newest = max(
            stored_time, *(self.read(f"SELECT max(stored_at) FROM {table}")[0][0] or 0 for table in _AGED_TABLES)
        )
        resumed = stored_time + time.time() - wall_time
        return float(resumed if newest < resumed < newest + MAX_DOWNTIME_SECONDS else newest)

    def read(self, query: str, *values: Any) -> list[sqlite3.Row]:
        """Run a query, and return its rows."""
        with self._lock:
            return self._connection.execute(query, values).fetchall()

    def write(self, *statements: Statement) -> bool:
        """Execute `statements` in one transaction. Returns False if they remain queued."""
        with self._lock:
            self._pending.append(statements)
            if len(self._pending) > MAX_PENDING_WRITES:
                self._pending.popleft()
                self.data_loss.report("database_writes", "queue_full", f"{MAX_PENDING_WRITES} writes are pending")
            return not self.is_failing and self.flush()

    def flush(self) -> bool:
        """Retry the queued writes. Returns False if any remain."""
        with self._lock:
            try:
                if self._is_in_memory:
                    connection = self._prepare_connection(self._connect(self.path))
                    self._connection.close()
                    self._connection = connection
                    self._is_in_memory = False
                while self._pending:
                    with self._connection:
                        for statement in self._pending[0]:
                            self._connection.execute(*statement)
                    self._pending.popleft()
            except sqlite3.OperationalError as error:
                if not self.is_failing:
                    log.warning("Cannot write %s: %s. Alerts continue; writes are queued in memory.", self.path, error)
            self.is_failing = bool(self._pending)
            return not self.is_failing

    def load_state(self, key: str, default: Any) -> Any:
        """Return the state value for `key`, or `default`."""
        rows = self.read("SELECT value FROM state WHERE key = ?", key)
        return json.loads(rows[0][0]) if rows else default

    def close(self) -> None:
        """Flush the queued writes, and close the connection."""
        if not self.flush():
            self.data_loss.report("database_writes", "write_failed", f"pending for {self.path}", len(self._pending))
        with self._lock:
            self._connection.close()


def build_state_update(key: str, value: Any) -> Statement:
    """Return the statement that stores `value` as JSON, for `Database.load_state`."""
    return "REPLACE INTO state VALUES (?, ?)", (key, json.dumps(value))
