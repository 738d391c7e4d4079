"""bbGt text files, as in ExDark, KAIST and Caltech: a header line, then a class name and a pixel box on each row."""

from pathlib import Path

from train.data.builder import Box, DatasetBuilder
from train.data.dataset import Split
from train.data.geometry import enclose_rotated_box
from train.data.parsing import LabelFileError, is_true, parse_number, read_prefix, read_text
from train.data.tree import FileTree, normalise_name

TITLE = "ExDark"
# After the class name: box (4 values), occluded, visible box (4 values), ignore, angle.
IGNORE_INDEX = 9
ANGLE_INDEX = 10
SPLIT_CODES: dict[str, Split] = {"1": "train", "2": "val", "3": "test"}


def find_label_files(tree: FileTree) -> list[Path]:
    """Return the text files that start with the bbGt header."""
    paths = tree.list_label_candidates(".txt")
    # Nearly all text files of such a dataset have the header, so a sample of 50 can exclude the format.
    return list(filter(_has_header, paths)) if any(map(_has_header, paths[:: len(paths) // 50 + 1])) else []


def read(label_files: list[Path], builder: DatasetBuilder) -> None:
    """Read bbGt files. A file with only the header is a negative, and an image without a file is not used."""
    splits = _read_split_lists(builder)
    for path in label_files:
        if image := builder.find_image(path.stem, path):
            try:
                rows = enumerate(map(str.strip, read_text(path).splitlines()), 1)
            except LabelFileError as error:
                builder.skip_image(image, error)
                continue
            boxes = [builder.parse_box(path, line, _parse_row, row) for line, row in rows if row and row[0] != "%"]
            builder.add(image, path, boxes, splits.get(normalise_name(image.stem)) or builder.tree.get_split(image))


def _has_header(path: Path) -> bool:
    return b"% bbGt" in read_prefix(path, 32)


def _parse_row(row: str) -> Box:
    name, *values = row.split()
    if len(values) < 4:
        raise ValueError("expected a class name, then left, top, width and height")
    left, top, width, height = map(parse_number, values[:4])
    degrees = parse_number(values[ANGLE_INDEX]) if len(values) > ANGLE_INDEX else 0
    xyxy = enclose_rotated_box((left, top, left + width, top + height), degrees)
    return Box(name, xyxy, ignored=len(values) > IGNORE_INDEX and is_true(values[IGNORE_INDEX]))


def _read_split_lists(builder: DatasetBuilder) -> dict[str, Split]:
    """Return the split by image stem from imageclasslist.txt: name, class, lighting, indoor or outdoor, split."""
    paths = [path for path in builder.tree.with_suffix(".txt") if path.name.lower() == "imageclasslist.txt"]
    builder.handled_files.update(paths)
    rows = (line.split() for path in paths for line in read_text(path).splitlines())
    codes = {normalise_name(Path(row[0]).stem): row[4] for row in rows if len(row) == 5}
    return {stem: SPLIT_CODES[code] for stem, code in codes.items() if code in SPLIT_CODES}
