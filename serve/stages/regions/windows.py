"""Choosing the windows of a view's input that cover its changes."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from serve.detections import compute_box_areas, compute_pairwise_intersection
from serve.model.letterbox import STRIDE, round_up_side
from serve.stages.regions.views import Box, View

# Scores fall when the model cannot see this many input pixels around an object.
CONTEXT_PIXELS = 40
# Each shape is compiled once, so there are few. Sides are fractions of the input's longer side.
SQUARE_FRACTIONS = (0.3, 0.4)
PORTRAIT_FRACTIONS = (0.3, 0.45)
# Windows that total more than this fraction of the input save too little.
MAX_AREA_FRACTION = 0.6
MAX_WINDOWS = 3


class Window(NamedTuple):
    """A part of a view's input to run the model on. Both boxes are in the input's pixels."""

    xyxy: Box
    focus: np.ndarray
    """The bounds of the changes and of the objects there. The rest of the window is context."""


def choose_windows(view: View, changes: np.ndarray, objects: np.ndarray) -> list[Window] | None:
    """Cover the changed boxes, and all of each object that they touch. None means that the whole view is cheaper."""
    groups = _expand_to_objects(_merge_adjacent(changes), objects)
    best = None
    min_cost = MAX_AREA_FRACTION * np.prod(view.letterbox.input_wh)
    for focuses in (_expand_to_objects(_compute_bounds(groups)[None], objects), groups):
        if len(focuses) > MAX_WINDOWS:
            continue
        windows = [
            Window(xyxy, focus) for focus in focuses if (xyxy := find_enclosing_window(view, focus, CONTEXT_PIXELS))
        ]
        cost = compute_box_areas(np.reshape([window.xyxy for window in windows], (-1, 4))).sum()
        if len(windows) == len(focuses) and cost < min_cost:
            best = windows
            min_cost = cost
    return best


def find_enclosing_window(view: View, xyxy: np.ndarray, margin: float = 0) -> Box | None:
    """Return the smallest window that contains `xyxy` and `margin`, in input pixels, or None."""
    input_wh = np.array(view.letterbox.input_wh)
    content = view.content
    low = np.maximum(xyxy[:2] - margin, content[:2])
    high = np.minimum(xyxy[2:] + margin, content[2:])
    shapes = np.array(_list_shapes(view.letterbox.input_wh), int).reshape(-1, 2)
    starts = (STRIDE * np.round((low + high - shapes) / 2 / STRIDE)).clip(0, input_wh - shapes).astype(int)
    is_enclosing = ((starts <= low) & (starts + shapes >= high)).all(axis=1)
    return tuple(np.hstack([starts, starts + shapes])[is_enclosing][0].tolist()) if is_enclosing.any() else None


@lru_cache
def _list_shapes(input_wh: tuple[int, int]) -> list[tuple[int, int]]:
    width, height = input_wh
    fractions = np.array([*((fraction, fraction) for fraction in SQUARE_FRACTIONS), PORTRAIT_FRACTIONS])
    shapes = {
        (min(round_up_side(w), width), min(round_up_side(h), height))
        for w, h in (fractions * max(input_wh)).round().tolist()
    }
    shapes |= {(round_up_side(width // 2), height), (width, round_up_side(height // 2))}
    return sorted(
        (s for s in shapes if s[0] * s[1] < MAX_AREA_FRACTION * width * height), key=lambda s: (s[0] * s[1], s)
    )


def _expand_to_objects(groups: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Grow `groups` until each of `objects` that overlaps one lies inside it."""
    while (is_touched := compute_pairwise_intersection(objects, groups).any(axis=1)).any():
        groups = _merge_adjacent(np.vstack([groups, objects[is_touched]]))
        objects = objects[~is_touched]
    return groups


def _merge_adjacent(boxes: np.ndarray) -> np.ndarray:
    """Replace boxes that lie within a stride of each other by their bounds, until none do."""
    while True:
        is_near = compute_pairwise_intersection(boxes + STRIDE * np.array([-1, -1, 1, 1]), boxes) > 0
        firsts = is_near.argmax(axis=1)
        if (firsts == np.arange(len(boxes))).all():
            return boxes
        while (firsts != firsts[firsts]).any():
            firsts = firsts[firsts]
        boxes = np.array([_compute_bounds(boxes[firsts == first]) for first in np.unique(firsts)])


def _compute_bounds(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])
