"""Detections matched to labels at IoU 0.5, stored so that bootstrapping and binning need no second matching."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from serve.detections import Detections, compute_box_areas, compute_pairwise_intersection, pairwise_iou
from serve.model.decoding import DEFAULT_CONF
from train.data.dataset import ANY_CLASS, Sample

MATCH_IOU = 0.5
RECALL_STEPS = np.linspace(0, 1, 101)
# The lowest threshold that a search considers. A lower optimum indicates an undertrained model.
MIN_THRESHOLD = 0.05


@dataclass(frozen=True)
class Boxes:
    """Boxes of many images, as parallel arrays."""

    image_index: np.ndarray
    class_id: np.ndarray
    xyxy: np.ndarray

    def __getitem__(self, mask: np.ndarray) -> "Boxes":
        return Boxes(self.image_index[mask], self.class_id[mask], self.xyxy[mask])


@dataclass(frozen=True)
class Matches:
    """Labels and detections outside ignore regions. The detections are sorted by descending score."""

    image_count: int
    labels: Boxes
    detections: Boxes
    scores: np.ndarray
    matched_label: np.ndarray
    """For each detection, its index in `labels`, or -1 for a false positive."""
    is_duplicate: np.ndarray
    """True for a false positive whose label is matched to a detection with a higher score."""

    @cached_property
    def _indices_by_class(self) -> dict[int, np.ndarray]:
        return {i: np.flatnonzero(self.detections.class_id == i) for i in np.unique(self.labels.class_id)}

    @cached_property
    def is_true_positive(self) -> np.ndarray:
        return self.matched_label >= 0

    def compute_ap50(self, label_weights: np.ndarray, detection_weights: np.ndarray) -> np.ndarray:
        """Return the AP50 of each labelled class, with each box weighted. NaN if all its labels have weight 0."""
        scores = np.full(len(self._indices_by_class), np.nan)
        for position, (class_id, indices) in enumerate(self._indices_by_class.items()):
            if label_count := label_weights[self.labels.class_id == class_id].sum():
                indices = indices[detection_weights[indices] > 0]
                true_positives = np.cumsum(detection_weights[indices] * self.is_true_positive[indices])
                precision = true_positives / np.cumsum(detection_weights[indices])
                envelope = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)
                scores[position] = envelope[np.searchsorted(true_positives / label_count, RECALL_STEPS)].mean()
        return scores

    def select_class(self, class_id: int) -> "Matches":
        """Return the labels and detections of `class_id`."""
        label_mask = self.labels.class_id == class_id
        mask = self.detections.class_id == class_id
        matched_label = np.where(self.is_true_positive, np.cumsum(np.append(label_mask, 0))[self.matched_label] - 1, -1)
        columns = self.detections[mask], self.scores[mask], matched_label[mask], self.is_duplicate[mask]
        return Matches(self.image_count, self.labels[label_mask], *columns)

    def get_threshold_mask(self, thresholds: float | np.ndarray) -> np.ndarray:
        """Return a mask of the detections that score at least `thresholds`: one number, or one for each class."""
        min_scores = np.asarray(thresholds, np.float32)  # As `Detector` compares them.
        return self.scores >= (min_scores[self.detections.class_id] if min_scores.ndim else min_scores)

    def count_outcomes(self, thresholds: float | np.ndarray) -> np.ndarray:
        """Return the true positives, false positives and false negatives at `thresholds`, shaped (3, images)."""
        is_reported = self.get_threshold_mask(thresholds)
        image_indices = self.detections.image_index
        true_positives = np.bincount(image_indices[is_reported & self.is_true_positive], minlength=self.image_count)
        false_positives = np.bincount(image_indices[is_reported & ~self.is_true_positive], minlength=self.image_count)
        label_counts = np.bincount(self.labels.image_index, minlength=self.image_count)
        return np.array([true_positives, false_positives, label_counts - true_positives])

    def find_best_threshold(self) -> float:
        """Return the middle of the thresholds within 1% of the best F1, which varies less than the peak does."""
        f1 = 2 * np.cumsum(self.is_true_positive) / (np.arange(1, len(self.scores) + 1) + len(self.labels.image_index))
        f1[self.scores < MIN_THRESHOLD] = 0
        if not f1.any():
            return DEFAULT_CONF
        near_best = np.flatnonzero(f1 >= 0.99 * f1.max())
        # Any threshold down to the next detection's score keeps the same boxes.
        lower_bound = max(np.append(self.scores, 0)[near_best[-1] + 1], MIN_THRESHOLD)
        return round(float(self.scores[near_best[0]] + lower_bound) / 2, 3)


def match_detections(samples: Sequence[Sample], predictions: Sequence[Detections]) -> Matches:
    """Match each image's detections to its labels greedily, by descending score, as COCO does."""
    label_columns = []
    detection_columns = []
    label_count = 0
    for image_index, (sample, detections) in enumerate(zip(samples, predictions, strict=True)):
        xyxy = sample.xyxy[~sample.ignored]
        class_ids = sample.class_ids[~sample.ignored]
        iou = pairwise_iou(detections.xyxy, xyxy) * (detections.class_ids[:, None] == class_ids)
        overlaps_label = (iou >= MATCH_IOU).any(axis=1)
        matched_label = np.full(len(detections), -1)
        for index in np.flatnonzero(overlaps_label):
            best = iou[index].argmax()
            if iou[index, best] >= MATCH_IOU:
                matched_label[index] = label_count + best
                iou[:, best] = 0
        is_counted = (matched_label >= 0) | ~_is_in_ignore_region(detections, sample)
        is_duplicate = overlaps_label & (matched_label < 0)
        image_indices = np.full(len(detections), image_index)
        columns = image_indices, detections.class_ids, detections.xyxy, detections.scores, matched_label, is_duplicate
        detection_columns.append([column[is_counted] for column in columns])
        label_columns.append([np.full(len(xyxy), image_index), class_ids, xyxy])
        label_count += len(xyxy)

    labels = Boxes(*map(np.concatenate, zip(*label_columns, strict=True)))
    images, classes, boxes, scores, matched, duplicates = map(np.concatenate, zip(*detection_columns, strict=True))
    order = np.argsort(-scores, kind="stable")
    return Matches(
        len(samples), labels, Boxes(images, classes, boxes)[order], scores[order], matched[order], duplicates[order]
    )


def _is_in_ignore_region(detections: Detections, sample: Sample) -> np.ndarray:
    region_class_ids = sample.class_ids[sample.ignored]
    is_same_class = (region_class_ids == ANY_CLASS) | (detections.class_ids[:, None] == region_class_ids)
    overlap = compute_pairwise_intersection(detections.xyxy, sample.xyxy[sample.ignored])
    is_covered = overlap >= MATCH_IOU * compute_box_areas(detections.xyxy)[:, None]
    return (is_same_class & is_covered).any(axis=1) | np.isin(detections.class_ids, sample.unlabelled_classes)
