"""Choosing the score thresholds that a model ships with."""

import numpy as np

from serve.model.card import Thresholds
from serve.model.decoding import DEFAULT_CONF
from train.data.dataset import FULL_WEIGHT_BOX_COUNT
from train.scoring.matches import Matches
from train.scoring.significance import draw_bootstrap_weights, estimate_difference

NMS_IOU = 0.6
# Training may continue after validation, and a threshold outside this range would not carry over to the final weights.
THRESHOLD_RANGE = (0.1, 0.6)


def choose_thresholds(
    matches: Matches, blocks: np.ndarray, names: list[str], default_conf: float = DEFAULT_CONF
) -> Thresholds:
    """Choose one threshold for all labelled classes, then one for each, changing it only for a significant F1 gain.

    A class without labelled boxes may be retained from the initial weights, so it keeps `DEFAULT_CONF`.
    """
    shared_conf = _improve_threshold(matches, blocks, default_conf)
    by_class = dict.fromkeys(names, DEFAULT_CONF)
    for class_id in np.unique(matches.labels.class_id).tolist():
        by_class[names[class_id]] = _improve_threshold(matches.select_class(class_id), blocks, shared_conf)
    return Thresholds(conf=shared_conf, nms_iou=NMS_IOU, by_class=by_class)


def _improve_threshold(matches: Matches, blocks: np.ndarray, current: float) -> float:
    if len(matches.labels.image_index) < FULL_WEIGHT_BOX_COUNT:
        return current
    best = float(np.clip(matches.find_best_threshold(), *THRESHOLD_RANGE))
    weights = draw_bootstrap_weights(blocks)

    def bootstrap_f1(conf: float) -> np.ndarray:
        true_positives, false_positives, false_negatives = matches.count_outcomes(conf) @ weights.T
        return 2 * true_positives / np.maximum(2 * true_positives + false_positives + false_negatives, 1)

    difference = estimate_difference(bootstrap_f1(best) - bootstrap_f1(current), blocks)
    return best if difference.verdict == "better" else current
