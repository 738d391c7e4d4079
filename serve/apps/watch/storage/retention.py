"""Deletion of the oldest files and events, by age, total size and free disk space. Only indexed files are deleted."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from serve.apps.watch.storage.database import Database
from serve.apps.watch.storage.files import FileStore, get_file_size
from serve.apps.watch.storage.samples import SAMPLES_DIRECTORY
from serve.base.console import log

# Deletion starts at this fraction of the size limit, since clips grow between two checks.
HIGH_WATER_FRACTION = 0.9
# Disk space reserved for the database and the system. Below half of it, no snapshot or clip is started.
RESERVE_FRACTION = 0.1
MAX_RESERVE_BYTES = 200 * 10**6
# Files newer than this may use half of the reserve, so that the paths in a new alert stay valid.
RECENT_SECONDS = 3600
# Events outlive their files, until the database and the reports take this fraction of the size limit.
MAX_RECORDS_FRACTION = 0.5
MIN_EVENT_COUNT = 100
# Training frames must cover all hours of the day, so up to this fraction of the limit they are deleted only by age.
SAMPLES_FRACTION = 0.1
_IS_SAMPLE = f"path GLOB '{SAMPLES_DIRECTORY}/*'"
_OLDEST_FILES = f"""
SELECT path, stored_at, bytes FROM files WHERE bytes NOT NULL AND NOT (? AND {_IS_SAMPLE} AND stored_at >= ?)
ORDER BY stored_at LIMIT 500
"""


def enforce_limits(files: FileStore, database: Database, reports: Sequence[Path] = ()) -> bool:
    """Apply `files.retain`, with `reports` counted towards the size. Returns whether anything was deleted."""
    limit = files.retain.gigabytes * 10**9
    database.record_wall_clock()
    oldest = database.get_time() - files.retain.days * 86400
    record_bytes = sum(map(get_file_size, [*reports, database.path]))
    growing = [Path(f"{database.path}-wal"), *(files.directory / name for name in files.unfinished.copy())]
    indexed_bytes = int(database.read("SELECT total(bytes) FROM files")[0][0])
    files.used_bytes = record_bytes + indexed_bytes + sum(map(get_file_size, growing))
    try:
        disk_bytes, _, free_bytes = shutil.disk_usage(files.directory)
    except OSError:  # The directory is gone; each failed write is reported.
        return False
    reserve_bytes = min(RESERVE_FRACTION * disk_bytes, MAX_RESERVE_BYTES)
    sample_bytes = database.read(f"SELECT total(bytes) FROM files WHERE {_IS_SAMPLE}")[0][0]
    names = []
    for name, stored_at, size in database.read(_OLDEST_FILES, sample_bytes < SAMPLES_FRACTION * limit, oldest):
        if database.is_failing and not (files.directory / name).exists():
            continue  # Already deleted; the removal of its row is pending.
        is_recent = database.get_time() - stored_at < RECENT_SECONDS
        if stored_at >= oldest:
            if files.used_bytes > HIGH_WATER_FRACTION * limit:
                files.report_loss(name, "size_limit", "deleted early to stay under retain.gigabytes")
            elif free_bytes < (reserve_bytes / 2 if is_recent else reserve_bytes):
                files.report_loss(name, "low_disk", f"deleted early, {free_bytes / 10**6:.1f} MB of disk space free")
            else:
                break
        names.append(name)
        files.used_bytes -= size
        free_bytes += size
    if names:
        files.delete_files(*names)
    shortage = "size_limit" if files.used_bytes >= limit else None
    if free_bytes < reserve_bytes / 2:
        shortage = "low_disk"
    if shortage and files.has_space:
        log.warning("No space in %s (%s). Alerts continue without snapshots and clips.", files.directory, shortage)
    files.shortage = shortage
    return _delete_events(database, oldest, is_over_limit=record_bytes > MAX_RECORDS_FRACTION * limit) or bool(names)


def _delete_events(database: Database, oldest: float, is_over_limit: bool) -> bool:
    """Delete the closed events stored before `oldest` and, if `is_over_limit`, the oldest 5% of all."""
    if database.is_failing:
        return False
    cutoff = oldest
    if is_over_limit and (count := database.read("SELECT count(*) FROM events")[0][0]) > MIN_EVENT_COUNT:
        query = "SELECT stored_at FROM events ORDER BY stored_at LIMIT 1 OFFSET ?"
        cutoff = max(oldest, database.read(query, count // 20)[0][0])
    condition = "FROM events WHERE stored_at < ? AND NOT is_open"
    row_count, early_count = database.read(f"SELECT count(*), sum(stored_at >= ?) {condition}", oldest, cutoff)[0]
    if early_count:
        database.data_loss.report("events", "size_limit", "deleted early to stay under retain.gigabytes", early_count)
    return row_count > 0 and database.write((f"DELETE {condition}", (cutoff,)))
