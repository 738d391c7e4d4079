"""The images and clips in the output directory, with their index in the database."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from PIL import Image

from serve.apps.watch.config import RetainConfig
from serve.apps.watch.storage.database import Database, build_state_update
from serve.base.files import get_partial_path, sync_file
from serve.media.images import Pixels
from serve.media.video.transcode import transcode_for_browser

JPEG_QUALITY = 85


class FileStore:
    """Indexes each file before it is written, so that a killed process leaves no unindexed file."""

    def __init__(self, directory: Path, database: Database, retain: RetainConfig) -> None:
        self.directory = directory
        self.retain = retain
        self.data_loss = database.data_loss
        self.used_bytes = 0
        self._database = database
        self.shortage: str | None = None
        """The limit that currently prevents new files: `low_disk` or `size_limit`."""
        self.unfinished: set[str] = set()
        """The files that are being written."""
        self._directory_lock = threading.Lock()
        self._transcoder = ThreadPoolExecutor(1, "lowsight-transcode")
        for (name,) in database.read("SELECT path FROM files WHERE bytes IS NULL"):
            with suppress(OSError):
                get_partial_path(directory / name).unlink()
            if not get_file_size(directory / name):
                self.report_loss(name, "write_failed", "the previous run was interrupted")
            if name.endswith(".mp4"):
                self.finish_clip(name)
            else:
                self.finish_file(name)
        for (key,) in database.read("SELECT key FROM state WHERE key GLOB 'transcode/*'"):
            self._transcoder.submit(self._transcode_clip, key.removeprefix("transcode/"))

    @property
    def has_space(self) -> bool:
        """Whether new files are within the size and free-space limits."""
        return not self.shortage

    def report_loss(self, name: str, cause: str, detail: object) -> None:
        """Report the loss of the file `name`, whose top directory is the kind of data."""
        self.data_loss.report(name.partition("/")[0], cause, f"{name}: {detail}")

    @contextmanager
    def report_failure(self, name: str) -> Iterator[None]:
        """Report any exception in the block as the loss of the file `name`, so that it cannot prevent an alert."""
        try:
            yield
        except Exception as error:
            self.report_loss(name, "write_failed", error)
            if name in self.unfinished:
                self.finish_file(name)

    def create_file(self, name: str) -> Path | None:
        """Index and create a file at the relative path `name`. Returns its path, or None after reporting the loss."""
        if self.shortage or self._database.is_failing:
            self.report_loss(name, self.shortage or "write_failed", f"not written, no space in {self.directory}")
            return None
        self.unfinished.add(name)
        self._database.write(("REPLACE INTO files VALUES (?, ?, NULL)", (name, self._database.get_time())))
        path = self.directory / name
        try:
            with self._directory_lock:  # `delete` removes empty directories.
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
        except OSError as error:
            self.report_loss(name, "write_failed", error.strerror)
            self.finish_file(name)
            return None
        return path

    def finish_file(self, name: str) -> None:
        """Flush the complete file `name` to disk, and record its size. An empty file is deleted."""
        with suppress(OSError):
            sync_file(self.directory / name)
        if size := get_file_size(self.directory / name):
            self._database.write(("UPDATE files SET bytes = ? WHERE path = ?", (size, name)))
        else:
            self.delete_files(name)
        self.unfinished.discard(name)

    def finish_clip(self, name: str) -> None:
        """Finish a clip, and queue it for transcoding. The queue is stored, so that it resumes after a kill."""
        self._database.write(build_state_update(f"transcode/{name}", True))
        self.finish_file(name)
        self._transcoder.submit(self._transcode_clip, name)

    def _transcode_clip(self, name: str) -> None:
        path = self.directory / name
        try:
            if transcode_for_browser(path):
                self.finish_file(name)
        except Exception as error:  # The executor would discard it.
            if path.exists():  # Otherwise retention has deleted it, and reported that.
                self.report_loss(name, "transcode_failed", error)
                if isinstance(error, OSError):
                    return  # Retried at the next start.
        self._database.write(("DELETE FROM state WHERE key = ?", (f"transcode/{name}",)))

    def close(self, timeout: float = threading.TIMEOUT_MAX) -> None:
        """Wait for the queued transcodes. Those that do not start within `timeout` seconds run at the next start."""
        cancel_queued = partial(self._transcoder.shutdown, wait=False, cancel_futures=True)
        timer = threading.Timer(timeout, cancel_queued)
        timer.start()
        try:
            self._transcoder.shutdown()
        finally:
            timer.cancel()
            cancel_queued()  # After a KeyboardInterrupt.

    def save_image(self, name: str, rgb: Pixels) -> bool:
        """Write or atomically replace a JPEG. On failure, returns False and keeps any previous file."""
        if not (path := self.create_file(name)):
            return False
        temporary_path = get_partial_path(path)
        try:
            Image.fromarray(rgb).save(temporary_path, quality=JPEG_QUALITY)
            sync_file(temporary_path)
            temporary_path.replace(path)
            return True
        except OSError as error:
            self.report_loss(name, "write_failed", error)
            with suppress(OSError):
                temporary_path.unlink()
            return False
        finally:
            self.finish_file(name)

    def delete_files(self, *names: str) -> None:
        """Delete the indexed files `names`, and their directories if these become empty."""
        for name in names:
            path = self.directory / name
            with suppress(OSError), self._directory_lock:
                path.unlink(missing_ok=True)
                path.parent.rmdir()
        self._database.write(*[("DELETE FROM files WHERE path = ?", (name,)) for name in names])


def get_file_size(path: Path) -> int:
    """Return the size of `path` in bytes, or 0 if it is missing."""
    try:
        return path.stat().st_size
    except OSError:
        return 0
