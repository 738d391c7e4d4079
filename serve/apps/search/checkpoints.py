"""Checkpoints in the output directory, from which an interrupted search resumes."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from textwrap import shorten
from typing import Any

from pydantic import ValidationError

from serve.apps.search.results import PartialResult
from serve.apps.search.settings import SearchSettings
from serve.base.errors import LowsightError
from serve.base.files import acquire_lock, require_empty_directory, write_json, write_text

CHECKPOINT_DIRECTORY = ".lowsight-search"
JOB_FILE = "job.json"
RESTART_ADVICE = "Choose another --out, or delete that directory to start again."


class CheckpointStore:
    """Stores the result of each segment until the result of the whole file replaces them.

    Files are identified by numbers that a later run keeps, whatever the order of its arguments.
    """

    def __init__(self, directory: Path, files: Mapping[str, Any]) -> None:
        self._directory = directory
        self.numbers = {Path(path): number for number, path in enumerate(files, 1)}
        self.sizes = {Path(path): size_and_mtime[0] if size_and_mtime else 0 for path, size_and_mtime in files.items()}

    def load(self, file_number: int, segment_index: int | None = None) -> PartialResult | None:
        """Return the stored result of a segment or a whole file, or None if it is missing or corrupt."""
        try:
            return PartialResult.model_validate_json(self._get_path(file_number, segment_index).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def save(self, result: PartialResult, file_number: int, segment_index: int | None = None) -> None:
        """Store the result of a segment. Without `segment_index`, store the file's and delete its segments'."""
        write_text(self._get_path(file_number, segment_index), result.model_dump_json())
        if segment_index is None:
            shutil.rmtree(self._directory / str(file_number), ignore_errors=True)

    def _get_path(self, file_number: int, segment_index: int | None) -> Path:
        name = f"{file_number}.json" if segment_index is None else f"{file_number}/{segment_index}.frames.json"
        return self._directory / name


@contextmanager
def open_checkpoints(
    output_directory: Path, search_settings: SearchSettings, paths: list[Path]
) -> Iterator[CheckpointStore]:
    """Lock an empty directory, or one in which the same search was started. Files may have been added since."""
    directory = output_directory / CHECKPOINT_DIRECTORY
    settings = asdict(search_settings) | {"version of Lowsight": version("lowsight")}
    if not directory.is_dir():
        require_empty_directory(output_directory, "It holds no search to continue. Choose another --out.")
        directory.mkdir(parents=True, exist_ok=True)
    busy_message = f"Another search is using {output_directory}. Wait for it, or choose another --out."
    with acquire_lock(directory / "lock", busy_message):
        files = {str(path): _get_size_and_mtime(path) for path in paths}
        if (directory / JOB_FILE).exists():
            files = _validate_resume(output_directory, settings, files)
        write_json(directory / JOB_FILE, {"settings": settings, "files": files})
        yield CheckpointStore(directory, files)


def _validate_resume(output_directory: Path, settings: dict[str, Any], files: dict[str, Any]) -> dict[str, Any]:
    """Check that the stored results are still valid, and return the stored files followed by the new ones."""
    directory = output_directory / CHECKPOINT_DIRECTORY
    try:
        job = json.loads((directory / JOB_FILE).read_bytes())
    except ValueError:
        raise LowsightError(f"The record of the search in {output_directory} is damaged. {RESTART_ADVICE}") from None
    if changed := [name for name, value in settings.items() if job["settings"].get(name) != value]:
        earlier = "; ".join(_describe_setting(name, job["settings"].get(name)) for name in changed)
        raise LowsightError(
            f"The search in {output_directory} was started with other settings: {earlier}. {RESTART_ADVICE}"
        )
    for number, (path, size_and_mtime) in enumerate(job["files"].items(), 1):
        has_results = any((directory / name).exists() for name in (str(number), f"{number}.json"))
        if has_results and files.get(path) != size_and_mtime:
            reason = "has changed since" if path in files else "is not among the footage now"
            raise LowsightError(f"{output_directory} holds results from {path}, which {reason}. {RESTART_ADVICE}")
    return job["files"] | files


def _describe_setting(name: str, value: Any) -> str:
    """Name a stored setting with its value, which the user needs in order to continue."""
    if name == "model":
        return name  # Its value is a checksum.
    text = shorten(", ".join(value), 100, placeholder=" …") if isinstance(value, list) else value
    return f"{name} ({'not set' if value is None else text})"


def _get_size_and_mtime(path: Path) -> list[int] | None:
    try:
        status = path.stat()
    except OSError:
        return None  # The error is reported when the file is opened.
    return [status.st_size, status.st_mtime_ns]
