"""Detecting a label whose image is missing, and whose file name matches an image in another directory.

Cameras reuse file names, but label files also hold paths from other machines, so a directory that differs proves
nothing by itself. A match is rejected only if the dataset's other labels, or its directories, show that the name
is significant. Otherwise it is used, with a warning.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from train.data.tree import IMAGE_DIRECTORIES, UPLOAD_PREFIX, FileTree, find_split, normalise_name, parse_path

_GENERIC_NAME = re.compile(rf"\.\.|/|{'|'.join(IMAGE_DIRECTORIES)}|(label|annotation|xml|json|imageset)s?|txt|main")
# A directory named after a file type or format does not identify a camera or a site.
_FILE_TYPE_NAME = re.compile(r"image|img|frame|photo|picture|label|annot|xml|json|txt|yolo|voc")

Names = frozenset[str]


class Reference(NamedTuple):
    """A label's directories, paired with those of an image that has the file name in the label."""

    label_directories: tuple[str, ...]
    """The directories of the label file, followed by those of the path that it contains."""
    label_stem: str
    """Empty for a label file that is named after its image."""
    label_suffix: str
    """A split list and an annotation file name directories differently, so only equal suffixes are compared."""
    image_directories: tuple[str, ...]


def make_reference(name: str, label_file: Path, image: Path, tree: FileTree) -> Reference:
    """Describe the match of `image` to the path `name` in `label_file`."""
    path = parse_path(name)
    stem = "" if label_file.stem in (path.stem, path.name) else label_file.stem
    label_directories = (*tree.get_directories(label_file), *path.parts[:-1])
    return Reference(label_directories, stem, label_file.suffix.lower(), tree.get_directories(image))


def find_conflicting_directory(name: str, label_file: Path, image: Path, tree: FileTree) -> str | None:
    """Return the directory that a label specifies for `name`, if `image` is in another and neither name is generic."""
    path = parse_path(name)
    # The directory of a label file counts only if the file labels one image. Label Studio's upload paths never do.
    is_per_image = label_file.stem in (path.stem, path.name)
    directories = path.parts[:-1] or (tree.get_directories(label_file) if is_per_image else ())
    image_keys = list(map(normalise_name, tree.get_directories(image)))
    if not directories or not image_keys or UPLOAD_PREFIX.match(path.name):
        return None
    keys = (normalise_name(directories[-1]), image_keys[-1])
    is_generic = any(_GENERIC_NAME.fullmatch(key) or _FILE_TYPE_NAME.search(key) or find_split([key]) for key in keys)
    return None if keys[0] in image_keys or is_generic else directories[-1]


def find_mismatches(references: Iterable[Reference], has_reused_names: bool) -> set[Reference]:
    """Return the `references` whose label or image directory shares more names with another counterpart.

    Split names and label file names count only if `has_reused_names`: a new split often spans the old directories.
    """

    def get_significant_names(names: Iterable[str]) -> Names:
        keys = (key for key in map(normalise_name, names) if key and not _GENERIC_NAME.fullmatch(key))
        if has_reused_names:
            return frozenset(find_split([key]) or key for key in keys)
        return frozenset(key for key in keys if not find_split([key]))

    names_by_reference = {}
    overlaps_by_label = defaultdict(set)
    labels_by_image: dict[tuple[str, Names], dict[Names, set[Names]]] = defaultdict(lambda: defaultdict(set))
    for reference in references:
        stem = reference.label_stem if has_reused_names else ""
        label_names = get_significant_names((*reference.label_directories, stem))
        image_names = get_significant_names(reference.image_directories)
        names_by_reference[reference] = reference.label_suffix, label_names, image_names
        overlaps_by_label[reference.label_suffix, label_names].add(label_names & image_names)
        labels_by_image[reference.label_suffix, image_names][label_names & image_names].add(label_names)

    def is_mismatch(suffix: str, label_names: Names, image_names: Names) -> bool:
        overlap = label_names & image_names
        if any(other > overlap for other in overlaps_by_label[suffix, label_names]):
            return True
        # A label that is only less specific than a better one, and does not contradict it, may mean the same image.
        better_labels = (labels for other, labels in labels_by_image[suffix, image_names].items() if other > overlap)
        return any(not label_names <= other for labels in better_labels for other in labels)

    return {reference for reference, names in names_by_reference.items() if is_mismatch(*names)}
