from itertools import product

import numpy as np
import pytest

from train.scoring.matches import Boxes, Matches
from train.scoring.threshold_table import build_threshold_table

NAMES = ["car", "bus", "unlabelled"]
LABEL_CLASS_IDS = np.repeat([0, 1], 30)


def generate_matches(seed, count=60):
    """Return detections with tied scores, whose precision depends on the score and on the class."""
    generator = np.random.default_rng(seed)
    scores = np.sort(generator.choice([0.03, 0.1, 0.25, 0.35, 0.7, 0.9], count))[::-1].astype(np.float32)
    class_ids = generator.integers(0, 3, count)
    is_hit = generator.random(count) < scores * np.array([3, 0.8, 0])[class_ids]
    labels = Boxes(np.zeros(60, int), LABEL_CLASS_IDS, np.zeros((60, 4)))
    detections = Boxes(np.zeros(count, int), class_ids, np.zeros((count, 4)))
    return Matches(1, labels, detections, scores, np.where(is_hit, 30 * class_ids, -1), np.zeros(count, bool))


def compute_scores(matches, thresholds):
    is_reported = matches.scores >= np.float32(thresholds)[matches.detections.class_id]
    hit_count = matches.is_true_positive[is_reported].sum()
    return {
        "precision": hit_count / max(is_reported.sum(), 1),
        "recall": hit_count / 60,
        "f1": 2 * hit_count / (is_reported.sum() + 60),
    }


@pytest.mark.parametrize(("seed", "count"), [(0, 0), *((seed, 60) for seed in range(8))])
def test_each_row_holds_at_its_thresholds_and_best_is_the_maximum(seed, count):
    matches = generate_matches(seed, count)
    table = build_threshold_table(matches, NAMES, 0.25, np.array([0.02, 0.35, 0.25]))
    per_class = table["per_class_thresholds"]
    assert table["at_model_threshold"]["conf"] == 0.25
    assert per_class["model"]["conf_by_class"] == {"car": 0.02, "bus": 0.35, "unlabelled": 0.25}
    for row in (table["at_model_threshold"], table["at_best_threshold"], *per_class.values()):
        thresholds = [row["conf"]] * 3 if "conf" in row else list(row["conf_by_class"].values())
        assert row.items() >= compute_scores(matches, thresholds).items()

    levels = [0.02, 0.1, 0.25, 0.35, 0.7, 0.9, 1]
    f1_scores = {thresholds: compute_scores(matches, thresholds)["f1"] for thresholds in product(levels, repeat=3)}
    assert per_class["best"]["f1"] == max(f1_scores.values())
    assert table["at_best_threshold"]["f1"] == max(f1_scores[level, level, level] for level in levels)


def test_threshold_shared_by_all_scored_classes_gives_no_per_class_rows():
    table = build_threshold_table(generate_matches(0), NAMES, 0.25, np.full(3, 0.4))
    assert table["at_model_threshold"]["conf"] == 0.4
    assert table["per_class_thresholds"] is None
