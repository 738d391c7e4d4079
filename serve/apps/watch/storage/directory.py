"""The output directory, which is reusable and locked by one `watch` process at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from serve.apps.watch.storage.database import DATABASE_FILE
from serve.base.errors import LowsightError
from serve.base.files import acquire_lock

LOCK_FILE = ".lowsight-watch"
CHECK_DIRECTORY = "check"


def claim_directory(directory: Path) -> None:
    """Create `directory` and mark it as `watch`'s. Raises `LowsightError` if it is unmarked and not empty."""
    if not (directory / LOCK_FILE).exists():
        # A disk's root always has a lost+found.
        if directory.is_file() or any(entry.name != "lost+found" for entry in directory.glob("*")):
            raise LowsightError(
                f"{directory} is neither empty nor a directory that `watch` has used. Choose another --out."
            )
        directory.mkdir(parents=True, exist_ok=True)
        (directory / LOCK_FILE).touch()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. The operating system releases it if the process dies."""
    claim_directory(directory)
    busy_message = f"Another `watch` is using {directory}. Stop it, or choose another --out."
    with acquire_lock(directory / f"{DATABASE_FILE}.lock", busy_message):
        yield
