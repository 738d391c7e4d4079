import numpy as np
import pytest
from commands import read_jsonl
from media import BOX, create_image, write_video
from patch_model import assert_boxes, create_patch_detector, draw_patches, generate_frames

from serve import Detector
from serve.apps.detect.job import run_detection
from serve.stages import create_stages

SIZE = (1280, 720)
WHOLE = (640, 384)
PARKED = (900, 500, 1100, 600)


def list_inferred_frames(blob_model, render_frame, count=20):
    results = create_patch_detector(blob_model).frames(
        generate_frames(map(render_frame, range(count))), skip_still=True
    )
    return [frame.index for frame, _ in results if not frame.skipped]


def render_noisy_frame(index, figure_left=None):
    rgb = np.random.default_rng(index).normal(20, 4, (720, 1280, 1)).repeat(3, axis=2)
    if figure_left:
        rgb[300:380, figure_left : figure_left + 30] += 9
    return rgb.clip(0).astype(np.uint8)


def get_moving_box(index, left=100, top=100):
    return (left + 10 * index, top, left + 40 + 10 * index, top + 100)


def run_gated(detector, boxes, **options):
    frames = generate_frames(draw_patches(SIZE, frame_boxes) for frame_boxes in boxes)
    return [detections for _, detections in detector.frames(frames, skip_still=True, **options)]


def test_sensor_noise_is_not_movement_but_a_faint_figure_is(blob_model):
    assert list_inferred_frames(blob_model, render_noisy_frame, 6) == [0]
    assert list_inferred_frames(blob_model, lambda i: render_noisy_frame(i, 100 + 8 * i), 6) == list(range(6))


def test_a_slow_change_adds_up_and_no_frame_is_trusted_for_over_a_second(blob_model):
    assert list_inferred_frames(blob_model, lambda i: create_image(background=30 + i), 20)[1] < 15
    assert list_inferred_frames(blob_model, lambda _: create_image(), 60) == [0, 25, 50]


def test_a_static_object_stays_reported_and_skipping_is_recorded(blob_model, tmp_path):
    clip = write_video(
        tmp_path / "a.mp4", count=20, get_frame=lambda i: create_image(box=BOX if i < 10 else (200, 90, 240, 150))
    )
    run_detection(Detector(blob_model), [str(clip)], tmp_path / "out", skip_still=True)
    lines = read_jsonl(tmp_path / "out/detections.jsonl")
    assert [line["detections"][0]["xyxy"][0] for line in lines] == pytest.approx([40] * 10 + [200] * 10, abs=1)
    assert [line["frame"] for line in lines if not line.get("skipped")] == [0, 10]


@pytest.mark.parametrize(
    "get_boxes",
    [
        pytest.param(lambda i: [PARKED, get_moving_box(i)], id="one-walks"),
        pytest.param(lambda i: [get_moving_box(i, 0, 0), get_moving_box(i, 940, 620)], id="two-in-far-corners"),
        pytest.param(lambda i: [PARKED, get_moving_box(i, 800, 390)], id="past-a-parked-car"),
        pytest.param(lambda i: [PARKED, *[get_moving_box(i)] * (8 < i < 20)], id="comes-and-vanishes"),
        pytest.param(lambda i: [get_moving_box(min(i, 10))], id="stops"),
    ],
)
def test_windows_give_the_boxes_of_whole_frames_for_a_fraction_of_the_pixels(blob_model, get_boxes):
    detector = create_patch_detector(blob_model, 640)
    boxes = list(map(get_boxes, range(30)))
    for detections, expected in zip(run_gated(detector, boxes), boxes, strict=True):
        assert_boxes(detections, expected)
    assert detector.runtime.inputs.count(WHOLE) == 2
    assert np.prod(detector.runtime.inputs, axis=1).sum() < 0.45 * 30 * np.prod(WHOLE)


def test_an_object_that_is_larger_than_its_change_is_not_truncated(blob_model):
    boxes = [[(100, 300, 1000 + 10 * i, 400)] for i in range(10)]
    for detections, expected in zip(run_gated(create_patch_detector(blob_model, 640), boxes), boxes, strict=True):
        assert_boxes(detections, expected)


def test_a_graph_of_one_size_gets_only_that_size(blob_model):
    detector = create_patch_detector(blob_model, (384, 640))
    boxes = [[PARKED, get_moving_box(min(i, 3))] for i in range(8)]
    for detections, expected in zip(run_gated(detector, boxes), boxes, strict=True):
        assert_boxes(detections, expected)
    assert detector.runtime.inputs == [WHOLE] * 4


@pytest.mark.parametrize("step", [0, 2])
def test_a_box_that_falls_below_the_users_threshold_leaves_no_stale_box(blob_model, step):
    boxes = [[(100 + step * i, 100, 180 + step * i, 200, 255 if i < 8 else 140)] for i in range(20)]
    assert list(map(len, run_gated(create_patch_detector(blob_model, 640, conf=0.8), boxes))) == [1] * 8 + [0] * 12


def test_the_whole_frame_decides_on_a_known_object_that_is_low_score_in_its_window(blob_model, monkeypatch):
    detector = create_patch_detector(blob_model, 640, conf=0.8)
    session = detector.runtime.session

    def create_session(input_wh, streams):
        factors = np.array([1, 1, 1, 1, 1 if input_wh == WHOLE or len(detector.runtime.inputs) < 8 else 0.3, 1])
        return lambda *arguments: session(input_wh, streams)(*arguments) * factors.astype(np.float32)

    monkeypatch.setattr(detector.model, "get_session", create_session)
    results = run_gated(detector, [[(100 + 4 * i, 100, 180 + 4 * i, 200)] for i in range(20)])
    assert [detections.scores.tolist() for detections in results] == [[1]] * 20


def test_a_box_that_was_never_confident_costs_no_whole_frames(blob_model):
    detector = create_patch_detector(blob_model, 640, conf=0.8)
    assert not any(map(len, run_gated(detector, [[(*get_moving_box(i), 140)] for i in range(12)])))
    assert detector.runtime.inputs.count(WHOLE) == 1


def test_copies_of_a_box_do_not_make_a_track_but_a_static_object_gets_one_at_the_refresh(blob_model):
    boxes = [[PARKED, get_moving_box(i)] for i in range(30)]
    live = create_patch_detector(blob_model, 640).create_chain(create_stages(skip_still=True, track=True))
    results = live(generate_frames(draw_patches(SIZE, frame_boxes) for frame_boxes in boxes), interrupt=lambda: None)
    has_id = [detections.track_ids[detections.xyxy[:, 0].argmax()] > 0 for _, detections in results]
    assert has_id == [False] * 25 + [True] * 5


def test_a_camera_may_come_back_at_another_size(blob_model):
    frames = generate_frames([draw_patches(SIZE, [PARKED]), draw_patches((640, 480), [BOX])])
    first, second = create_patch_detector(blob_model, 640).frames(frames, skip_still=True)
    assert_boxes(first[1], [PARKED])
    assert_boxes(second[1], [BOX])
