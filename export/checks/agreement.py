"""Agreement check: compare an FP16 or INT8 model's detections with FP32's, at the model's score thresholds."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from export.checks.result import CheckResult
from serve.base.counts import format_count
from serve.detections import Detections, compute_same_class_iou
from serve.inference.detector import Detector
from serve.media.images import Pixels
from serve.model.decoding import EVALUATION_CONF
from serve.model.letterbox import InputSize
from serve.runtimes.loading import LoadedModel

# Rounding can move any score across the threshold. A box therefore counts as lost only if its FP32 score exceeds the
# threshold by CONFIDENT_MARGIN, and as added only if its FP32 score is below WEAK_SCORE_RATIO × threshold.
CONFIDENT_MARGIN = 0.15
WEAK_SCORE_RATIO = 0.5
MATCH_IOU = 0.5
ALIGNED_IOU = 0.7
MIN_MEDIAN_IOU = 0.85
MAX_LOST_RATIO = 0.02
MAX_ADDED_RATIO = 0.05
MAX_MOVED_RATIO = 0.05
MAX_SCORE_ERROR = 0.1
MAX_FAULTS_SHOWN = 6
# Fewer confident detections cannot resolve MAX_LOST_RATIO.
MIN_DETECTIONS = 50
# Below this recall, a sample that is too small to fail is reported as unclear.
MIN_RECALL_TO_PASS = 0.8
# A box's longer side, as a fraction of the input's longer side. Each class uses different network layers.
SIZE_CLASSES = {"small": (0.0, 0.15), "medium": (0.15, 0.5), "large": (0.5, math.inf)}


@dataclass(frozen=True)
class MatchResult:
    """The result of matching a model's detections to FP32's. Arrays have one entry per confident FP32 detection."""

    labels: np.ndarray
    xyxy: np.ndarray
    iou: np.ndarray
    """IoU with the matched detection, or 0 if there is none."""
    score_ratio: np.ndarray
    reported_count: int
    """The number of FP32 detections above the thresholds, confident or not."""
    displayed_count: int
    """The number of the tested model's detections above the thresholds."""
    added_count: int


def classify_sizes(xyxy: np.ndarray, input_size: InputSize) -> np.ndarray:
    """Return the key of `SIZE_CLASSES` for each box, given in input pixels."""
    fractions = (xyxy[:, 2:] - xyxy[:, :2]).max(axis=1) / np.max(input_size)
    upper_bounds = [upper for _, upper in SIZE_CLASSES.values()]
    return np.array(list(SIZE_CLASSES))[np.searchsorted(upper_bounds, fractions)]


def detect_all(model: LoadedModel, images: Iterable[Pixels]) -> list[Detections]:
    """Run `model` on `images` at the low threshold `EVALUATION_CONF`, which matching and mAP require."""
    return list(Detector(model, EVALUATION_CONF).map(images))


def get_confident_mask(detections: Detections, thresholds: np.ndarray) -> np.ndarray:
    """Return a mask of the detections that score `CONFIDENT_MARGIN` above their class's threshold."""
    return detections.scores >= np.minimum(thresholds + CONFIDENT_MARGIN, (1 + thresholds) / 2)[detections.class_ids]


def check_agreement(
    actual: Sequence[Detections],
    expected: Sequence[Detections],
    thresholds: np.ndarray,
    input_size: InputSize,
    allow_noise: bool = False,
) -> CheckResult:
    """Fail if boxes were lost, added, duplicated, moved or resized, or if their scores changed.

    Args:
        actual, expected: the tested model's and FP32's detections on the same images, from `detect_all`.
        thresholds: the score threshold of each class.
        input_size: the model's input size, which the size classes are relative to.
        allow_noise: widen the limits by the sampling error, for small samples.
    """
    matches = match_detections(actual, expected, thresholds)
    count = len(matches.iou)
    if not count:
        return CheckResult("failed", "FP32 makes no confident detection in these frames", {"confident": 0})
    is_kept = matches.iou > 0
    recall = float(is_kept.mean())
    moved_count = int((matches.iou[is_kept] < ALIGNED_IOU).sum())
    score_errors = abs(matches.score_ratio - 1)
    median_iou = _compute_median(matches.iou[is_kept])
    score_error = _compute_median(score_errors[is_kept])
    sizes = classify_sizes(matches.xyxy, input_size)
    size_counts = _count_by_group(SIZE_CLASSES, sizes, is_kept)
    class_counts = _count_by_group(np.unique(matches.labels).tolist(), matches.labels, is_kept)

    is_misaligned = exceeds_count_limit(moved_count, MAX_MOVED_RATIO * count, allow_noise)
    faults = {
        "loses boxes": exceeds_count_limit(int((~is_kept).sum()), MAX_LOST_RATIO * count, allow_noise),
        "adds boxes": exceeds_count_limit(matches.added_count, MAX_ADDED_RATIO * matches.reported_count, allow_noise),
        "moves or resizes boxes": is_misaligned or 0 < median_iou < MIN_MEDIAN_IOU,
        "changes scores": _exceeds_score_limit(score_error, count, allow_noise),
    }
    for name, counts in size_counts.items():
        total = counts["confident"]
        is_noisy = allow_noise or total < MIN_DETECTIONS
        faults[f"loses {name} boxes"] = exceeds_count_limit(counts["lost"], MAX_LOST_RATIO * total, is_noisy)
        if total >= MIN_DETECTIONS:
            size_error = _compute_median(score_errors[sizes == name])
            faults[f"changes the scores of {name} boxes"] = _exceeds_score_limit(size_error, total, allow_noise)
    for label, counts in class_counts.items():
        max_lost = MAX_LOST_RATIO * counts["confident"]
        faults[f"loses boxes of class {label!r}"] = exceeds_count_limit(counts["lost"], max_lost, allow_noise=True)
    fault_names = [fault for fault, is_present in faults.items() if is_present]
    summary = (
        f"keeps {recall:.1%} of FP32's {format_count(count, 'confident detection')} "
        f"(median IoU {median_iou:.2f}, scores within {score_error:.0%}), "
        f"and adds {matches.added_count} to its {format_count(matches.reported_count, 'box', 'boxes')}"
    )
    figures = {
        "confident": count,
        "kept": recall,
        "reported": matches.reported_count,
        "displayed": matches.displayed_count,
        "added": matches.added_count,
        "moved": moved_count,
        "median_iou": median_iou,
        "score_ratio": _compute_median(matches.score_ratio[is_kept]),
        "score_error": score_error,
        "size_classes": size_counts,
        "classes": class_counts,
        "faults": fault_names,
    }
    if fault_names:
        return CheckResult("failed", f"{', '.join(fault_names[:MAX_FAULTS_SHOWN])}; it {summary}", figures)
    if recall < MIN_RECALL_TO_PASS:
        return CheckResult("unclear", f"{summary}; the sample is too small to be conclusive", figures)
    return CheckResult("passed", summary, figures)


def match_detections(
    actual: Sequence[Detections], expected: Sequence[Detections], thresholds: np.ndarray
) -> MatchResult:
    """Match the detections above `thresholds` to FP32's, one to one in each image."""
    entries = []
    labels = []
    counts = Counter(reported_count=0, displayed_count=0, added_count=0)
    for candidate, reference in zip(actual, expected, strict=True):
        candidate = candidate[candidate.scores >= thresholds[candidate.class_ids]]
        reference = reference[reference.scores >= WEAK_SCORE_RATIO * thresholds[reference.class_ids]]
        is_confident = get_confident_mask(reference, thresholds)
        matches = match_boxes(reference, candidate, is_confident)
        counts["reported_count"] += int((reference.scores >= thresholds[reference.class_ids]).sum())
        counts["displayed_count"] += len(candidate)
        counts["added_count"] += len(candidate) - len(matches)
        for row in np.flatnonzero(is_confident):
            column, iou = matches.get(int(row), (0, 0.0))
            score_ratio = candidate.scores[column] / reference.scores[row] if iou else 0
            entries.append((*reference.xyxy[row], iou, score_ratio))
            labels.append(reference.labels[row])
    table = np.array(entries).reshape(-1, 6)
    return MatchResult(np.array(labels), table[:, :4], table[:, 4], table[:, 5], **counts)


def match_boxes(reference: Detections, candidate: Detections, priority: np.ndarray) -> dict[int, tuple[int, float]]:
    """Match boxes greedily, by descending IoU + `priority`. Return {reference index: (candidate index, IoU)}."""
    iou = compute_same_class_iou(reference, candidate)
    rows, columns = np.nonzero(iou >= MATCH_IOU)
    matches: dict[int, tuple[int, float]] = {}
    matched_columns = set()
    order = np.argsort(-(iou[rows, columns] + priority[rows]), kind="stable")
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if row not in matches and column not in matched_columns:
            matches[row] = column, float(iou[row, column])
            matched_columns.add(column)
    return matches


def _count_by_group(names: Iterable[str], groups: np.ndarray, is_kept: np.ndarray) -> dict[str, dict[str, int]]:
    masks = {name: groups == name for name in names}
    return {name: {"confident": int(mask.sum()), "lost": int((~is_kept[mask]).sum())} for name, mask in masks.items()}


def _compute_median(values: np.ndarray) -> float:
    return float(np.median(values)) if len(values) else 0.0


def _exceeds_score_limit(score_error: float, count: int, allow_noise: bool) -> bool:
    tolerance = 2 / math.sqrt(count) if allow_noise else 0
    return score_error > MAX_SCORE_ERROR * (1 + tolerance)


def exceeds_count_limit(count: int, limit: float, allow_noise: bool) -> bool:
    tolerance = 1 + 3 * math.sqrt(limit) if allow_noise else 0  # Three standard deviations of a Poisson count.
    return count > limit + tolerance + 1e-6
