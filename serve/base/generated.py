"""Detection of Lowsight's output directories, so that a directory scan does not read them as input."""

import os
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple


class OutputLayout(NamedTuple):
    """The output directory of one command. Directories of earlier releases must keep matching."""

    signatures: tuple[tuple[str, ...], ...]
    """A directory matches if it contains every relative path of one signature."""
    generated: tuple[str, ...] = ("*",)
    """Glob patterns for the directory entries that the command wrote."""
    prefix: bytes = b""
    """The required first bytes of a signature's files, for names that other programs also use."""


# These have boxes or zones drawn on them, so they are excluded even from the directory that the user passed.
_RENDERED_DIRECTORIES = ("snapshots", "check")
_EVENTS = OutputLayout(
    ((".lowsight-search",), (".lowsight-watch",), ("events.csv", "events.html")),
    (*_RENDERED_DIRECTORIES, "clips", "footage", "events.*", ".lowsight-*"),
)
_LABEL = OutputLayout((("tools/cvat-labels.json",),))
_LAYOUTS = {
    "search, watch": _EVENTS,
    "label": _LABEL,
    "detect": OutputLayout((("detections.jsonl",), ("detections.partial.jsonl",)), prefix=b'{"source": '),
    "train": OutputLayout(
        tuple(("config.yaml", name) for name in (".lock", "resume.state", "parity-frames", "footage/frames.json"))
    ),
    "export": OutputLayout((("verify.json", "reference/frames.npz"),)),
    "quickstart": OutputLayout((("model/model.json", "detections/detections.jsonl", "videos/fog.mp4"),)),
    "check": OutputLayout((("report.html", "summary.json"),), ("report.html", "summary.json")),
    "evaluate": OutputLayout(
        (("report.html", "predictions.json"),), ("report.html", "predictions.json", "metrics.json")
    ),
    "deploy": OutputLayout((("model.onnx", "labels.txt"),), ("model.onnx", "labels.txt", "config*")),
}


def find_generated_names(directory: Path, names: Collection[str], is_root: bool, include_prelabels: bool) -> set[str]:
    """Return those of the entries `names` of `directory` that a scan must exclude.

    Args:
        is_root: the user passed `directory` itself, so only rendered images are excluded.
        include_prelabels: keep `label`'s output, which is a dataset once the user has corrected it.
    """
    if is_root:
        return set(_RENDERED_DIRECTORIES).intersection(names) if _matches_layout(directory, names, _EVENTS) else set()
    patterns = [
        pattern
        for layout in _LAYOUTS.values()
        if not (include_prelabels and layout is _LABEL) and _matches_layout(directory, names, layout)
        for pattern in layout.generated
    ]
    return {name for pattern in patterns for name in names if fnmatchcase(name, pattern)}


def _matches_layout(directory: Path, names: Collection[str], layout: OutputLayout) -> bool:
    def contains_path(path: str) -> bool:
        # Path.exists raises on Python 3.10 for a directory without search permission.
        exists = path.partition("/")[0] in names and os.path.exists(directory / path)  # noqa: PTH110
        return exists and (not layout.prefix or _has_prefix(directory / path, layout.prefix))

    return any(all(map(contains_path, signature)) for signature in layout.signatures)


def _has_prefix(path: Path, prefix: bytes) -> bool:
    """Return True if the file starts with `prefix`, or is empty because its writer has just created it."""
    with suppress(OSError):
        if path.is_file():  # Opening a pipe would block.
            with path.open("rb") as file:
                return prefix.startswith(file.read(len(prefix)))
    return False
