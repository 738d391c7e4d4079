"""Distinguishing background images (negatives) from unlabelled images.

Neither has boxes. Training on an unlabelled image suppresses its objects, which is worse than losing a negative, so
ambiguous images are skipped.
"""

import re
from collections.abc import Container, Sequence
from itertools import takewhile
from pathlib import Path

from train.data.grouping import group_by
from train.data.tree import FileTree

MAX_BACKGROUND_RATIO = 0.1
# A YOLO dataset with a split is fully labelled, and by that format's convention its negatives need no label file.
MAX_BACKGROUND_RATIO_WITH_SPLIT = 0.5
# This many consecutive images without a label file, at either end of a directory, mean incomplete labelling.
MIN_UNLABELLED_RUN = 3
# The same for a format in which an image without boxes is a negative by default.
MIN_UNLABELLED_TAIL = 10
_BACKGROUND_NAME = re.compile(r"(backgrounds?|negatives?|bg)(?![a-z])", re.IGNORECASE)
_DIGITS = re.compile(r"\d+")


def find_backgrounds(images: Sequence[Path], labelled: Container[Path], tree: FileTree, has_split: bool) -> set[Path]:
    """Return the `images` that are not in `labelled` and can be used as negatives. docs/datasets.md has the rules."""
    backgrounds = {image for image in images if image not in labelled and has_background_name(image, tree)}
    remaining = (image for image in images if image not in backgrounds)
    for members in group_by(remaining, lambda image: image.parent).values():
        unlabelled = {image for image in members if image not in labelled}
        if not 0 < len(unlabelled) < len(members):
            continue
        members.sort(key=lambda image: _DIGITS.sub(lambda digits: digits[0].zfill(20), image.name))
        if has_split and len(unlabelled) <= MAX_BACKGROUND_RATIO_WITH_SPLIT * len(members):
            name_patterns = {_DIGITS.sub("", image.name) for image in members if image in labelled}
            sequence = [image for image in members if _DIGITS.sub("", image.name) in name_patterns]
            backgrounds |= unlabelled.difference(find_unlabelled_tail(sequence, unlabelled, tree))
        elif len(unlabelled) <= max(1, MAX_BACKGROUND_RATIO * len(members)):
            end_runs = [list(takewhile(unlabelled.__contains__, order)) for order in (members, members[::-1])]
            backgrounds |= unlabelled.difference(*(run for run in end_runs if len(run) >= MIN_UNLABELLED_RUN))
    return backgrounds


def find_unlabelled_tail(images: Sequence[Path], without_boxes: Container[Path], tree: FileTree) -> list[Path]:
    """Return the trailing `images` that are in `without_boxes`, if there are enough to mean that labelling stopped."""
    trailing = takewhile(without_boxes.__contains__, images[::-1])
    tail = [image for image in trailing if not has_background_name(image, tree)]
    is_long = len(tail) >= MIN_UNLABELLED_TAIL and len(tail) > MAX_BACKGROUND_RATIO * len(images)
    return tail[::-1] if is_long else []


def has_background_name(image: Path, tree: FileTree) -> bool:
    """Return True if the name of `image` or of one of its directories starts with background, negative or bg."""
    return any(map(_BACKGROUND_NAME.match, (*tree.get_directories(image), image.name)))
