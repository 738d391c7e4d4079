"""Merging the detections of overlapping views into one box for each object."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from serve.detections import (
    Detections,
    compute_box_areas,
    compute_pairwise_intersection,
    compute_same_class_iou,
    pairwise_iou,
)
from serve.stages.regions.views import View

# A box within this many input pixels of a tile's or window's edge may be truncated.
EDGE_PIXELS = 6
# Boxes from two views match above this IoU, measured within the views' intersection.
SAME_OBJECT_IOU = 0.4
SAME_OBJECT_IOU_ACROSS_CLASSES = 0.8
# The NMS-free head sometimes gives one object two boxes.
DUPLICATE_IOU = 0.7
# A box is contained in another if this fraction of its area lies inside.
MIN_CONTAINED_FRACTION = 0.7
# An object's boxes under this fraction of its best score do not affect its position.
MIN_TRUSTED_SCORE_RATIO = 0.3
# From this size in input pixels, the whole view is more reliable than the tiles.
LARGE_OBJECT_PIXELS = 32
INWARDS = np.array([1, 1, -1, -1])


def find_truncated_sides(xyxy: np.ndarray, part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Return, for each side of each box, whether it lies on an edge of `part` that is inside `whole`."""
    return ((xyxy - part) * INWARDS < EDGE_PIXELS) & ((part - whole) * INWARDS > 0)


def merge_views(views: Sequence[View], results: Sequence[Detections]) -> Detections:
    """Merge the detections of the whole frame, which come first, with those of its tiles.

    Two boxes of one view are never merged, so neighbours in a crowd stay apart.
    """
    if len(views) == 1:
        return results[0]
    results = [_remove_duplicates(detections) for detections in results]
    detections = Detections.concatenate(results)
    view_xyxy = np.array([view.xyxy for view in views], np.float32)
    view_ids = np.repeat(np.arange(len(views)), [len(result) for result in results])
    xyxy = detections.xyxy.copy()
    view_boxes = view_xyxy[view_ids]
    is_truncated = find_truncated_sides(xyxy, view_boxes, view_xyxy[0])
    is_kept = np.ones(len(detections), bool)
    is_unmatched = np.ones(len(detections), bool)
    for rows in _group_matches(detections, view_ids, view_xyxy):
        is_kept[rows[1:]] = is_unmatched[rows] = False
        trusted = rows[detections.scores[rows] >= MIN_TRUSTED_SCORE_RATIO * detections.scores[rows[0]]]
        xyxy[rows[0]], is_truncated[rows[0]] = _merge_boxes(xyxy[trusted], is_truncated[trusted], view_boxes[trusted])
    detections = replace(detections, xyxy=xyxy)
    is_fragment = is_truncated.any(axis=1)

    sides = (xyxy[:, 2:] - xyxy[:, :2]).min(axis=1) * views[0].letterbox.scaled_wh[0] / view_xyxy[0, 2]
    is_kept &= ~(is_fragment & (sides >= LARGE_OBJECT_PIXELS))  # The whole view would have detected it.
    is_too_small = (view_ids == 0) & is_unmatched & (sides < LARGE_OBJECT_PIXELS)
    for view_id, bounds in enumerate(view_xyxy):
        candidates = np.flatnonzero(is_kept & (view_ids == view_id) & (is_fragment | is_too_small))
        if len(candidates):
            others = is_kept & (view_ids != view_id) & (compute_pairwise_intersection(bounds[None], xyxy)[0] > 0)
            is_kept[candidates] = ~_is_covered(detections[candidates], detections[others], is_symmetric=view_id == 0)
    # A fragment at a tile's edge is a false positive if another tile contains it and detected nothing there.
    fragments = np.flatnonzero(is_kept & is_fragment & is_unmatched)
    around = (xyxy[fragments] - 2 * EDGE_PIXELS * INWARDS).clip(0, np.tile(view_xyxy[0, 2:], 2))
    is_kept[fragments] = ~_contains(view_xyxy[1:, None], around).any(axis=0)
    return detections[is_kept].sort_by_score()


def _remove_duplicates(detections: Detections) -> Detections:
    if len(detections) < 2:
        return detections
    detections = detections.sort_by_score()
    is_duplicate = compute_same_class_iou(detections, detections) > DUPLICATE_IOU
    return detections[~np.triu(is_duplicate, 1).any(axis=0)]


def _group_matches(detections: Detections, view_ids: np.ndarray, view_xyxy: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the rows, best first, of each object that several views found."""
    groups: dict[int, dict[int, int]] = {}  # For a row, its object's row in each view.
    row_view_ids = view_ids.tolist()
    for _, first, second in sorted(_list_matches(detections, view_ids, view_xyxy), reverse=True):
        first_group, second_group = (groups.get(row) or {row_view_ids[row]: row} for row in (first, second))
        if first_group.keys().isdisjoint(second_group):
            joined = first_group | second_group
            groups.update(dict.fromkeys(joined.values(), joined))
    for row, group in groups.items():
        if row == min(group.values()):
            rows = np.array(sorted(group.values()))
            yield rows[np.argsort(-detections.scores[rows], kind="stable")]


def _list_matches(
    detections: Detections, view_ids: np.ndarray, view_xyxy: np.ndarray
) -> Iterator[tuple[float, int, int]]:
    """Yield (match score, row, row) for each pair of boxes from two views that could show one object."""
    rows_by_view = np.split(np.arange(len(detections)), np.searchsorted(view_ids, np.arange(1, len(view_xyxy))))
    used_ids = np.unique(view_ids)
    overlaps = np.triu(compute_pairwise_intersection(view_xyxy[used_ids], view_xyxy[used_ids]), 1)
    for first_view, second_view in used_ids[np.argwhere(overlaps)].tolist():
        low = np.tile(np.maximum(view_xyxy[first_view, :2], view_xyxy[second_view, :2]), 2)
        high = np.tile(np.minimum(view_xyxy[first_view, 2:], view_xyxy[second_view, 2:]), 2)
        first = rows_by_view[first_view]
        second = rows_by_view[second_view]
        iou = pairwise_iou(detections.xyxy[first].clip(low, high), detections.xyxy[second].clip(low, high))
        is_same_class = detections.class_ids[first, None] == detections.class_ids[second]
        i, j = np.nonzero(iou > np.where(is_same_class, SAME_OBJECT_IOU, SAME_OBJECT_IOU_ACROSS_CLASSES))
        # High scores match first, or each might match a low one and the object be reported twice.
        mean_score = np.sqrt(detections.scores[first[i]] * detections.scores[second[j]])
        match_scores = iou[i, j] * mean_score * np.where(is_same_class[i, j], 2, 1)
        yield from zip(match_scores.tolist(), first[i].tolist(), second[j].tolist(), strict=True)


def _merge_boxes(xyxy: np.ndarray, is_truncated: np.ndarray, view_boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an object's box and truncated sides: from the best view that contains it, or else the union."""
    outermost = np.concatenate([xyxy[:, :2].argmin(axis=0), xyxy[:, 2:].argmax(axis=0)]), np.arange(4)
    is_complete = ~is_truncated.any(axis=1) & _contains(view_boxes, xyxy[outermost])
    chosen = is_complete.argmax() if is_complete.any() else outermost
    return xyxy[chosen], is_truncated[chosen]


def _is_covered(candidates: Detections, others: Detections, is_symmetric: bool) -> np.ndarray:
    """Return a mask of the boxes inside a trusted box of their class or, with `is_symmetric`, around one."""
    areas = compute_box_areas(candidates.xyxy)[:, None]
    if is_symmetric:
        areas = np.minimum(areas, compute_box_areas(others.xyxy))
    is_within = compute_pairwise_intersection(candidates.xyxy, others.xyxy) >= MIN_CONTAINED_FRACTION * areas
    is_trusted = others.scores >= MIN_TRUSTED_SCORE_RATIO * candidates.scores[:, None]
    return (is_within & is_trusted & (candidates.class_ids[:, None] == others.class_ids)).any(axis=1)


def _contains(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    return np.asarray(((inner - outer) * INWARDS >= 0).all(axis=-1))
