"""The directory layout of a YOLO dataset: the images of each split, and the label file of each image."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from serve.base.counts import format_count
from serve.base.errors import LowsightError
from serve.base.files import walk_files
from serve.media.images import is_image
from train.data.builder import DatasetBuilder
from train.data.dataset import SPLITS, Split
from train.data.grouping import group_by
from train.data.parsing import read_image_list
from train.data.tree import IMAGE_DIRECTORIES, find_split, normalise_name, parse_path, parse_split, to_absolute_path


def list_images(config: dict[str, Any], yaml_file: Path | None, builder: DatasetBuilder) -> dict[Path, Split | None]:
    """Return the split of each image: from the YAML `config`, or else from image lists or directory names."""
    tree = builder.tree
    has_entries = any(_get_split_entries(config, split) for split in SPLITS)
    if yaml_file and has_entries:
        listed = list(_list_yaml_images(config, yaml_file, builder))
    else:
        listed = []
        for path in tree.with_suffix(".txt"):
            if path.parent in tree.roots and (split := find_split([path.stem])) and not tree.has_image(path.stem):
                listed += [(image, split) for image in _resolve_image_list(path, [tree.root], builder)]
    splits: dict[Path, Split | None] = {}
    if repeated := [image for image, split in listed if splits.setdefault(image, split) != split]:
        message = f"lists {format_count(len(repeated), 'image')} in two splits; each is used in its first split only"
        builder.report_problem("leak", yaml_file or tree.root, message)
    is_complete = splits or (has_entries and len(tree.roots) == 1)
    return splits if is_complete else {image: tree.get_split(image) for image in tree.images}


def find_standard_label_files(images: Iterable[Path]) -> dict[Path, list[Path]]:
    """Return the label files of each image: under `labels` in place of `images`, or beside the image."""
    indexes: dict[Path, dict[str, list[Path]]] = {}
    files_by_image = {}
    for image in images:
        if image.parent not in indexes:
            directories = _list_label_directories(image.parent)
            text_files = (path for directory in directories for path in directory.glob("[!.]*.[tT][xX][tT]"))
            indexes[image.parent] = group_by(text_files, lambda path: normalise_name(path.stem))
        if paths := indexes[image.parent].get(normalise_name(image.stem)):
            # On a case-sensitive file system, a.txt and A.txt label different images.
            files_by_image[image] = [path for path in paths if path.stem == image.stem] or paths
    return files_by_image


def _list_label_directories(image_directory: Path) -> Iterator[Path]:
    parts = image_directory.parts
    if indices := [index for index, part in enumerate(parts) if part.lower() in IMAGE_DIRECTORIES]:
        index = indices[-1]
        paths = (Path(*parts[:index], name, *parts[index + 1 :]) for name in ("labels", "Labels", "LABELS"))
        yield from list(filter(Path.is_dir, paths))[:1]
    yield image_directory
    yield image_directory / "labels"


def _list_yaml_images(config: dict[str, Any], path: Path, builder: DatasetBuilder) -> Iterator[tuple[Path, Split]]:
    declared_root = _resolve_path(config["path"], [path.parent]) if isinstance(config.get("path"), str) else None
    bases = list(dict.fromkeys([declared_root or path.parent, path.parent]))
    if not builder.tree.selected_file:
        bases.reverse()  # The YAML file in a copied directory or a zip may still point to the original.
    for split in SPLITS:
        for entry in _get_split_entries(config, split):
            # Roboflow writes ../train/images for a directory that is beside the YAML file.
            is_roboflow = re.fullmatch(r"\.\./(train|valid|test)/images", entry)
            location = (is_roboflow and _resolve_path(entry[3:], [path.parent])) or _resolve_path(entry, bases)
            if location is None and len(builder.tree.roots) > 1:
                continue  # A zip of labels whose images are elsewhere in the dataset's directory.
            if location is None and split == "train":
                raise LowsightError(f"{path} sets train to {entry}, which does not exist. Correct it.")
            if location is None:
                builder.report_problem("missing_split", path, f"{split}: {entry} does not exist")
                continue
            alternative = _resolve_path(entry, bases[::-1])
            if alternative not in (None, location):
                message = f"{split}: {entry} could also mean {alternative}; {location} is used"
                builder.report_problem("ambiguous_path", path, message)
            if location.is_dir():
                yield from ((file, split) for file in walk_files(location, include_prelabels=True) if is_image(file))
            else:
                yield from ((image, split) for image in _resolve_image_list(location, bases, builder))


def _get_split_entries(config: dict[str, Any], split: Split) -> list[str]:
    values = [value for key, value in config.items() if parse_split(key) == split]
    entries = [entry for value in values for entry in (value if isinstance(value, list) else [value])]
    return [entry for entry in entries if isinstance(entry, str) and entry not in ("", "null", "~", "None")]


def _resolve_path(entry: str, bases: list[Path]) -> Path | None:
    """Resolve `entry` against `bases`. It may have been written on another machine or for another working directory."""
    parts = parse_path(entry).parts
    is_external = bool(parts) and (parts[0] in ("/", "..") or parts[0].endswith(":"))
    # Drop leading directories until the rest exists. A relative "valid/images" must not shrink to "images".
    starts = [0, *range(1, len(parts) if is_external else len(parts) - 1)]
    candidates = (base.joinpath(*parts[start:]) for start in starts for base in bases)
    # Unlike Path.exists, this does not raise for ENAMETOOLONG or EACCES.
    return next(map(to_absolute_path, filter(os.path.exists, candidates)), None)


def _resolve_image_list(list_file: Path, bases: list[Path], builder: DatasetBuilder) -> Iterator[Path]:
    builder.handled_files.add(list_file)
    for line, row in read_image_list(list_file):
        image = _resolve_path(row, [list_file.parent, *bases])
        images = [image] if image and is_image(image) else builder.find_images(row, list_file)
        if len(images) == 1:
            builder.check_directory(row, list_file, images[0])
            yield images[0]
        else:
            builder.report_problem("missing_image", list_file, f"no image at {row[:200]}", line)
