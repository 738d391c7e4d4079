from pathlib import Path

import numpy as np
import pytest

from serve import Detections
from train.data.dataset import ANY_CLASS, Sample
from train.scoring import breakdowns
from train.scoring.coco import compute_average_precision
from train.scoring.matches import match_detections
from train.scoring.significance import BootstrapScores, assign_frame_blocks
from train.scoring.thresholds import choose_thresholds

A = [0, 0, 20, 20]
B = [100, 0, 300, 50]
ELSEWHERE = [0, 200, 20, 220]


def build_sample(boxes, class_ids=None, ignored=None):
    count = len(boxes)
    class_ids, ignored = (np.zeros(count) if given is None else np.array(given) for given in (class_ids, ignored))
    return Sample(
        Path("a.jpg"), (400, 400), np.array(boxes, np.float32).reshape(-1, 4), class_ids.astype(int), ignored > 0
    )


def build_detections(boxes, scores, class_ids=None):
    class_ids = np.zeros(len(scores), int) if class_ids is None else np.array(class_ids)
    return Detections(
        np.array(boxes, np.float32).reshape(-1, 4), np.array(scores, np.float32), class_ids, [""] * len(scores)
    )


def compute_map50(matches):
    return matches.compute_ap50(np.ones(len(matches.labels.image_index)), np.ones(len(matches.scores))).mean()


@pytest.mark.parametrize(
    ("labels", "detections", "expected"),
    [
        (build_sample([A]), build_detections([], []), 0),
        (build_sample([A, B]), build_detections([A, B], [0.9, 0.8]), 1),
        (build_sample([A]), build_detections([ELSEWHERE, A], [0.9, 0.8]), 0.5),
        (build_sample([A]), build_detections([A], [0.9], [1]), 0),
        (build_sample([A, ELSEWHERE], ignored=[0, 1]), build_detections([ELSEWHERE, A], [0.9, 0.8]), 1),
        (
            build_sample([A, [0, 100, 400, 400]], [0, ANY_CLASS], [0, 1]),
            build_detections([ELSEWHERE, A], [0.9, 0.8]),
            1,
        ),
    ],
    ids=["nothing", "all", "false-alarm", "wrong-class", "difficult", "dontcare"],
)
def test_map50(labels, detections, expected):
    assert compute_average_precision([labels], [detections], 2).map50 == pytest.approx(expected)
    assert compute_map50(match_detections([labels], [detections])) == pytest.approx(expected)


def generate_scene(rng, jitter):
    corners = rng.uniform(0, 300, (6, 2))
    boxes = np.hstack([corners, corners + rng.uniform(30, 90, (6, 2))])
    class_ids = rng.integers(3, size=6)
    guesses = rng.integers(6, size=10)
    guessed = build_detections(
        boxes[guesses] + rng.normal(0, jitter, (10, 4)), np.sort(rng.random(10))[::-1], class_ids[guesses]
    )
    return build_sample(boxes, class_ids, rng.random(6) < 0.15), guessed


def generate_scenes(count, jitter=7):
    rng = np.random.default_rng(0)
    return list(zip(*(generate_scene(rng, jitter) for _ in range(count)), strict=True))


def test_map50_of_matches_equals_faster_coco_eval():
    samples, detections = generate_scenes(60)
    assert compute_map50(match_detections(samples, detections)) == pytest.approx(
        compute_average_precision(samples, detections, 3).map50
    )


def test_interval_contains_the_score_and_narrows_with_more_frames():
    widths = []
    for count in (20, 320):
        matches = match_detections(*generate_scenes(count))
        blocks = np.arange(count)
        low, high = BootstrapScores(matches, blocks).interval
        assert low < compute_map50(matches) < high
        widths.append(high - low)
    assert widths[0] / widths[1] == pytest.approx(4, abs=1.5)


def test_thresholds_duplicates_and_errors():
    matches = match_detections([build_sample([A, B])], [build_detections([A, B, A, ELSEWHERE], [0.9, 0.6, 0.4, 0.3])])
    assert 0.4 < matches.find_best_threshold() < 0.6
    assert breakdowns.score_at_threshold(matches, 0.25) == {
        "precision": 0.5,
        "recall": 1,
        "f1": 2 / 3,
        "duplicate_rate": 0.25,
    }
    assert matches.count_outcomes(0.7).tolist() == [[1], [0], [1]]


def test_breakdowns_separate_detected_from_missed_objects():
    labels = build_sample([A, B])
    matches = match_detections([labels], [build_detections([A], [0.9])])
    hit = {"boxes": 1, "map50": 1}
    missed = {"boxes": 1, "map50": 0}
    empty = {"boxes": 0, "map50": None}
    assert breakdowns.score_by_size(matches) == {"small": hit, "medium": empty, "large": missed}
    assert breakdowns.score_by_slenderness(matches) == {"compact": hit, "slender": missed}
    half_size = np.full((200, 200, 3), 50, np.uint8)
    half_size[:10, :10] = 200
    half_size[:25, 50:150] = 52
    assert breakdowns.score_by_contrast(matches, [labels], [half_size]) == {"low": missed, "medium": empty, "high": hit}


def score_highway(car_recall, finds_buses):
    """Score 120 frames with two cars each. Two consecutive frames also have a bus."""
    samples = [
        build_sample([A, B, ELSEWHERE], [0, 0, 1]) if i in (50, 51) else build_sample([A, B]) for i in range(120)
    ]
    is_detected = np.random.default_rng(0).random((120, 3)) < [car_recall, car_recall, finds_buses]
    rows = [np.flatnonzero(mask[: len(frame.xyxy)]) for frame, mask in zip(samples, is_detected, strict=True)]
    detections = [
        build_detections(s.xyxy[r], [0.9] * len(r), s.class_ids[r]) for s, r in zip(samples, rows, strict=True)
    ]
    return BootstrapScores(match_detections(samples, detections), assign_frame_blocks([range(120)], range(120)))


def test_rare_class_does_not_decide_the_verdict():
    bus_model = score_highway(0.3, finds_buses=True)
    car_model = score_highway(0.7, finds_buses=False)
    assert bus_model.unweighted[0] > car_model.unweighted[0] + 0.25
    assert car_model.compute_gain_over(bus_model).verdict == "better"
    assert score_highway(0.7, finds_buses=True).compute_gain_over(car_model).verdict == "unclear"


@pytest.mark.parametrize("frames", [3, 20])
def test_equal_models_rarely_differ_significantly(frames):
    rng = np.random.default_rng(1)
    blocks = np.arange(frames)
    samples = [build_sample([A, B, ELSEWHERE])] * frames

    def score_random_model():
        boxes = [np.array([A, B, ELSEWHERE])[rng.random(3) < 0.6] for _ in samples]
        return BootstrapScores(match_detections(samples, [build_detections(b, [0.9] * len(b)) for b in boxes]), blocks)

    assert [score_random_model().compute_gain_over(score_random_model()).verdict for _ in range(20)].count(
        "unclear"
    ) >= 18


@pytest.mark.parametrize(("frames", "moved"), [(4, False), (40, True)])
def test_threshold_changes_only_for_a_class_with_enough_boxes(frames, moved):
    # Cars score 0.9 and their false positives 0.5. Buses score 0.15, with no false positive.
    samples = [build_sample([A, B], [0, 1])] * frames
    detections = [build_detections([A, ELSEWHERE, B], [0.9, 0.5, 0.15], [0, 0, 1])] * frames
    chosen = choose_thresholds(
        match_detections(samples, detections), np.arange(frames), ["car", "bus", "person"], 0.4
    ).by_class
    assert chosen["person"] == 0.25
    assert (0.5 < chosen["car"] < 0.9 and chosen["bus"] < 0.15) if moved else chosen["car"] == chosen["bus"] == 0.4
