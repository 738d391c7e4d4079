"""An index of a dataset's files, with image lookup by the paths that label files contain."""

import filecmp
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from serve.base.files import walk_files
from serve.media.images import is_image
from train.data.dataset import Split
from train.data.grouping import group_by
from train.data.modalities import ModalityIndex

LABEL_SUFFIXES = (".txt", ".xml", ".json", ".csv")
IMAGE_DIRECTORIES = ("images", "jpegimages", "imgs")

_SPLIT_WORDS: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
# Directories in which tools store masks and visualisations under the original image names.
_DERIVED_DIRECTORY = re.compile(r"visuali[sz]|segmentation|^(masks?|vi[sz]|previews?|overlays?)$", re.IGNORECASE)
# Label Studio puts a random prefix before the name of an uploaded file, and another before a downloaded one.
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_DOWNLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}__")


def parse_split(name: str) -> Split | None:
    """Return the split that `name` spells, such as "val" for "Validation", or None."""
    return _SPLIT_WORDS.get(name.lower())


def find_split(names: Iterable[str]) -> Split | None:
    """Return the split in the last of `names` that contains one as a word, as "instances_train2017" does."""
    words = (word for name in reversed(list(names)) for word in re.findall(r"[a-z]+", name.lower()))
    return next(filter(None, map(parse_split, words)), None)


def normalise_name(name: str) -> str:
    """Return a key for a file name that is independent of case and Unicode normalisation."""
    return unicodedata.normalize("NFC", name.strip()).casefold()


def parse_path(text: str) -> PurePosixPath:
    """Parse a POSIX or Windows path from a label file."""
    return PurePosixPath(text.strip().strip('"').replace("\\", "/"))


def to_absolute_path(path: Path) -> Path:
    """Make `path` absolute and remove `..`, without resolving links: labels are beside a link, not its target."""
    return Path(os.path.abspath(path))  # noqa: PTH100


class FileTree:
    """The files under a dataset's `root`, listed once.

    `extra_roots`, such as extracted zips, are searched too; each may map to a split. `selected_file` is the label
    file that the user passed, if any.
    """

    def __init__(
        self, root: Path, extra_roots: Mapping[Path, Split | None] | None = None, selected_file: Path | None = None
    ) -> None:
        self.root = to_absolute_path(root)
        self.selected_file = selected_file
        self.roots = {self.root: None, **(extra_roots or {})}
        self._directories_cache: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._attribute_indexes: dict[str, dict[Hashable, set[Path]]] = {}

    @cached_property
    def files(self) -> list[Path]:
        """All files, in name order."""
        return [path for root in self.roots for path in walk_files(root, include_prelabels=True)]

    @cached_property
    def images(self) -> list[Path]:
        """All images, in name order."""
        return [path for path in self.files if is_image(path)]

    @cached_property
    def modalities(self) -> ModalityIndex:
        """The visible and infrared pairs among the images."""
        files = (*self.images, *self.with_suffix(*LABEL_SUFFIXES))
        return ModalityIndex({path: (*self.get_directories(path), path.stem) for path in files})

    @cached_property
    def has_reused_names(self) -> bool:
        """Whether two images have the same stem."""
        return len(self._images_by_stem) < len(self.images)

    @cached_property
    def image_by_directory_name(self) -> dict[str, Path]:
        """One image of each subdirectory that has images and a unique name, by the `normalise_name` of that name."""
        image_by_directory = {self.get_directories(image): image for image in self.images}
        originals = (parts for parts in image_by_directory if parts and not any(map(_DERIVED_DIRECTORY.search, parts)))
        groups = group_by(originals, lambda parts: normalise_name(parts[-1]))
        return {name: image_by_directory[group[0]] for name, group in groups.items() if len(group) == 1}

    def with_suffix(self, *suffixes: str) -> list[Path]:
        """Return the non-image files whose lower-case suffix is in `suffixes`."""
        return [path for path, suffix in self._non_images if suffix in suffixes]

    def list_label_candidates(self, *suffixes: str) -> list[Path]:
        """Return `with_suffix(*suffixes)`, restricted to `selected_file` if there is one."""
        if self.selected_file is None:
            return self.with_suffix(*suffixes)
        return [self.selected_file] if self.selected_file.suffix.lower() in suffixes else []

    def get_directories(self, path: Path) -> tuple[str, ...]:
        """Return the directory names between the dataset's root and `path`."""
        directory = path.parts[:-1]
        if directory not in self._directories_cache:
            self._directories_cache[directory] = directory[len(self._get_root(path).parts) :]
        return self._directories_cache[directory]

    def format_path(self, path: Path) -> str:
        """Return `path` relative to the dataset's root, for messages."""
        return str(Path(*self.get_directories(path), path.name))

    def get_split(self, path: Path) -> Split | None:
        """Return the split that the directories of `path` name, or None."""
        return self.roots[self._get_root(path)] or find_split(self.get_directories(path))

    def has_image(self, name: str) -> bool:
        """Return True if an image has this `name`, with or without a suffix."""
        return self._find_stem_key(PurePosixPath(name)) is not None

    def resolve_image_name(self, declared_name: str, label_file: Path) -> str:
        """Return `declared_name` from a per-image `label_file`, or that file's stem if both files were renamed."""
        has_same_stem = normalise_name(parse_path(declared_name).stem) == normalise_name(label_file.stem)
        is_stale = not has_same_stem and self.has_image(label_file.stem)
        return label_file.stem if is_stale or not declared_name.strip() else declared_name.strip()

    def find_images(self, name: str, label_file: Path) -> list[Path]:
        """Return the image that the path `name` in `label_file` refers to, or several if they match equally well.

        Such paths are often from another machine, so directories and suffixes only break ties between equal stems.
        """
        query = parse_path(name)
        key = self._find_stem_key(query)
        candidates = self._images_by_stem[key] if key is not None else []
        if key is None or len(candidates) == 1:
            return candidates
        if key not in self._attribute_indexes:
            self._attribute_indexes[key] = defaultdict(set)
            for image in candidates:
                for attribute in self._list_image_attributes(image):
                    self._attribute_indexes[key][attribute].add(image)
        best: set[Path] = set()
        for attribute in self._list_query_attributes(query, label_file):
            matches = self._attribute_indexes[key].get(attribute, set())
            best = best & matches or best or matches  # An attribute that would exclude every image is skipped.
        min_depth = min(len(image.parts) for image in best or candidates)
        first, *others = sorted(image for image in best or candidates if len(image.parts) == min_depth)
        return [first] if are_identical_files([first, *others]) else [first, *others]

    def _get_root(self, path: Path) -> Path:
        return next((root for root in reversed(self.roots) if path.parts[: len(root.parts)] == root.parts), self.root)

    def _list_query_attributes(self, query: PurePosixPath, label_file: Path) -> Iterator[Hashable]:
        """Yield the attributes that the intended image should have, in order of priority."""
        directories = self.get_directories(label_file)
        yield "root", self._get_root(label_file)
        yield from (("trailing directories", query.parts[start:-1]) for start in range(len(query.parts) - 1))
        if modality := self.modalities.get_modality(label_file):
            yield "modality", modality
        yield "is derived", False
        yield "parent", label_file.parent
        if split := find_split([*directories, label_file.name]):
            yield "split", split
        yield from (("ancestor", name) for name in reversed(directories))
        yield "name", query.name
        yield "is in image directory", True

    def _list_image_attributes(self, image: Path) -> Iterator[Hashable]:
        directories = self.get_directories(image)
        yield "root", self._get_root(image)
        yield from (("trailing directories", directories[start:]) for start in range(len(directories)))
        yield "modality", self.modalities.get_modality(image)
        yield "is derived", any(map(_DERIVED_DIRECTORY.search, directories))
        yield "parent", image.parent
        yield "split", self.get_split(image)
        yield from (("ancestor", name) for name in directories)
        yield "name", image.name
        yield "is in image directory", any(name.lower() in IMAGE_DIRECTORIES for name in directories)

    def _find_stem_key(self, query: PurePosixPath) -> str | None:
        """Return the key in `_images_by_stem` for a name that may lack its suffix or have a Label Studio prefix."""
        stems = [query.stem, query.name] if is_image(Path(query.name)) else [query.name]
        if re.fullmatch(r"\.[A-Za-z]{3,4}", query.suffix):
            stems.append(query.stem)  # The image may have been converted from an unsupported format.
        for key in map(normalise_name, stems):
            if key in self._images_by_stem:
                return key
        if image := self.modalities.find_pair_by_stem(stems[0]):
            return normalise_name(image.stem)
        name = _to_upload_name(normalise_name(unquote(stems[-1])))
        return self._keys_by_upload_name.get(name) or self._keys_by_upload_name.get(UPLOAD_PREFIX.sub("", name))

    @cached_property
    def _non_images(self) -> list[tuple[Path, str]]:
        return [(path, path.suffix.lower()) for path in self.files if not is_image(path)]

    @cached_property
    def _images_by_stem(self) -> dict[str, list[Path]]:
        return group_by(self.images, lambda image: normalise_name(image.stem))

    @cached_property
    def _keys_by_upload_name(self) -> dict[str, str]:
        groups = group_by(self._images_by_stem, _to_upload_name)
        return {name: keys[0] for name, keys in groups.items() if len(keys) == 1}


def _to_upload_name(stem: str) -> str:
    """Sanitise `stem` as Label Studio does for an uploaded file."""
    return re.sub(r"[^-\w.]", "", _DOWNLOAD_PREFIX.sub("", stem).replace(" ", "_"))


def are_identical_files(paths: Sequence[Path]) -> bool:
    """Return True if all `paths` have the same contents."""
    first, *others = paths
    return all(first.is_file() and other.is_file() and filecmp.cmp(first, other, shallow=False) for other in others)
