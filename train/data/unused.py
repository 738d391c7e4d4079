"""Reporting the images, label files and archives of a dataset that its reader did not use."""

import re
from collections.abc import Set
from itertools import combinations_with_replacement
from pathlib import Path

from serve.media.images import is_image
from train.data.backgrounds import has_background_name
from train.data.dataset import Dataset, Problem
from train.data.model_labels import RECORD_FILE, is_tool_import_file
from train.data.parsing import MAX_DATASET_BYTES, MAX_LABEL_BYTES, find_syntax_error, has_markers, read_prefix
from train.data.tree import LABEL_SUFFIXES, FileTree, normalise_name

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".7z", ".rar")
_UNSUPPORTED_IMAGE = re.compile(r"\.(hei[cf]|hif|gif|jp2|jxl|jpe|mpo|exr|tga|psd|pbm|pnm|dcm|dng|raw|cr[23]|nef|arw)")
_FIELD = re.compile(r'[^"<>,;\t\r\n]+')
_JSON_ESCAPE = re.compile(r"\\u([0-9a-f]{4})")
# Four consecutive numbers, or a key that label formats use for a box.
_BOX_PATTERN = re.compile(
    rb"(?:(?<![\w.])-?[\d.]{1,20}[ \t,;]{1,4}){3}-?[\d.]|b(?:nd)?box|x_?min|xtl|\"(?:points|shapes|original_width)\""
)


def find_unused_files(tree: FileTree, dataset: Dataset, handled_files: Set[Path]) -> list[Problem]:
    """Return a problem for each image, label file and archive that is not in `handled_files`."""
    used_images = {normalise_name(sample.path.stem): sample.path for sample in dataset.samples}
    text_directories = {path.parent for path in handled_files if path.suffix.lower() == ".txt"}
    problems = []
    for path in _list_unhandled_files(tree, handled_files):
        suffix = path.suffix.lower()
        if is_image(path):
            used_image = used_images.get(normalise_name(path.stem))
            reason = f"has the same name as {used_image}, which is used" if used_image else "is not in the labels"
            problems.append(Problem("unused_image", str(path), f"{reason}; skipped"))
        elif _UNSUPPORTED_IMAGE.fullmatch(suffix):
            problems.append(Problem("unreadable_image", str(path), "is not supported. Convert it to JPEG or PNG"))
        elif suffix in ARCHIVE_SUFFIXES:
            problems.append(Problem("unused_archive", str(path), "was not read. Extract it if it is part of the data"))
        elif not may_contain_labels(path, tree):
            continue
        elif suffix == ".txt" and path.parent in text_directories and not tree.has_image(path.stem):
            problems.append(Problem("missing_image", str(path), "has no image; skipped"))
        elif path.is_file() and path.stat().st_size <= MAX_LABEL_BYTES and (error := find_syntax_error(path)):
            problems.append(Problem("unused_label", str(path), f"{error.reason}; skipped", error.line))
        else:
            problems.append(Problem("unused_label", str(path), f"is not part of the {dataset.format} labels; skipped"))
    return problems


def find_possible_label_files(images: Set[Path], tree: FileTree, handled_files: Set[Path]) -> dict[Path, Path]:
    """Return, for each of `images` that has one, an unread label file whose name or content mentions it."""
    files_by_stem = {}
    mentions_by_stem: dict[str, Path] = {}
    for path in tree.with_suffix(*LABEL_SUFFIXES) if images else ():
        if path in handled_files:
            continue
        if matches := tree.find_images(path.stem, path):
            files_by_stem[normalise_name(matches[0].stem)] = path
        elif may_contain_labels(path, tree):
            for name in _list_mentioned_names(path):
                mentions_by_stem |= {normalise_name(image.stem): path for image in tree.find_images(name, path)}
    files = {}
    for image in sorted(images):
        stem = normalise_name(image.stem)
        # An export also lists its negatives, so a mention does not override the user's name for one.
        default = None if has_background_name(image, tree) else mentions_by_stem.get(stem)
        if label_file := files_by_stem.get(stem, default):
            files[image] = label_file
    return files


def _list_mentioned_names(path: Path) -> set[str]:
    """Return the parts of the name and content of the file at `path` that may be image names."""
    text = read_prefix(path, MAX_DATASET_BYTES).decode(errors="replace")
    text = _JSON_ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)
    fields = {match[0] for match in _FIELD.finditer(text)}
    # A bare number is a coordinate or an id, even if an image has that stem.
    names = {name for field in fields for name in (field, *field.split()) if any(map(str.isalpha, name))}
    words = list(re.finditer(r"[^\W_]+", path.stem))
    return names | {path.stem[first.start() : last.end()] for first, last in combinations_with_replacement(words, 2)}


def may_contain_labels(path: Path, tree: FileTree) -> bool:
    """Return True if the file at `path` may contain boxes, in any format."""
    if path.suffix.lower() not in LABEL_SUFFIXES or path.name == RECORD_FILE or is_tool_import_file(path):
        return False
    prefix = read_prefix(path, 2**16)
    if not prefix or _BOX_PATTERN.search(prefix) or tree.has_image(path.stem):
        return True
    return path.suffix.lower() == ".json" and has_markers(path, b'"bbox"')  # COCO lists its images first.


def _list_unhandled_files(tree: FileTree, handled_files: Set[Path]) -> list[Path]:
    """Search the directories of `handled_files`, and the whole `tree` unless the user passed one label file."""
    files = [] if tree.selected_file else list(tree.files)
    directories = {path.parent for path in handled_files if path != tree.selected_file}
    for directory in sorted(directories - {path.parent for path in files}):
        siblings = sorted(filter(Path.is_file, directory.glob("[!.]*")))
        files += [path for path in siblings if not tree.selected_file or path.suffix != tree.selected_file.suffix]
    return [path for path in files if path not in handled_files]
