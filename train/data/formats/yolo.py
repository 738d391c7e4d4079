"""YOLO: one text file of normalised boxes for each image."""

import re
from pathlib import Path

import numpy as np

from serve.base.errors import LowsightError
from train.data.builder import Box, DatasetBuilder
from train.data.formats.yolo_layout import find_standard_label_files, list_images
from train.data.formats.yolo_names import find_yaml, load_yaml, read_names
from train.data.formats.yolo_rows import parse_row
from train.data.geometry import is_misread_xyxy
from train.data.grouping import group_by
from train.data.parsing import LabelFileError, read_prefix, read_text
from train.data.tree import FileTree, are_identical_files

TITLE = "YOLO"
_FIRST_ROW = re.compile(rb"\d+(\.0+)?([ \t,;]+[-+]?(0?[.,]\d[\deE+-]*|[01]([.,]\d*)?|\d\.?\d*[eE]-\d+)\b){4}")


def find_label_files(tree: FileTree) -> list[Path]:
    """Return the dataset's YAML file, if it has one, then the text files that are named after its images."""
    yaml_file = find_yaml(tree)
    yaml_files = [yaml_file] if yaml_file else []
    if tree.selected_file:
        return yaml_files
    text_files = [path for paths in find_standard_label_files(tree.images).values() for path in paths]
    return yaml_files + (text_files or _search_label_files(tree))


def read(label_files: list[Path], builder: DatasetBuilder) -> None:
    """Read a YOLO dataset. The `download:` key of its YAML file is never executed."""
    tree = builder.tree
    yaml_file = label_files[0] if label_files[0].suffix.lower() != ".txt" else None
    config = load_yaml(yaml_file) if yaml_file else {}
    if not isinstance(config, dict):
        raise LowsightError(f"{yaml_file} must be a mapping with the keys train, val and names.")
    splits = list_images(config, yaml_file, builder)
    builder.listed_images = splits
    files_by_image = find_standard_label_files(splits) or _match_by_name(builder)
    for image, paths in files_by_image.items():
        if len(paths) > 1:  # A caption may have the image's stem too.
            files_by_image[image] = list(filter(_starts_with_row, paths)) or paths[:1]
    names = read_names(config, yaml_file, {paths[0].parent for paths in files_by_image.values()}, builder)
    builder.classes.declare_names(names or ())
    if names is None:
        builder.report_problem("no_class_names", tree.root, "has no data.yaml or classes.txt; class ids are used")

    for path, images in group_by(files_by_image, lambda image: files_by_image[image][0]).items():
        if not are_identical_files(images):  # Such as a.jpg and a.png, for a.txt.
            builder.skip_ambiguous_images(images, path)
    files_by_image = {image: paths for image, paths in files_by_image.items() if image not in builder.handled_files}
    builder.handled_files.update(path for image in splits for path in files_by_image.get(image, ()))
    backgrounds = builder.select_backgrounds(list(splits), files_by_image, {"train", "val"} <= set(splits.values()))
    all_xyxy = [np.empty((0, 4))]
    for image, split in splits.items():
        if image in backgrounds:
            builder.add(image, image, [], split)
        for path in files_by_image.get(image, ()):
            try:
                boxes = _read_boxes(path, names, "kpt_shape" in config, builder)
            except LabelFileError as error:
                builder.skip_image(image, error)
            else:
                builder.add(image, path, boxes, split or tree.get_split(path), normalised=True)
                all_xyxy.append(np.array([box.xyxy for box in boxes if box]).reshape(-1, 4))
    if is_misread_xyxy(np.concatenate(all_xyxy), is_centred=True):
        raise LowsightError(
            f"{tree.root}: many boxes extend past the image border, and every row would fit as left, top, right, "
            "bottom. Convert them to YOLO's centre x, centre y, width, height."
        )


def _search_label_files(tree: FileTree) -> list[Path]:
    """Return the text files of every directory that contains YOLO rows, for non-standard layouts."""
    paths = [path for path in tree.with_suffix(".txt") if tree.has_image(path.stem) or not tree.images]
    groups = group_by(paths, lambda path: path.parent).values()
    return [path for group in groups if any(map(_starts_with_row, group)) for path in group]


def _starts_with_row(path: Path) -> bool:
    return bool(_FIRST_ROW.match(read_prefix(path, 256)))


def _match_by_name(builder: DatasetBuilder) -> dict[Path, list[Path]]:
    groups = group_by(_search_label_files(builder.tree), lambda path: builder.find_image(path.stem, path))
    return {image: paths for image, paths in groups.items() if image}


def _read_boxes(path: Path, names: list[str] | None, has_keypoints: bool, builder: DatasetBuilder) -> list[Box | None]:
    rows = enumerate(map(str.strip, read_text(path).splitlines()), 1)
    data_rows = ((line, row) for line, row in rows if row.strip(" \t,;") and not row.startswith("#"))
    return [builder.parse_box(path, line, parse_row, row, names, has_keypoints) for line, row in data_rows]
