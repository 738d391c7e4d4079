"""Expansion of command arguments into files and streams, each with a unique name and output path."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from serve.base.console import log
from serve.base.directories import scan_directory
from serve.base.errors import LowsightError
from serve.base.files import get_partial_path
from serve.media.images import is_image
from serve.media.video.address import Address, Location, parse_location
from serve.media.video.containers import is_video

MAX_STREAM_STEM_LENGTH = 80
# File systems allow 255 bytes, and temporary files add a prefix or suffix.
MAX_STEM_BYTES = 200
MAX_LISTED_NAMES = 10


@dataclass(frozen=True)
class Source:
    """One input image, video or stream."""

    location: Location
    name: str
    """The `source` value in detections.jsonl."""
    output: Path
    """The path of the annotated copy, relative to the output directory."""

    @property
    def image_path(self) -> Path | None:
        """The path if the source is an image file, otherwise None."""
        return self.location if isinstance(self.location, Path) and is_image(self.location) else None


def find_sources(arguments: Sequence[str], expand_variables: bool = False) -> list[Source]:
    """Return the sources that `arguments` name, scanning directories recursively.

    An unreadable subdirectory is returned as a source, so that it fails when opened, as a damaged file does.

    `expand_variables` substitutes `${NAME}` in URLs. Never set it for untrusted input: a URL could then send
    environment variables to any server.
    """
    names_by_location: dict[Location, str] = {}
    for argument in arguments:
        location = parse_location(argument, expand_variables)
        if isinstance(location, Address):
            names_by_location[location] = str(location)
        elif location.is_dir():
            names_by_location |= _scan_sources(location)
        else:
            names_by_location[location] = location.name
    outputs = _deduplicate_outputs(
        {location: _get_default_output(location, name) for location, name in names_by_location.items()}
    )
    sources = []
    name_counts = Counter(names_by_location.values())
    occurrences = Counter[str]()
    for location, name in names_by_location.items():
        occurrences[name] += 1
        if name_counts[name] > 1:
            name = location.as_posix() if isinstance(location, Path) else f"{name} ({occurrences[name]})"
        sources.append(Source(location, name, outputs[location]))
    return sources


def _scan_sources(directory: Path) -> dict[Location, str]:
    """Return the images and videos under `directory` with their source names, and warn of every skipped file."""
    listing = scan_directory(directory)
    if directory in listing.unreadable:
        return {directory: directory.name}
    media = []
    skipped_by_suffix = defaultdict(list)
    for file in listing.files:
        if not _is_special_file(file) and (is_image(file) or is_video(file)):
            media.append(file)
        else:
            skipped_by_suffix[file.suffix.lower()].append(file)
    for files in skipped_by_suffix.values():
        log.warning("Skipped files in %s that are not images or videos: %s", directory, _format_names(files, directory))
    if listing.hidden:
        log.warning("Skipped hidden files in %s: %s", directory, _format_names(listing.hidden, directory))
    if not media and not listing.unreadable:
        raise LowsightError(f"{directory} contains no images or videos.")
    return {path: path.relative_to(directory).as_posix() for path in (*media, *listing.unreadable)}


def _is_special_file(path: Path) -> bool:
    """Return True for a pipe or device, which may block when opened. Unlike `Path`, `os.path` never raises here."""
    return os.path.exists(path) and not os.path.isfile(path)  # noqa: PTH110, PTH113


def _format_names(paths: list[Path], directory: Path) -> str:
    names = ", ".join(path.relative_to(directory).as_posix() for path in paths[:MAX_LISTED_NAMES])
    omitted_count = len(paths) - MAX_LISTED_NAMES
    return f"{names} and {omitted_count} more" if omitted_count > 0 else names


def _get_default_output(location: Location, name: str) -> Path:
    if isinstance(location, Address):
        stem = re.sub(r"\W+", "-", name.rpartition("://")[2].removesuffix(".mp4")).strip("-")
        return Path(f"{stem[:MAX_STREAM_STEM_LENGTH] or 'stream'}.mp4")
    return Path("images", name).with_suffix(".jpg") if is_image(location) else Path(f"{location.stem}.mp4")


def _deduplicate_outputs(default_outputs: dict[Location, Path]) -> dict[Location, Path]:
    """Resolve collisions in `default_outputs` by adding parent directories, suffixes or, as a last resort, a number."""
    locations_by_output = defaultdict(list)
    for location, output in default_outputs.items():
        if isinstance(location, Path):
            locations_by_output[_get_path_key(output)].append(location)
    stems = {
        file: stem
        for files in locations_by_output.values()
        if len(files) > 1
        for file, stem in _disambiguate_stems(files).items()
    }

    outputs = {}
    used_keys = set[str]()
    collision_counts = Counter[str]()
    # Assign the files without a collision first, so that they keep their names.
    for location in sorted(default_outputs, key=lambda location: location in stems):
        stem = stems.get(location, default_outputs[location].stem)
        stem = os.fsencode(stem)[-MAX_STEM_BYTES:].decode(errors="ignore") or "_"
        output = base_output = default_outputs[location].with_stem(stem)
        while used_keys & (keys := {_get_path_key(output), _get_path_key(get_partial_path(output))}):
            collision_counts[_get_path_key(base_output)] += 1
            output = base_output.with_stem(f"{base_output.stem}-{collision_counts[_get_path_key(base_output)] + 1}")
        used_keys |= keys
        outputs[location] = output
    return outputs


def _disambiguate_stems(files: list[Path]) -> dict[Location, str]:
    """Return distinct stems: `north-a` for `north/a.mp4` and `south/a.mp4`, or `a-avi` for `a.avi` and `a.mp4`."""
    directories = {file: file.parent.resolve().parts[1:] for file in files}
    common_depth = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*directories.values(), strict=False))))
    file_counts = Counter(directories.values())
    stems: dict[Location, str] = {}
    for file, directory in directories.items():
        stem = "-".join([*directory[common_depth:], file.stem])
        stems[file] = f"{stem}-{file.suffix[1:]}" if file_counts[directory] > 1 else stem
    return stems


def _get_path_key(output: Path) -> str:
    return str(output).casefold()  # Some file systems ignore case.
