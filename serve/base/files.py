"""File listing, checksums and atomic writes."""

import hashlib
import json
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from serve.base.console import log
from serve.base.directories import scan_directory
from serve.base.errors import LowsightError

STAGING_NAME = ".lowsight-partial"


def walk_files(directory: Path, include_prelabels: bool = False) -> list[Path]:
    """Return the files of `scan_directory`, in name order, and warn of subdirectories that cannot be read."""
    listing = scan_directory(directory, include_prelabels)
    for subdirectory, reason in listing.unreadable.items():
        log.warning("Skipped the directory %s: %s.", subdirectory, reason)
    return listing.files


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    return hashlib.sha256(path.read_bytes()).hexdigest()


def require_empty_directory(directory: Path, hint: str = "Choose another --out.") -> None:
    """Raise `LowsightError` unless `directory` is missing or empty. Remove a stale staging directory first."""
    if directory.is_dir() and [entry.name for entry in directory.iterdir()] == [STAGING_NAME]:
        with _lock_staging_directory(directory / STAGING_NAME, directory):
            pass
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise LowsightError(f"{directory} already exists and is not an empty directory. {hint}")


def get_partial_path(path: Path) -> Path:
    """Return the path that `path` has while it is being written: `a.partial.mp4` for `a.mp4`."""
    return path.with_name(f"{path.stem}.partial{path.suffix}")


def sync_file(path: Path) -> None:
    """Flush a closed file to disk, so that it survives a power failure."""
    with path.open("r+b") as file:
        os.fsync(file)


@contextmanager
def create_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{threading.get_native_id()}.{path.name}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, whose contents move into `directory` only if the block succeeds."""
    require_empty_directory(directory)
    sibling_staging = directory.absolute().with_name(f".{directory.absolute().name}{STAGING_NAME}")
    if directory.exists() and sibling_staging.exists():
        with _lock_staging_directory(sibling_staging, directory):
            pass
    # An existing directory may be a mount point in a read-only parent, so stage inside it instead of replacing it.
    staging = directory / STAGING_NAME if directory.exists() else sibling_staging
    with _lock_staging_directory(staging, directory) as temporary_path:
        yield temporary_path
        if not directory.exists():
            temporary_path.rename(directory)
            return
        if any(entry.name != STAGING_NAME for entry in directory.iterdir()):
            raise LowsightError(f"Another process wrote to {directory} during this command. Choose another --out.")
        for entry in list(temporary_path.iterdir()):
            shutil.move(entry, directory)


def acquire_lock(path: Path, busy_message: str) -> AbstractContextManager[object]:
    """Lock `path` until the returned context exits or the process dies. If it is held, raise `busy_message`."""
    from filelock import FileLock, Timeout

    try:
        return FileLock(path).acquire(timeout=0)
    except Timeout:
        raise LowsightError(busy_message) from None


@contextmanager
def _lock_staging_directory(staging: Path, destination: Path) -> Iterator[Path]:
    """Lock `staging` and yield an empty directory inside it. On exit, remove `staging` with any stale contents."""
    staging.mkdir(parents=True, exist_ok=True)
    lock = acquire_lock(staging / "lock", f"Another command is writing to {destination}. Choose another --out.")
    try:
        with lock:
            temporary_path = staging / "files"
            shutil.rmtree(temporary_path, ignore_errors=True)
            temporary_path.mkdir()
            yield temporary_path
    finally:
        shutil.rmtree(staging, ignore_errors=True)


class LineWriter:
    """A thread-safe, append-only text file that never ends in a partial line, even if the disk fills."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("xb", buffering=0)
        self._lock = threading.Lock()

    def append(self, line: str) -> None:
        """Append `line`. If the write fails, truncate the file to its previous length."""
        remaining = line.encode(errors="backslashreplace")
        with self._lock:
            previous_size = self._file.tell()
            try:
                while remaining:
                    remaining = remaining[self._file.write(remaining) :]
            except OSError:
                self._file.truncate(self._file.seek(previous_size))
                raise

    def close(self) -> None:
        self._file.close()


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` atomically."""
    with create_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically, as UTF-8."""
    with create_file_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    """Write `value` atomically, as JSON."""
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False) + "\n")
