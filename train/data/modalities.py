"""Recognising the visible and infrared images of one scene by their paths."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from serve.media.images import is_image
from train.data.grouping import group_by

_VISIBLE_TOKENS = {"visible", "vis", "vi", "rgb", "color", "colour", "co", "optical", "eo", "可见光"}
_INFRARED_TOKENS = {"infrared", "ir", "thermal", "tir", "nir", "swir", "mwir", "lwir", "红外"}
_MODALITY_TOKENS = _VISIBLE_TOKENS | _INFRARED_TOKENS
# Splits at punctuation, case changes and digits: "RGBImages_01" gives RGB, Images, 01.
_TOKEN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\x00-\x7f]+")

Tokens = tuple[str, ...]


class ModalityPath(NamedTuple):
    """The lower-case tokens of a path. The images of one scene have an equal `key` and a different `modality`."""

    key: Tokens
    modality: Tokens


def parse_modality(parts: Iterable[str]) -> ModalityPath:
    """Separate the tokens that name a modality from the other tokens of the path components `parts`."""
    tokens = [token.casefold() for token in _TOKEN.findall("/".join(parts))]
    key = tuple(token for token in tokens if token not in _MODALITY_TOKENS)
    return ModalityPath(key, tuple(token for token in tokens if token in _MODALITY_TOKENS))


def is_multimodal(modalities: Sequence[Tokens]) -> bool:
    """Return True if there are several `modalities`, all different, of which at most one is not infrared.

    This rejects images/ beside images_vis/, which holds visualisations.
    """
    visible_count = sum(_INFRARED_TOKENS.isdisjoint(modality) for modality in modalities)
    return len(set(modalities)) == len(modalities) > 1 and visible_count <= 1


class ModalityIndex:
    """The multimodal image sets of one dataset. `files` maps each image and label file to its relative path's parts."""

    def __init__(self, files: Mapping[Path, Sequence[str]]) -> None:
        self._parsed = {path: parse_modality(parts) for path, parts in files.items()}
        label_paths = (parsed for path, parsed in self._parsed.items() if not is_image(path))
        self._specific_label_keys = {key for key, modality in label_paths if modality}
        # A pair has equal path depths: the labels of 1.jpg do not apply to thermal/1.jpg.
        groups = group_by(filter(is_image, files), lambda image: (self._parsed[image].key, len(files[image])))
        pairs = [images for images in groups.values() if is_multimodal(list(map(self.get_modality, images)))]
        self._pair_by_image = {image: images for images in pairs for image in images}
        self._image_by_stem = {parse_modality([images[0].stem]).key: images[0] for images in pairs}

    def get_modality(self, path: Path) -> Tokens:
        """Return the modality tokens in the relative path of an image or label file."""
        return self._parsed[path].modality if path in self._parsed else ()

    def find_other_modalities(self, image: Path) -> list[Path]:
        """Return the images whose paths differ from that of `image` only in the modality."""
        return [other for other in self._pair_by_image.get(image, ()) if other != image]

    def find_pair_by_stem(self, stem: str) -> Path | None:
        """Return one image of a pair such as 01_rgb.jpg and 01_ir.jpg, for the `stem` 01."""
        key, modality = parse_modality([stem])
        return None if modality else self._image_by_stem.get(key)

    def is_modality_specific(self, label_file: Path) -> bool:
        """Return True if `label_file` names a modality, or has a counterpart that does, as labels_ir/ for labels/."""
        return label_file not in self._parsed or self._parsed[label_file].key in self._specific_label_keys
