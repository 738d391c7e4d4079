"""The faults that the agreement check must detect. It is the only output check of an FP16 or INT8 TensorRT engine."""

import numpy as np
import pytest

from export.checks.agreement import check_agreement
from export.checks.bias import check_score_bias
from serve.detections import Detections

THRESHOLDS = np.array([0.25, 0.25])
NAMES = np.array(["person", "car"])
INPUT_SIZE = 640


def create_boxes(count=100, top=0, score=None, class_id=0):
    scores = np.linspace(0.95, 0.45, count) if score is None else np.full(count, score)
    return np.array([[100 * i, top, 100 * i + 30, top + 60, s, class_id] for i, s in enumerate(scores)])


def check_rows(actual, expected, thresholds=THRESHOLDS, allow_noise=False):
    def to_detections(rows):
        return [Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int), NAMES[rows[:, 5].astype(int)].tolist())]

    return check_agreement(to_detections(actual), to_detections(expected), thresholds, INPUT_SIZE, allow_noise)


def shift_boxes(rows, left=0, right=0):
    return np.add(rows, [left, 0, right, 0, 0, 0])


def replace_scores(rows, scores):
    return np.column_stack([rows[:, :4], scores, rows[:, 5]])


FAULTS = {
    "shifted by a third of the width": (lambda rows: shift_boxes(rows, 10, 10), "moves or resizes boxes"),
    "shifted by a tenth of the width": (lambda rows: shift_boxes(rows, 3, 3), "moves or resizes boxes"),
    "a fifth shifted": (lambda rows: np.vstack([shift_boxes(rows[:20], 8, 8), rows[20:]]), "moves or resizes boxes"),
    "twice as wide": (lambda rows: shift_boxes(rows, -15, 15), "moves or resizes boxes"),
    "a quarter narrower": (lambda rows: shift_boxes(rows, 4, -4), "moves or resizes boxes"),
    "tripled": (lambda rows: np.repeat(rows, 3, axis=0), "adds boxes"),
    "200 spurious at 0.39": (lambda rows: np.vstack([rows, create_boxes(200, top=200, score=0.39)]), "adds boxes"),
    "20 spurious at the threshold": (
        lambda rows: np.vstack([rows, create_boxes(20, top=200, score=0.25)]),
        "adds boxes",
    ),
    "scores scaled": (lambda rows: replace_scores(rows, rows[:, 4] * 0.85), "changes scores"),
    "constant scores": (lambda rows: replace_scores(rows, np.full(len(rows), 0.7)), "changes scores"),
    "a fifth lost": (lambda rows: rows[20:], "loses boxes"),
    "another class": (lambda rows: np.add(rows, [0, 0, 0, 0, 0, 1]), "loses boxes"),
    "nothing": (lambda rows: rows[:0], "loses boxes"),
    "NaN scores": (lambda rows: replace_scores(rows, rows[:, 4] * np.nan), "loses boxes"),
    "NaN boxes": (lambda rows: shift_boxes(rows, np.nan), "loses boxes"),
}


@pytest.mark.parametrize("allow_noise", [False, True])
@pytest.mark.parametrize(("change", "fault"), FAULTS.values(), ids=FAULTS)
def test_each_fault_fails_and_is_named(change, fault, allow_noise):
    result = check_rows(change(create_boxes()), create_boxes(), allow_noise=allow_noise)
    assert result.failed and fault in result.summary


def test_rounding_passes_even_where_it_crosses_the_threshold():
    expected = np.vstack([create_boxes(), create_boxes(30, top=200, score=0.26), create_boxes(30, top=400, score=0.24)])
    noise = np.random.default_rng(0).normal(size=expected.shape) * [0.4, 0.4, 0.4, 0.4, 0.02, 0]
    assert check_rows(expected + noise, expected).passed


@pytest.mark.parametrize(("lost", "passes_strictly", "passes_with_noise"), [(2, True, True), (4, False, True)])
def test_two_percent_of_boxes_may_be_lost(lost, passes_strictly, passes_with_noise):
    assert check_rows(create_boxes()[lost:], create_boxes()).passed == passes_strictly
    assert check_rows(create_boxes()[lost:], create_boxes(), allow_noise=True).passed == passes_with_noise


def test_matching_is_one_to_one():
    assert (
        check_rows(create_boxes(), np.vstack([create_boxes(), shift_boxes(create_boxes(), 5, 5)])).figures["kept"]
        == 0.5
    )


@pytest.mark.parametrize(("count", "lost_count"), [(2, 2), (8, 8), (50, 6)])
def test_each_class_is_gated_separately(count, lost_count):
    expected = np.vstack([create_boxes(500), create_boxes(count, top=200, class_id=1)])
    assert check_rows(expected[:-lost_count], expected).figures["faults"] == ["loses boxes of class 'car'"]


def create_large_boxes(count):
    return np.add(create_boxes(count, top=200, score=0.9), [0, 0, 0, 300, 0, 0])


@pytest.mark.parametrize(("count", "lost_count", "allow_noise"), [(60, 2, False), (3, 3, True)])
def test_each_size_class_is_gated_separately(count, lost_count, allow_noise):
    expected = np.vstack([create_boxes(500), create_large_boxes(count)])
    figures = check_rows(expected[:-lost_count], expected, allow_noise=allow_noise).figures
    assert figures["faults"] == ["loses large boxes"]
    assert figures["size_classes"]["large"] == {"confident": count, "lost": lost_count}


def test_saturated_scores_in_one_size_class_fail():
    large = create_large_boxes(60)
    result = check_rows(
        np.vstack([create_boxes(500), replace_scores(large, large[:, 4] / 2)]), np.vstack([create_boxes(500), large])
    )
    assert result.figures["faults"] == ["changes the scores of large boxes"]


def test_each_class_counts_at_its_own_threshold():
    low_scores = np.vstack([create_boxes(), create_boxes(30, top=200, score=0.22, class_id=1)])
    assert check_rows(low_scores, create_boxes()).passed and check_rows(create_boxes(), low_scores).passed
    low_thresholds = np.array([0.25, 0.05])
    assert (
        check_rows(low_scores, create_boxes(), low_thresholds).figures["added"] == 30
        and check_rows(create_boxes(), low_scores, low_thresholds).failed
    )


def test_small_sample_does_not_pass():
    assert check_rows(create_boxes(score=0.3), create_boxes(score=0.3)).failed
    assert check_rows(create_boxes(1)[:0], create_boxes(1), allow_noise=True).status == "unclear"


def test_one_box_that_rounds_below_the_threshold_does_not_fail_a_small_sample():
    expected = replace_scores(create_boxes(16), [0.9] * 15 + [THRESHOLDS[0] + 1e-4])
    actual = replace_scores(create_boxes(16), [0.9] * 15 + [THRESHOLDS[0] - 1e-4])
    assert not check_score_bias(check_rows(actual, expected), allow_noise=False).failed
