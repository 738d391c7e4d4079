"""Reading a dataset from a directory, zip or label file, with automatic format detection."""

from importlib import import_module
from pathlib import Path
from typing import Protocol, cast, get_args

import numpy as np

from serve.base.counts import format_count
from serve.base.errors import LowsightError
from serve.detections import pairwise_iou
from serve.media.images import is_image
from serve.model.class_names import get_class_name_key
from train.data.archives import contains_labels, extract_zip
from train.data.builder import DatasetBuilder
from train.data.dataset import Dataset, Sample
from train.data.formats import LabelFormat
from train.data.geometry import match_rounded_boxes
from train.data.model_labels import is_tool_import_file, mark_model_labels
from train.data.parsing import find_syntax_error
from train.data.references import find_mismatches
from train.data.tree import IMAGE_DIRECTORIES, FileTree, parse_split, to_absolute_path
from train.data.unused import ARCHIVE_SUFFIXES, find_unused_files, may_contain_labels

SAME_BOX_IOU = 0.9
LABEL_DIRECTORIES = ("labels", "annotations")
_PATH_HINT = "Pass a dataset's directory or zip, or its YAML, JSON or XML file."


class FormatReader(Protocol):
    """The interface of a module in `train.data.formats`."""

    TITLE: str
    """The format's name in messages."""

    def find_label_files(self, tree: FileTree) -> list[Path]:
        """Return the files of `tree` that are in this format, detected without parsing them."""

    def read(self, label_files: list[Path], builder: DatasetBuilder) -> None:
        """Add the images and boxes in `label_files` to `builder`, and report to it whatever cannot be read."""


READERS = {name: cast(FormatReader, import_module(f".formats.{name}", __package__)) for name in get_args(LabelFormat)}


class NoLabelsError(LowsightError):
    """The path contains no labels in a supported format. It may still contain unlabelled images or video."""


def read_dataset(path: Path, label_format: str | None = None) -> Dataset:
    """Read the dataset at `path`, a directory, zip, or YAML, JSON or XML file, without modifying it.

    `label_format` selects among several sets of labels in one directory.
    """
    path = to_absolute_path(path.expanduser())
    if label_format is not None and label_format not in READERS:
        raise LowsightError(f"Unknown label format {label_format!r}. Choose from {', '.join(READERS)}.")
    if not path.exists():
        raise LowsightError(f"There is no dataset at {path}. {_PATH_HINT}")
    tree = _open_tree(path)
    formats = [label_format] if label_format and not tree.selected_file else list(READERS)
    label_files = _find_label_files(tree, formats)
    archives: list[Path] = []
    if not label_files and not tree.selected_file:
        archives = list(filter(contains_labels, tree.with_suffix(".zip")))
        extracted = {extract_zip(archive): parse_split(archive.stem) for archive in archives}
        tree = FileTree(tree.root, extracted or dict.fromkeys(_find_sibling_label_directories(tree.root)))
        label_files = _find_label_files(tree, formats)
    if not label_files:
        raise _make_no_labels_error(path, tree, formats)

    dataset, handled_files = _read_formats(path, tree, label_files)
    dataset.problems.extend(find_unused_files(tree, dataset, {*handled_files, *archives}))
    if not dataset.samples:
        causes = "".join(f"\n  {problem}" for problem in dataset.problems[:5])
        if not tree.images:
            raise LowsightError(f"{path} has labels but no images. Put both in one directory, and pass that.{causes}")
        raise LowsightError(f"{path} has no usable labelled image.{causes}")
    return dataset


def _open_tree(path: Path) -> FileTree:
    suffix = path.suffix.lower()
    if path.is_dir():
        return FileTree(path)
    if suffix == ".zip":
        return FileTree(extract_zip(path))
    if suffix in (".yaml", ".yml", ".json", ".xml"):
        tree = FileTree(path.parent, selected_file=path)
        # Annotation files are often in a sibling directory of the images.
        return tree if suffix in (".yaml", ".yml") or tree.images else FileTree(path.parent.parent, selected_file=path)
    hint = "Extract it and pass the directory: only zips are read." if suffix in ARCHIVE_SUFFIXES else _PATH_HINT
    raise NoLabelsError(f"{path} is not a dataset. {hint}")


def _find_label_files(tree: FileTree, formats: list[str]) -> dict[str, list[Path]]:
    label_files = {}
    for name in formats:
        if paths := [path for path in READERS[name].find_label_files(tree) if not is_tool_import_file(path)]:
            label_files[name] = paths
    return label_files


def _find_sibling_label_directories(directory: Path) -> list[Path]:
    """Return X-AnyLabeling's export directories beside `directory`, unless they may belong to other images."""
    siblings = [path for path in sorted(directory.parent.glob("*")) if path != directory]
    if any(path.name.lower() in IMAGE_DIRECTORIES or is_image(path) for path in siblings):
        return []
    return [path for path in siblings if path.name.lower() in LABEL_DIRECTORIES and path.is_dir()]


def _make_no_labels_error(path: Path, tree: FileTree, formats: list[str]) -> LowsightError:
    *others, last = (READERS[name].TITLE for name in formats)
    titles = f"{', '.join(others)} or {last}" if others else last
    if tree.selected_file:
        return LowsightError(f"{path} contains no {titles} labels.\n  {_diagnose_label_file(path)}")
    candidates = [file for file in tree.files if may_contain_labels(file, tree)]
    causes = "".join(f"\n  {_diagnose_label_file(file)}" for file in candidates[:3])
    return NoLabelsError(
        f"{path} contains {format_count(len(tree.images), 'image')} and no {titles} labels. "
        f"Pass the directory that contains both the images and their labels.{causes}"
    )


def _diagnose_label_file(path: Path) -> str:
    return str(find_syntax_error(path) or f"{path} is in another format.")


def _read_format(name: str, label_files: list[Path], tree: FileTree) -> DatasetBuilder:
    """Read one format, with a second pass if the first finds wrong directory matches or resolves EXIF rotation."""
    builder = DatasetBuilder(tree)
    READERS[name].read(label_files, builder)
    mismatches = find_mismatches(builder.references, tree.has_reused_names or builder.conflict is not None)
    is_exif_applied = builder.orientations.is_exif_applied
    if mismatches or (is_exif_applied and any(problem.kind == "wrong_size" for problem in builder.problems)):
        builder = DatasetBuilder(tree, mismatches, is_exif_applied)
        READERS[name].read(label_files, builder)
    return builder


def _read_formats(path: Path, tree: FileTree, label_files: dict[str, list[Path]]) -> tuple[Dataset, set[Path]]:
    """Read every format in `label_files`, and return the most complete dataset and the handled files."""
    builders = {name: _read_format(name, files, tree) for name, files in label_files.items()}
    datasets = [mark_model_labels(builder.build(name), label_files[name], tree) for name, builder in builders.items()]
    with_boxes = [dataset for dataset in datasets if any(len(sample.xyxy) for sample in dataset.samples)]
    # A corrected export takes precedence over the model predictions beside it.
    corrected = [dataset for dataset in with_boxes if not all(sample.model_labelled for sample in dataset.samples)]
    # If nothing is corrected, use the largest: an editor may have saved only some frames in its own format.
    first, *others = corrected or [max(with_boxes or datasets[:1], key=lambda dataset: len(dataset.samples))]
    for other in others:
        if image := _find_first_difference(first, other):
            owners = [dataset.format for dataset in (first, other) if image in _index_labelled_samples(dataset)]
            difference = f"disagree about {image.name}"
            if len(owners) == 1:
                difference = f"cover different images: only the {owners[0]} labels have boxes for {image.name}"
            raise LowsightError(
                f"{path} contains {first.format} and {other.format} labels that {difference}. "
                f"Convert them to one format, or choose with --labels {first.format} or --labels {other.format}."
            )
    best = max((first, *others), key=_rank_completeness)
    # Redundant and superseded label files are not reported as unused.
    redundant = [dataset for dataset in with_boxes if dataset is not best or not corrected]
    return best, builders[best.format].handled_files.union(*(label_files[dataset.format] for dataset in redundant))


def _rank_completeness(dataset: Dataset) -> tuple[bool, ...]:
    """Return a sort key that prefers a validation split, then class names, then ignore flags."""
    has_ignore_flags = any(sample.ignored.any() for sample in dataset.samples)
    return bool(dataset.get_split("val")), _has_class_names(dataset), has_ignore_flags


def _has_class_names(dataset: Dataset) -> bool:
    return not any(name.isdigit() for name in dataset.names)


def _index_labelled_samples(dataset: Dataset) -> dict[Path, Sample]:
    return {sample.path: sample for sample in dataset.samples if len(sample.xyxy)}


def _find_first_difference(first: Dataset, second: Dataset) -> Path | None:
    """Return the first image whose boxes differ between the two datasets."""
    first_samples = _index_labelled_samples(first)
    second_samples = _index_labelled_samples(second)
    first_keys = np.array([*map(get_class_name_key, first.names), ""])  # ANY_CLASS indexes the last entry.
    second_keys = np.array([*map(get_class_name_key, second.names), ""])
    compare_classes = _has_class_names(first) and _has_class_names(second)

    def has_same_boxes(a: Sample | None, b: Sample | None) -> bool:
        if a is None or b is None or len(a.xyxy) != len(b.xyxy):
            return False
        matches = match_rounded_boxes(a.xyxy, b.xyxy) | (pairwise_iou(a.xyxy, b.xyxy) >= SAME_BOX_IOU)
        if compare_classes:
            matches &= first_keys[a.class_ids][:, None] == second_keys[b.class_ids][None]
        return bool(matches.any(axis=0).all() and matches.any(axis=1).all())

    paths = sorted(first_samples.keys() | second_samples.keys())
    return next((path for path in paths if not has_same_boxes(first_samples.get(path), second_samples.get(path))), None)
