"""The files of a finished run, for playback and download."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from serve.events.event import Event
from serve.events.table import EVENTS_FILE, read_events
from serve.sinks.jsonl import DETECTIONS_FILE


@dataclass(frozen=True)
class ModelResults:
    """One model's output directory."""

    directory: Path
    videos: list[Path]
    """One video, unless a camera changed its resolution."""
    events: list[Event] | None
    """None if tracking was off."""
    downloads: list[Path]


def collect_results(directory: Path, link_directory: Path | None) -> ModelResults:
    """List the files in `directory`. With `link_directory`, downloads are hard links there, named after the model."""
    videos = sorted(directory.glob("*.mp4"))
    downloads = [*videos, *directory.glob("images/*"), *directory.glob(DETECTIONS_FILE), *directory.glob(EVENTS_FILE)]
    if link_directory:  # Gradio's Content-Disposition header overrides the name in a link's `download` attribute.
        for index, path in enumerate(downloads):
            downloads[index] = link_directory / f"{directory.name}-{path.name}"
            downloads[index].hardlink_to(path)
    events = read_events(directory) if (directory / EVENTS_FILE).exists() else None
    return ModelResults(directory, videos, events, downloads)


def write_archive(path: Path, directories: Sequence[Path]) -> None:
    """Write a zip of `directories`. Videos and images are stored without compression."""
    with zipfile.ZipFile(path, "w") as archive:
        for directory in directories:
            for file in sorted(filter(Path.is_file, directory.rglob("*"))):
                method = zipfile.ZIP_STORED if file.suffix in (".mp4", ".jpg") else zipfile.ZIP_DEFLATED
                archive.write(file, file.relative_to(directory.parent), method)
