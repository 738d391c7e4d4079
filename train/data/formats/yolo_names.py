"""The YAML config and the class names of a YOLO dataset."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from serve.base.counts import format_count
from serve.base.errors import LowsightError
from serve.base.yaml_files import parse_yaml
from serve.model.class_names import normalize_class_name
from train.data.builder import DatasetBuilder
from train.data.parsing import read_prefix, read_text
from train.data.tree import FileTree

CLASS_LIST_FILES = ("classes.txt", "class_names.txt", "_darknet.labels", "labels.txt")
_DATASET_KEY = re.compile(rb"""(^|[\r{,])\s{0,80}["']?(names|train)["']?\s{0,80}:""", re.IGNORECASE | re.MULTILINE)


def find_yaml(tree: FileTree) -> Path | None:
    """Return the YAML file nearest the root that has a `names` or `train` key."""
    candidates = tree.list_label_candidates(".yaml", ".yml")
    paths = candidates if tree.selected_file else list(filter(_is_dataset_yaml, candidates))
    min_depth = min((len(tree.get_directories(path)) for path in paths), default=0)
    nearest = [path for path in paths if len(tree.get_directories(path)) == min_depth]
    if len(nearest) > 1:
        choices = ", ".join(map(tree.format_path, nearest))
        raise LowsightError(f"{tree.root} has several dataset files ({choices}). Pass the one that you mean.")
    return nearest[0] if nearest else None


def load_yaml(path: Path) -> Any:
    """Parse a YAML file with every scalar as a string, so that classes named "no" or "007" keep their names."""
    return parse_yaml(read_text(path).expandtabs(2), path, scalars_as_strings=True)


def read_names(
    config: dict[str, Any], yaml_file: Path | None, label_directories: Iterable[Path], builder: DatasetBuilder
) -> list[str] | None:
    """Return the class names in id order, from the YAML `config` or else from a file such as classes.txt."""
    tree = builder.tree
    # For labels outside the dataset's root, the names are in the label directory or its parent.
    external = [directory for directory in label_directories if not directory.is_relative_to(tree.root)]
    external = sorted({*external, *(directory.parent for directory in external)})
    external_files = [path for directory in external for path in sorted(directory.glob("[!.]*"))]
    list_files = list(filter(_is_class_list, tree.files))
    if yaml_file is None and not list_files:
        yaml_file = next((path for path in external_files if path.name == "data.yaml" and _is_dataset_yaml(path)), None)
        config = load_yaml(yaml_file) if yaml_file else {}

    if yaml_file and config.get("names"):
        names = _parse_yaml_names(config, yaml_file)
        for path in filter(_is_class_list, sorted(yaml_file.parent.glob("[!.]*"))):
            if _read_class_list(path, builder) != names:
                builder.report_problem("class_names", path, f"lists other classes than {yaml_file.name}, which is used")
        return _report_duplicates(names, yaml_file, builder)
    list_files = list_files or list(filter(_is_class_list, external_files))
    files_by_names = {tuple(_read_class_list(path, builder)): path for path in list_files}
    files_by_names.pop((), None)
    if len(files_by_names) > 1:
        first, second, *_ = files_by_names.values()
        raise LowsightError(f"{first} and {second} list different classes. Put the correct names in a data.yaml.")
    return next((_report_duplicates(list(names), path, builder) for names, path in files_by_names.items()), None)


def _is_dataset_yaml(path: Path) -> bool:
    if not _DATASET_KEY.search(read_prefix(path, 2**20)):
        return False
    config = load_yaml(path)
    return isinstance(config, dict) and any(key.lower() in ("names", "train") for key in config)


def _is_class_list(path: Path) -> bool:
    return path.name.lower() in CLASS_LIST_FILES or path.suffix.lower() == ".names"


def _parse_yaml_names(config: dict[str, Any], path: Path) -> list[str]:
    names = config["names"]
    if isinstance(names, dict):
        if set(names) != {str(class_id) for class_id in range(len(names))}:
            raise LowsightError(f"{path}: the keys under names must be the numbers 0 to {len(names) - 1}.")
        names = [names[str(class_id)] for class_id in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) and normalize_class_name(name) for name in names):
        raise LowsightError(f"{path}: names must be a list of class names, such as [car, bus].")
    if config.get("nc", str(len(names))) != str(len(names)):
        name_count = format_count(len(names), "name")
        raise LowsightError(f"{path} sets nc: {config['nc']} but lists {name_count}. Correct one of them.")
    return list(map(normalize_class_name, names))


def _read_class_list(path: Path, builder: DatasetBuilder) -> list[str]:
    """Read one class name from each row, optionally after its id, as in "0: car"."""
    builder.handled_files.add(path)
    rows = list(map(normalize_class_name, read_text(path).rstrip().splitlines()))
    names = list(filter(None, rows))
    if len(names) < len(rows):
        message = "is blank and is not counted. If it stands for a class, give it a name"
        builder.report_problem("class_names", path, message, rows.index("") + 1)
    matches = [re.fullmatch(rf"{class_id}(?:: ?| )(\D.*)", name) for class_id, name in enumerate(names)]
    return [match[1] for match in matches if match] if all(matches) else names


def _report_duplicates(names: list[str], path: Path, builder: DatasetBuilder) -> list[str]:
    for name, count in Counter(names).items():
        if count > 1:
            builder.report_problem("class_names", path, f"lists {name!r} {count} times; they are read as one class")
    return names
