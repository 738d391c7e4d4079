"""The threshold table of an evaluation: the model's thresholds beside those that maximise F1 on the scored frames."""

from typing import Any

import numpy as np

from train.scoring.breakdowns import score_at_threshold
from train.scoring.matches import MIN_THRESHOLD, Matches

# Three decimals, so that a reported threshold is exactly the one that was scored.
THRESHOLD_GRID = np.arange(round(1000 * MIN_THRESHOLD), 1001) / 1000


def build_threshold_table(
    matches: Matches, names: list[str], default_conf: float, class_thresholds: np.ndarray
) -> dict[str, Any]:
    """Return the threshold entries of metrics.json. Each row is scored at the `conf` or `conf_by_class` that it holds.

    Args:
        default_conf: the model's threshold for classes without their own.
        class_thresholds: the model's threshold for each of `names`. If they differ, `per_class_thresholds` is set.
    """
    is_uniform = len(set(class_thresholds)) == 1
    model_conf = float(class_thresholds[0]) if is_uniform else default_conf
    # With the model's thresholds among the candidates, the best is never worse than they are.
    candidates = np.unique([*THRESHOLD_GRID, *class_thresholds, model_conf])
    counts = np.array([_count_detections(matches.select_class(index), candidates) for index in range(len(names))])
    label_count = len(matches.labels.image_index)
    (best_conf,) = candidates[_maximize_f1(counts.sum(axis=0, keepdims=True), label_count)].tolist()

    def score_per_class(thresholds: np.ndarray) -> dict[str, Any]:
        conf_by_class = dict(zip(names, thresholds.tolist(), strict=True))
        return {"conf_by_class": conf_by_class, **score_at_threshold(matches, thresholds)}

    per_class = None
    if not is_uniform:
        best_thresholds = candidates[_maximize_f1(counts, label_count)]
        per_class = {"model": score_per_class(class_thresholds), "best": score_per_class(best_thresholds)}
    return {
        "at_model_threshold": {"conf": model_conf, **score_at_threshold(matches, model_conf)},
        "at_best_threshold": {"conf": best_conf, **score_at_threshold(matches, best_conf)},
        "per_class_thresholds": per_class,
    }


def _count_detections(matches: Matches, thresholds: np.ndarray) -> np.ndarray:
    """Return the true positives and the detections at each threshold, shaped (2, thresholds)."""
    detection_counts = np.searchsorted(-matches.scores, -thresholds.astype(np.float32), side="right")
    return np.array([np.append(0, np.cumsum(matches.is_true_positive))[detection_counts], detection_counts])


def _maximize_f1(counts: np.ndarray, label_count: int) -> np.ndarray:
    """Return the threshold index for each class that maximises the overall F1, by Dinkelbach's algorithm.

    `counts` is shaped (classes, 2, thresholds). Of thresholds that tie, the middle one is chosen.
    """
    true_positives = counts[:, 0]
    detections = counts[:, 1]
    classes = np.arange(len(counts))
    numerator = 0
    denominator = 1
    while True:
        # With F1 held at numerator / denominator, each class can be optimised by itself, in exact integers.
        gains = 2 * true_positives * denominator - numerator * detections
        ties = [np.flatnonzero(row == row.max()) for row in gains]
        indices = np.array([tie[len(tie) // 2] for tie in ties])
        new_numerator = 2 * true_positives[classes, indices].sum()
        new_denominator = detections[classes, indices].sum() + label_count
        if new_numerator * denominator <= numerator * new_denominator:
            return indices
        numerator = new_numerator
        denominator = new_denominator
