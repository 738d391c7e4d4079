"""Recursive scanning of a user's directory."""

import os
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from serve.base.console import log
from serve.base.generated import find_generated_names

# Metadata written by operating systems and archivers. Skipped without a warning.
SYSTEM_NAMES = {
    *("__MACOSX", ".DS_Store", ".Trashes", ".fseventsd", ".Spotlight-V100", "lost+found", "@eaDir"),
    *("System Volume Information", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini"),
}


@dataclass
class DirectoryListing:
    """The recursive contents of a directory, sorted by name."""

    files: list[Path] = field(default_factory=list)
    hidden: list[Path] = field(default_factory=list)
    """Files and directories whose names start with a dot. These directories are not traversed."""
    unreadable: dict[Path, str] = field(default_factory=dict)
    """Directories that could not be listed, with the reason."""


def scan_directory(directory: Path, include_prelabels: bool = False) -> DirectoryListing:
    """List `directory` recursively, following links and excluding Lowsight's own output.

    `include_prelabels` keeps the output directories of `label`.
    """
    listing = DirectoryListing()
    visited = {directory.resolve()}
    output_directories = []

    def record_unreadable(error: OSError) -> None:
        listing.unreadable[Path(error.filename)] = error.strerror or "unknown error"

    def filter_hidden(parent: Path, names: list[str]) -> list[Path]:
        paths = [parent / name for name in sorted(names) if name not in SYSTEM_NAMES and not name.startswith("._")]
        listing.hidden += [path for path in paths if path.name.startswith(".")]
        return [path for path in paths if not path.name.startswith(".")]

    for parent, subdirectories, names in os.walk(directory, onerror=record_unreadable, followlinks=True):
        generated = find_generated_names(
            Path(parent), {*subdirectories, *names}, Path(parent) == directory, include_prelabels
        )
        if generated:
            output_directories.append(parent)
            subdirectories[:] = set(subdirectories) - generated
            names[:] = set(names) - generated
        # A symbolic link to a visited directory would cause an infinite loop.
        unvisited = [path for path in filter_hidden(Path(parent), subdirectories) if path.resolve() not in visited]
        visited.update(path.resolve() for path in unvisited)
        subdirectories[:] = [path.name for path in unvisited]
        listing.files += filter_hidden(Path(parent), names)
    if output_directories:
        _log_skipped_output(tuple(output_directories))
    return listing


@lru_cache(maxsize=1)  # A command may scan one directory several times.
def _log_skipped_output(directories: tuple[str, ...]) -> None:
    log.info("Skipped Lowsight's own output in %s. To read a subdirectory, pass its path.", ", ".join(directories))
