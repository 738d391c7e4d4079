"""Selection of a command's output directory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

from serve.base.console import log
from serve.base.errors import LowsightError, is_url_like
from serve.base.files import require_empty_directory

RUNS_DIRECTORY = Path("runs")


@contextmanager
def open_output_directory(out: str | PathLike | None, command: str, resumable: bool = False) -> Iterator[Path]:
    """Yield `out`, which must be empty unless `resumable`, or else a new directory such as runs/train-3.

    A new directory is removed again if it stays empty.
    """
    if out is not None:
        if is_url_like(str(out)):
            raise LowsightError("--out must be an output directory, got a stream URL.")
        directory = Path(out).expanduser()
        if not resumable:
            require_empty_directory(directory)
        yield directory
        return
    has_runs_directory = RUNS_DIRECTORY.exists()
    directory = _create_next_directory(command)
    log.info("Results go to %s", directory)
    try:
        yield directory
    finally:
        with suppress(OSError):
            directory.rmdir()
            if not has_runs_directory:
                RUNS_DIRECTORY.rmdir()


def get_last_run_number(command: str) -> int:
    """Return the highest N among the directories runs/`command`-N, or 0 if there is none."""
    suffixes = [path.name.removeprefix(f"{command}-") for path in RUNS_DIRECTORY.glob(f"{command}-*")]
    return max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)


def _create_next_directory(command: str) -> Path:
    number = get_last_run_number(command)
    while True:
        number += 1
        directory = RUNS_DIRECTORY / f"{command}-{number}"
        RUNS_DIRECTORY.mkdir(exist_ok=True)
        with suppress(FileExistsError):  # mkdir is atomic, so concurrent commands get different numbers.
            directory.mkdir()
            return directory
