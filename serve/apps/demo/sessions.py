"""Browser sessions: queueing their runs, and deleting expired runs and files."""

import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from serve.apps.demo.run import Run
from serve.apps.demo.settings import RunSettings
from serve.base.errors import LowsightError
from serve.media.sources import Source

MAX_ACTIVE_RUNS = 2
MAX_QUEUED_RUNS = 16
# A stopping run is no longer active, but its thread may be blocked on a camera or a large image.
MAX_THREADS = 2 * MAX_ACTIVE_RUNS
MAX_STORAGE_BYTES = 4 * 2**30
MAX_AGE_SECONDS = 3600
# Closing a tab and reloading it send the same request, so a closed session is kept for this long.
RELOAD_TIMEOUT_SECONDS = 20
# Browsers throttle a background tab to one request a minute.
POLL_TIMEOUT_SECONDS = 150
SHUTDOWN_TIMEOUT_SECONDS = 10


@dataclass
class Session:
    """The server-side state of one browser tab, which survives a reload or a network outage."""

    run: Run | None = None
    notice: str | None = None
    """Why the last request was rejected, or why the results were deleted."""
    last_seen_at: float = field(default_factory=time.monotonic)
    is_closed: bool = False
    queue_position: int = 0
    """Counts from 1, and is 0 unless the run is waiting."""
    request_id: str | None = None
    """The id of the `RunRequest` that started `run`. The page resends a request whose response was lost."""


class SessionManager:
    """Keeps one run for each session, whose id is a secret that the tab generates. Only `close_all` blocks on a run."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock = threading.RLock()
        self._sessions: dict[str, Session] = {}
        """In the order in which their runs were requested."""
        self._discarded: list[Run] = []
        """Runs without a session, whose threads may still be writing."""

    def touch_session(self, session_id: str) -> Session | None:
        """Reset the session's timeouts, and return a copy of it, or None if it does not exist."""
        with self._lock:
            if session := self._sessions.get(session_id):
                session.last_seen_at = time.monotonic()
                session.is_closed = False
            return session and replace(session)

    def start_run(
        self,
        session_id: str,
        settings: RunSettings,
        source: Source,
        prepare: Callable[[Source], None] | None = None,
        request_id: str | None = None,
    ) -> Run:
        """Start or queue a run that replaces the session's last one. A repeated `request_id` returns the same run."""
        with self._lock:
            previous = self._sessions.get(session_id)
            if request_id and previous and previous.run and previous.request_id == request_id:
                return previous.run
            others = [session for session in self._sessions.values() if session is not previous]
            if sum(session.queue_position > 0 for session in others) >= MAX_QUEUED_RUNS:
                raise LowsightError(f"{MAX_QUEUED_RUNS} runs are waiting already. Try again in a few minutes.")
            self._remove_session(session_id)
            run = Run(settings, source, self._directory, prepare)
            self._sessions[session_id] = Session(run, request_id=request_id)
            self._schedule_runs()
        return run

    def set_notice(self, session_id: str, notice: str) -> None:
        """Display `notice` until the session's next run starts."""
        with self._lock:
            self._sessions.setdefault(session_id, Session()).notice = notice

    def stop_run(self, session_id: str, run_id: str, reason: str | None = None) -> None:
        """Stop or cancel the session's run, and keep its results. Does nothing if `run_id` has been replaced."""
        with self._lock:
            run = self._sessions.get(session_id, Session()).run
            if run and run.id == run_id:
                run.stop(reason)
                self._schedule_runs()

    def mark_closed(self, session_id: str) -> None:
        """Record that the tab has closed. Its run is deleted unless it reloads within `RELOAD_TIMEOUT_SECONDS`."""
        with self._lock:
            if session := self._sessions.get(session_id):
                session.last_seen_at = time.monotonic()
                session.is_closed = True

    def close_all(self) -> None:
        """Discard every run, and wait up to `SHUTDOWN_TIMEOUT_SECONDS` for their threads."""
        with self._lock:
            for session_id in list(self._sessions):
                self._remove_session(session_id)
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        while any(run.state == "stopping" for run in self._discarded) and time.monotonic() < deadline:
            time.sleep(0.05)

    def run_cleanup(self) -> None:
        """Expire idle sessions, then delete files past `MAX_AGE_SECONDS` or `MAX_STORAGE_BYTES`, oldest first."""
        with self._lock:
            for session_id, session in list(self._sessions.items()):
                idle_seconds = time.monotonic() - session.last_seen_at
                if idle_seconds > (RELOAD_TIMEOUT_SECONDS if session.is_closed else MAX_AGE_SECONDS):
                    self._remove_session(session_id)
                elif session.run and idle_seconds > POLL_TIMEOUT_SECONDS:
                    session.run.stop(f"The page was disconnected for more than {POLL_TIMEOUT_SECONDS} s.")
            self._schedule_runs()
        entries = sorted((*_get_mtime_and_size(path), path) for path in self._directory.iterdir())
        total_bytes = sum(size for _, size, _ in entries)
        for mtime, size, path in entries:
            if total_bytes > MAX_STORAGE_BYTES or time.time() - mtime > MAX_AGE_SECONDS:
                self._delete_path(path, "to free disk space" if total_bytes > MAX_STORAGE_BYTES else "after an hour")
                total_bytes -= size

    def _schedule_runs(self) -> None:
        """Start queued runs while there are free slots, and update the queue positions of the rest."""
        with self._lock:
            runs = [session.run for session in self._sessions.values() if session.run]
            stopping_count = sum(run.state == "stopping" for run in self._discarded + runs)
            free_slots = min(MAX_ACTIVE_RUNS, MAX_THREADS - stopping_count) - sum(run.is_active for run in runs)
            queue = [run for run in runs if run.state == "waiting"]
            for _ in range(min(free_slots, len(queue))):
                queue.pop(0).start(on_end=self._schedule_runs)
            for session in self._sessions.values():
                session.queue_position = queue.index(session.run) + 1 if session.run in queue else 0

    def _remove_session(self, session_id: str) -> None:
        if run := self._sessions.pop(session_id, Session()).run:
            self._discard_run(run)

    def _discard_run(self, run: Run) -> None:
        run.discard()
        self._discarded = [other for other in (*self._discarded, run) if other.state == "stopping"]

    def _delete_path(self, path: Path, reason: str) -> None:
        with self._lock:
            for session in self._sessions.values():
                if session.run and session.run.directory == path:
                    self._discard_run(session.run)
                    session.run = None
                    session.notice = f"The results were deleted {reason}."
                    return
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()  # An interrupted upload is a plain file.


def _get_mtime_and_size(path: Path) -> tuple[float, int]:
    """Return the latest modification time under `path`, and its size in bytes, counting hard links once."""
    with suppress(FileNotFoundError):  # An active run renames its files.
        stats = {stat.st_ino: stat for stat in map(Path.stat, (path, *path.rglob("*")))}.values()
        return max(stat.st_mtime for stat in stats), sum(stat.st_size for stat in stats)
    return time.time(), 0
