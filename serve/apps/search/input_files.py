"""The input files of a search."""

from collections.abc import Sequence
from pathlib import Path

from serve.base.errors import LowsightError
from serve.media.sources import Source, find_sources


def find_input_files(arguments: Sequence[str], output_directory: Path) -> dict[Path, Source]:
    """Return the videos and images in `arguments` by resolved path, except for the search's own output."""
    footage: dict[Path, Source] = {}
    output_directories = [output_directory.resolve() / name for name in ("clips", "snapshots")]
    for source in find_sources(arguments):
        if not isinstance(source.location, Path):
            raise LowsightError(f"`search` reads files, and {source.name} is not one. For cameras, use `watch`.")
        if source.location.exists() and not (source.location.is_file() or source.location.is_dir()):
            raise LowsightError(f"`search` reads a file more than once, so it cannot take the pipe {source.name}.")
        if not any((path := source.location.resolve()).is_relative_to(directory) for directory in output_directories):
            footage.setdefault(path, source)
    if not footage:
        raise LowsightError("There is no footage to search. Give a video, or a directory of videos or images.")
    return footage
