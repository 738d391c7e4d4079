import numpy as np
import pytest
from PIL import Image

from serve.detections import Detections
from train.data.dataset import ANY_CLASS, Sample
from train.footage.candidates import Candidates, fuse_views, smooth_over_time
from train.footage.pseudo_labels import (
    IGNORE_MIN_SCORE,
    LABEL_MIN_SCORE,
    build_pseudo_labels,
    calibrate_scores,
    find_reliable_frames,
)
from train.footage.scenes import Scenes
from train.footage.teacher import View

BOX = np.array([0.1, 0.1, 0.3, 0.3])


def make_candidates(*rows):
    """Each row is a box and its votes for two classes."""
    return Candidates(np.reshape([box for box, _ in rows], (-1, 4)), np.reshape([votes for _, votes in rows], (-1, 2)))


def make_detection(box, score, class_id):
    return Detections(np.array([box]), np.array([score]), np.array([class_id]), [""])


def test_views_that_disagree_on_the_class_still_give_one_object():
    mirrored = View(lambda _: make_detection([0.7, 0.1, 0.9, 0.3], 0.4, 0), np.array([1]), is_flipped=True)
    joined = fuse_views(
        [make_detection(BOX, 0.6, 0), mirrored(np.zeros((4, 4, 3))), Detections.empty()], np.array([3, 2])
    )
    assert np.allclose(joined.xyxy, [BOX]) and np.allclose(joined.class_scores, [[0.2, 0.2]])


@pytest.mark.parametrize(
    ("middle", "reaches"),
    [(make_candidates((BOX + 0.02, [0.0, 0.2])), LABEL_MIN_SCORE), (make_candidates(), IGNORE_MIN_SCORE)],
    ids=["a weak box becomes a label", "a gap is not background"],
)
def test_a_track_confirms_a_box_and_votes_on_its_class(middle, reaches):
    frames = [make_candidates((BOX, [0.8, 0])), middle, make_candidates((BOX + 0.04, [0.8, 0]))]
    followed = smooth_over_time(frames, [False, True, True])[1]
    assert followed.scores[0] > reaches and followed.class_ids[0] == 0 and np.allclose(followed.xyxy, BOX + 0.02)
    assert np.allclose(smooth_over_time(frames, [False] * 3)[1].class_scores, middle.class_scores)


def test_each_class_gets_its_own_threshold_but_an_absent_one_is_not_invented():
    def find_labelled(second_class_score):
        frames = [make_candidates((BOX, [0.3, 0]), (BOX + 0.5, [0, second_class_score]))] * 5
        return (calibrate_scores(frames, np.zeros(5))[0].scores >= LABEL_MIN_SCORE).tolist()

    assert find_labelled(0.13) == [True, True] and find_labelled(0.03) == [True, False]


@pytest.fixture(scope="module")
def fixed_camera(tmp_path_factory):
    """Forty frames by day and forty by night, of a square that crosses a textured scene."""
    directory = tmp_path_factory.mktemp("camera")
    paths = []
    scene = np.kron(np.random.default_rng(0).integers(80, 140, (16, 16)), np.ones((8, 8)))
    for index in range(80):
        grey = scene.copy()
        grey[90:102, 3 * (index % 40) :][:, :12] = 255
        Image.fromarray((grey * (1 if index < 40 else 0.4)).astype(np.uint8)).save(path := directory / f"{index}.png")
        paths.append(path)
    return Scenes(paths)


def test_frames_on_which_the_teacher_has_low_confidence_are_not_reliable(fixed_camera):
    candidates = [make_candidates((BOX, [0.8 if index < 40 else 0.3, 0])) for index in range(80)]
    assert find_reliable_frames(candidates, fixed_camera).tolist() == [True] * 40 + [False] * 40


def test_static_background_is_dropped_a_parked_object_stays_and_unexplained_motion_is_ignored(fixed_camera):
    candidates = make_candidates((BOX, [0.4, 0]), (BOX + np.array([0.5, 0, 0.5, 0]), [0, 0.9]))
    sample = build_pseudo_labels(Sample(None, (128, 128), None, None, None), candidates, fixed_camera, 20)
    assert sample.class_ids[~sample.ignored].tolist() == [1] and set(sample.class_ids[sample.ignored]) == {ANY_CLASS}
    blocks = sample.xyxy[sample.ignored]
    assert [*blocks.min(axis=0)[:2], *blocks.max(axis=0)[2:]] == [56, 88, 72, 104] and fixed_camera.count < 2.1

    on_the_square = make_candidates((np.array([58, 89, 72, 103]) / 128, [0.5, 0]))
    assert build_pseudo_labels(sample, on_the_square, fixed_camera, 20).ignored.tolist() == [False]
