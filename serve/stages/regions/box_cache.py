"""Caching a video's boxes in the regions on which the model did not run again."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from serve.detections import Detections, compute_pairwise_intersection, compute_same_class_iou
from serve.stages.regions.merging import find_truncated_sides, merge_views
from serve.stages.regions.motion import InferenceRun
from serve.stages.regions.views import View
from serve.stages.regions.windows import Window

# A reused box is kept down to this fraction of the threshold: noise would lift it over in some skipped frames.
HELD_SCORE_RATIO = 0.85
REPLACED_IOU = 0.5


def find_boxes_in_focus(view: View, window: Window, detections: Detections) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the boxes that overlap `window.focus`, and of those among them that it truncates."""
    xyxy = view.to_input(detections.xyxy)
    is_in_focus = compute_pairwise_intersection(xyxy, window.focus[None])[:, 0] > 0
    return is_in_focus, is_in_focus & find_truncated_sides(xyxy, np.array(window.xyxy), view.content).any(axis=1)


class BoxCache:
    """The latest boxes of each view of one video.

    Args:
        thresholds: the user's thresholds, by class id.
        has_hysteresis: reused boxes are kept down to `HELD_SCORE_RATIO` of the threshold.
    """

    def __init__(self, views: Sequence[View], thresholds: np.ndarray, has_hysteresis: bool) -> None:
        self.views = views
        self._thresholds = thresholds
        self._has_hysteresis = has_hysteresis
        self._latest = [Detections.empty()] * len(views)
        self._merged = Detections.empty()

    def update(self, results: Sequence[tuple[InferenceRun, Detections]]) -> Detections:
        """Apply a frame's runs, and return all of its boxes, with `reused` and `held` set."""
        self._latest = [_set_reused(detections, reused=True) for detections in self._latest]
        for (view_id, window), detections in results:
            detections = _set_reused(detections, reused=False)
            if window:
                detections = _replace_window_boxes(self.views[view_id], window, self._latest[view_id], detections)
            self._latest[view_id] = detections
        detections = merge_views(self.views, self._latest) if results else _set_reused(self._merged, reused=True)
        self._merged = detections
        if not self._has_hysteresis:
            return detections
        assert detections.reused is not None
        score_ratios = detections.scores / np.maximum(self._thresholds[detections.class_ids], 1e-9)
        is_held = detections.reused & (score_ratios < 1) & (score_ratios >= HELD_SCORE_RATIO)
        return replace(detections, held=is_held & ~_find_duplicates(detections, is_held | (score_ratios >= 1)))


def _set_reused(detections: Detections, reused: bool) -> Detections:
    return replace(detections, reused=np.full(len(detections), reused))


def _replace_window_boxes(view: View, window: Window, before: Detections, detections: Detections) -> Detections:
    """Return `before`, with the boxes in the focus of `window` replaced by `detections`."""
    is_in_focus, is_truncated = find_boxes_in_focus(view, window, detections)
    detections = detections[is_in_focus & ~is_truncated]
    is_in_focus, is_truncated = find_boxes_in_focus(view, window, before)
    # A box that is not reused is from another window of this frame, which may show the same object.
    is_stale = is_in_focus & ~is_truncated & before.reused
    is_stale |= (compute_same_class_iou(before, detections) > REPLACED_IOU).any(axis=1)
    return Detections.concatenate([detections, before[~is_stale]]).sort_by_score()


def _find_duplicates(detections: Detections, is_reported: np.ndarray) -> np.ndarray:
    """Return a mask of the boxes, sorted by score, that duplicate a higher-scoring reported box."""
    is_overlapping = compute_same_class_iou(detections, detections) > REPLACED_IOU
    return np.triu(is_overlapping & is_reported[:, None], 1).any(axis=0)
