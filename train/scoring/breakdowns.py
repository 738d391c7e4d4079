"""Scores by class, object size, aspect ratio, contrast and threshold."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np

from serve.detections import compute_box_areas
from serve.model.card import Thresholds
from serve.model.class_names import match_classes
from train.data.dataset import Sample
from train.data.image_cache import ImageCache
from train.scoring.coco import AveragePrecision
from train.scoring.matches import Boxes, Matches

# The upper bound of each bin: area in pixels (as in COCO), long side over short side, and grey levels.
SIZE_BINS = {"small": 32**2, "medium": 96**2, "large": math.inf}
ASPECT_RATIO_BINS = {"compact": 3, "slender": math.inf}
CONTRAST_BINS = {"low": 5, "medium": 15, "high": math.inf}
WORST_FRAME_COUNT = 6


def get_class_thresholds(thresholds: Thresholds, model_names: list[str], names: list[str]) -> np.ndarray:
    """Return the model's threshold for each of the dataset's class `names`."""
    model_thresholds = [thresholds.by_class.get(name, thresholds.conf) for name in model_names]
    model_ids = match_classes(names, model_names)
    return np.array([thresholds.conf if class_id is None else model_thresholds[class_id] for class_id in model_ids])


def score_by_class(
    precision: AveragePrecision, matches: Matches, names: list[str], thresholds: np.ndarray
) -> dict[str, Any]:
    """Return the scores of each class that has labelled boxes."""
    box_counts = np.bincount(matches.labels.class_id, minlength=len(names))
    return {
        names[class_id]: {
            "boxes": int(box_counts[class_id]),
            "map50": float(precision.ap50[class_id]),
            "map50_95": float(precision.ap50_95[class_id]),
            "conf": float(thresholds[class_id]),
            **score_at_threshold(matches.select_class(class_id), thresholds),
        }
        for class_id in np.flatnonzero(box_counts).tolist()
    }


def score_by_size(matches: Matches) -> dict[str, Any]:
    """Return the mAP50 of small, medium and large objects, as COCO defines them."""
    return _score_bins(matches, SIZE_BINS, lambda boxes: compute_box_areas(boxes.xyxy))


def score_by_slenderness(matches: Matches) -> dict[str, Any]:
    """Return the mAP50 of compact objects, and of those with an aspect ratio of 3 or more."""

    def measure_aspect_ratios(boxes: Boxes) -> np.ndarray:
        wh = boxes.xyxy[:, 2:] - boxes.xyxy[:, :2]
        return wh.max(axis=1) / wh.min(axis=1)

    return _score_bins(matches, ASPECT_RATIO_BINS, measure_aspect_ratios)


def score_by_contrast(matches: Matches, samples: Sequence[Sample], images: ImageCache) -> dict[str, Any]:
    """Return the mAP50 by contrast: the difference in mean grey level between a box and a margin of half its size."""

    def measure_contrasts(boxes: Boxes) -> np.ndarray:
        contrasts = np.zeros(len(boxes.image_index))
        for image_index in np.unique(boxes.image_index).tolist():
            grey = cv2.cvtColor(images[image_index], cv2.COLOR_RGB2GRAY)
            integral = cv2.integral(grey, sdepth=cv2.CV_64F)
            is_in_image = boxes.image_index == image_index
            xyxy = boxes.xyxy[is_in_image] * (grey.shape[1] / samples[image_index].size_wh[0])
            margin = (xyxy[:, 2:] - xyxy[:, :2]) / 2
            inner_sum, inner_area = _sum_inside(integral, xyxy)
            outer_sum, outer_area = _sum_inside(integral, xyxy + np.hstack([-margin, margin]))
            margin_mean = (outer_sum - inner_sum) / np.maximum(outer_area - inner_area, 1)
            contrasts[is_in_image] = abs(inner_sum / np.maximum(inner_area, 1) - margin_mean)
        return contrasts

    return _score_bins(matches, CONTRAST_BINS, measure_contrasts)


def score_at_threshold(matches: Matches, conf: float | np.ndarray) -> dict[str, float]:
    """Return precision, recall, F1 and the duplicate rate at `conf`: one threshold, or one for each class."""
    is_reported = matches.get_threshold_mask(conf)
    true_positive_count = int(matches.is_true_positive[is_reported].sum())
    detection_count = int(is_reported.sum())
    label_count = len(matches.labels.image_index)
    return {
        "precision": true_positive_count / max(detection_count, 1),
        "recall": true_positive_count / label_count,
        "f1": 2 * true_positive_count / (detection_count + label_count),
        "duplicate_rate": int(matches.is_duplicate[is_reported].sum()) / max(detection_count, 1),
    }


def list_worst_frames(matches: Matches, samples: Sequence[Sample], conf: np.ndarray) -> list[dict[str, Any]]:
    """Return the frames with the most false negatives and false positives, worst first. `index` refers to `samples`."""
    _, false_positives, false_negatives = matches.count_outcomes(conf)
    error_counts = false_negatives + false_positives
    return [
        {
            "index": index,
            "name": samples[index].path.name,
            "misses": int(false_negatives[index]),
            "false_alarms": int(false_positives[index]),
        }
        for index in np.argsort(-error_counts, kind="stable")[:WORST_FRAME_COUNT].tolist()
        if error_counts[index]
    ]


def _score_bins(matches: Matches, bounds: dict[str, float], measure: Callable[[Boxes], np.ndarray]) -> dict[str, Any]:
    """Return the mAP50 of each bin of `measure`. As in COCO's area ranges, a true positive takes its label's bin."""
    label_bins = np.digitize(measure(matches.labels), list(bounds.values()))
    detection_bins = np.digitize(measure(matches.detections), list(bounds.values()))
    detection_bins = np.where(matches.is_true_positive, label_bins[matches.matched_label], detection_bins)
    result = {}
    for index, name in enumerate(bounds):
        box_count = int((label_bins == index).sum())
        scores = matches.compute_ap50(label_bins == index, detection_bins == index)
        result[name] = {"boxes": box_count, "map50": float(np.nanmean(scores)) if box_count else None}
    return result


def _sum_inside(integral: np.ndarray, xyxy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum of the pixels in each box, and their number, from an integral image."""
    edges = np.hstack([np.floor(xyxy[:, :2]), np.ceil(xyxy[:, 2:])]).clip(0, np.tile(integral.shape[::-1], 2) - 1)
    left, top, right, bottom = edges.astype(int).T
    sums = integral[bottom, right] - integral[top, right] - integral[bottom, left] + integral[top, left]
    return sums, compute_box_areas(edges)
