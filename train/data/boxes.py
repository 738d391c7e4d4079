"""The box type that format readers produce, with ignore flags, group merging and validation."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from train.data.geometry import enclose_points
from train.data.parsing import is_true

# A box that is mostly outside its image has wrong units, so it is skipped and not clipped.
MIN_INSIDE_RATIO = 0.25
_IGNORE_FLAGS = ("difficult", "iscrowd", "is_crowd", "ignore", "ignored")


class Box(NamedTuple):
    """One annotation. `line` is its line in the label file; an `ignored` box is a crowd or a difficult object."""

    label: str
    xyxy: Sequence[float]
    line: int | None = None
    ignored: bool = False
    group_id: str | None = None
    is_segment: bool = False
    """The shape is a polygon or a mask, so it may be one visible part of an occluded object."""


def has_ignore_flag(attributes: Iterable[tuple[str, object]]) -> bool:
    """Return True if a (name, value) pair in `attributes` marks a box as neither object nor background."""
    return any(name.lower() in _IGNORE_FLAGS and is_true(value) for name, value in attributes)


def merge_groups(boxes: Iterable[Box]) -> tuple[list[Box], list[Box]]:
    """Merge the segments that share a label and a group, with at most one rectangle, into one box.

    Returns the boxes, and one box of each group with several rectangles. Such a group could be one object or
    several, and is not merged.
    """
    groups: dict[object, list[Box]] = defaultdict(list)
    for index, box in enumerate(boxes):
        groups[index if box.group_id is None else (box.label, box.group_id)].append(box)
    merged = []
    ambiguous = []
    for parts in groups.values():
        if len(parts) == 1:
            merged += parts
        elif sum(not part.is_segment for part in parts) > 1:
            merged += parts
            ambiguous.append(parts[0])
        else:
            xyxy = enclose_points(corner for part in parts for corner in (part.xyxy[:2], part.xyxy[2:]))
            merged.append(parts[0]._replace(xyxy=xyxy, ignored=any(part.ignored for part in parts)))
    return merged, ambiguous


def find_invalid_boxes(xyxy: np.ndarray, size_wh: tuple[int, int]) -> Iterator[tuple[int, str]]:
    """Yield the index of each unusable row of `xyxy`, in pixels of an image of `size_wh`, with the reason."""
    clipped = xyxy.clip(0, np.tile(size_wh, 2))
    areas = (xyxy[:, 2:] - xyxy[:, :2]).prod(axis=1).tolist()
    areas_inside = (clipped[:, 2:] - clipped[:, :2]).prod(axis=1).tolist()
    is_in_first_pixel = (xyxy[:, 2:].max(axis=1) <= 1.01).tolist()
    for index, area in enumerate(areas):
        if not area:
            yield index, "the box has no width or no height"
        elif areas_inside[index] < MIN_INSIDE_RATIO * area:
            yield index, "the box lies outside the {}×{} image".format(*size_wh)
        elif is_in_first_pixel[index] and area < 1:
            yield index, "the coordinates are normalised, but should be in pixels"
