import csv
from fractions import Fraction

import av
import numpy as np
import pytest
from commands import read_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from media import create_image, write_video
from PIL import Image

from serve import Detections, Detector
from serve.apps.detect.job import run_detection
from serve.media.video.frame import Frame
from serve.stages.base import StageContext
from serve.stages.tracking import LOOK_AHEAD_FRAMES, Tracking
from serve.stages.tracking.association import estimate_camera_motion

NAMES = ["car", "truck"]
GREY = np.full((180, 640, 3), 100, np.uint8)


def get_box(index, top=20, speed=2):
    return [10 + speed * index, top, 50 + speed * index, top + 40]


def generate_results(rows_by_frame, times=None, images=None, skipped=()):
    """Each row is a box, a score and a class."""
    for index, rows in enumerate(rows_by_frame):
        rows = np.array(rows, np.float32).reshape(-1, 6)
        detections = Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int), [NAMES[int(i)] for i in rows[:, 5]])
        time = Fraction(times[index]) if times is not None else Fraction(index, 25)
        rgb = av.VideoFrame.from_ndarray(images[index] if images else GREY, format="rgb24")
        yield Frame(index, time, rgb, skipped=index in skipped), detections


def create_context(is_live, thresholds=(0.5, 0.5)):
    thresholds = np.array(thresholds, np.float32)
    return StageContext(NAMES, thresholds, is_live, thresholds, 640, 1)


def run_tracker(rows_by_frame, is_live=False, thresholds=(0.5, 0.5), **video):
    context = create_context(is_live, thresholds)
    return [detections for _, detections in Tracking().after(generate_results(rows_by_frame, **video), context)]


def format_ids(detections):
    """For each frame its ids, with ? for a detection that has no track and . for no detection."""
    return "".join("".join(map(str, f.track_ids)).replace("-1", "?") or "." for f in detections)


def create_rows(scores, speed=2):
    return [[[*get_box(i, speed=speed), score, 0]] if score else [] for i, score in enumerate(scores)]


@pytest.mark.parametrize(
    ("scores", "expected_for_file", "expected_for_stream"),
    [
        pytest.param([], "", "", id="empty"),
        pytest.param([0.9], "?", "?", id="one-frame"),
        pytest.param([0, 0.9, 0, 0], ".?..", ".?..", id="one-frame-alarm"),
        pytest.param([0.4] * 4, "....", "....", id="never-confident"),
        pytest.param([0.9] * 4, "1111", "?111", id="steady"),
        pytest.param([0.51] * 10, "1" * 10, "?" * 8 + "11", id="barely-confident"),
        pytest.param([0.9] * 7 + [0.3] * 3 + [0.9], "1" * 11, "?" + "1" * 10, id="weak-spell"),
        pytest.param([0.9] * 7 + [0] * 3 + [0.9], "1" * 11, "?" + "1" * 10, id="gap"),
        pytest.param([0.9] * 3 + [0.3] * 30, "1111" + "." * 29, "?111" + "." * 29, id="fades"),
    ],
)
def test_which_frames_show_the_track(scores, expected_for_file, expected_for_stream):
    assert (
        format_ids(run_tracker(create_rows(scores))),
        format_ids(run_tracker(create_rows(scores), is_live=True)),
    ) == (expected_for_file, expected_for_stream)


ROWS = st.builds(
    lambda x, y, w, h, score, class_id: [x, y, x + w, y + h, score, class_id],
    *[st.sampled_from([0, 3, 20, 60])] * 2,
    *[st.sampled_from([0.5, 40, 45])] * 2,
    st.sampled_from([0.26, 0.3, 0.5, 0.6, 0.88, 0.9, 1]),
    st.integers(0, 1),
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from([0, 1 / 60, 0.04, 0.2, 1, 2, 10]), st.lists(ROWS, max_size=5)), max_size=25),
    st.booleans(),
)
def test_no_confident_detection_is_removed_or_changed_and_no_id_is_in_a_frame_twice(video, is_live):
    rows_by_frame = [rows for _, rows in video]
    thresholds = (0.3, 0.6)
    detections = run_tracker(rows_by_frame, is_live, thresholds, times=np.cumsum([interval for interval, _ in video]))
    for rows, f in zip(rows_by_frame, detections, strict=True):
        reported = np.column_stack([f.xyxy, f.scores, f.class_ids]).tolist()
        for row in rows:
            if row[4] >= thresholds[row[5]]:
                reported.remove(np.array(row, np.float32).tolist())
        tracked = f.track_ids[f.track_ids >= 0]
        assert len(set(tracked)) == len(tracked) and list(f.scores) == sorted(f.scores, reverse=True)


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("interval", [1 / 60, 0.2, 1, 2, 10])
def test_an_object_keeps_its_id_through_two_missed_frames_at_any_rate_and_with_jitter(interval, is_live):
    times = interval * (np.arange(12) + np.random.default_rng(0).uniform(0, 0.4, 12))
    detections = format_ids(run_tracker(create_rows([0.9] * 5 + [0, 0] + [0.9] * 5), is_live, times=times))
    assert detections[1:5] + detections[7:] == "1" * 9


def test_in_a_time_lapse_an_object_that_is_in_one_frame_gets_a_track():
    assert format_ids(run_tracker(create_rows([0, 0, 0.9, 0]), times=[0, 10, 20, 30])) == "..1."


@pytest.mark.parametrize("rate", [5, 25, 60])
def test_an_object_that_moves_more_than_its_width_in_a_frame_keeps_one_id(rate):
    assert format_ids(run_tracker(create_rows([0.9] * 12, speed=50), times=np.arange(12) / rate)) == "1" * 12


def test_a_gap_is_filled_along_the_objects_path():
    assert run_tracker(create_rows([0.9] * 5 + [0] * 4 + [0.9]))[7].xyxy[0] == pytest.approx(get_box(7))


def test_a_rider_and_the_motorcycle_under_them_each_have_a_track():
    frames = [[[20 + i, 20, 60 + i, 100, 0.9, 0], [20 + i, 40, 60 + i, 105, 0.88, 1]] for i in range(9)]
    assert {(*f.track_ids, *f.labels) for f in run_tracker(frames)} == {(1, 2, "car", "truck")}


def test_an_object_that_is_taken_for_two_classes_has_one_track():
    detections = run_tracker([[[*get_box(i), 0.9, i == 3], [*get_box(i), 0.6, i != 3]] for i in range(9)])
    assert format_ids(detections) == "1?" * 9


def test_a_box_round_a_part_of_a_tracked_object_starts_no_track():
    assert format_ids(run_tracker([[[0, 0, 40, 80, 0.9, 0], [0, 0, 40, 50, 0.8, 0]]] * 5)) == "1?" * 5


def test_a_low_score_box_inside_a_tracked_object_starts_no_track_but_a_high_score_one_does():
    for score, expected in ((0.6, "1?"), (0.8, "12")):
        assert format_ids(run_tracker([[[0, 0, 90, 90, 0.9, 0], [0, 0, 30, 30, score, 0]]] * 9)) == expected * 9


def test_in_a_crowd_a_steady_object_that_vanishes_does_not_pass_its_id_to_a_new_object():
    leaving, staying, arriving = ([left, 0, left + 40, 40, 0.9, 0] for left in (0, 90, 45))
    assert format_ids(run_tracker([[leaving, staying]] * 30 + [[staying, arriving]] * 30)[-1:]) == "23"


def test_another_kind_of_object_does_not_inherit_a_track():
    assert (
        format_ids(run_tracker([[[0, 0, 80, 40, 0.9, 0]]] * 5 + [[[40, 0, 70, 60, 0.9, 1]]] * 9)) == "1" * 5 + "2" * 9
    )


def draw_boxes(*boxes_and_colours, background=GREY):
    rgb = background.copy()
    for (left, top, right, bottom), colour in boxes_and_colours:
        rgb[top:bottom, left:right] = colour
    return rgb


def test_two_objects_that_change_sides_are_told_apart_by_colour():
    paths = [([10, 20, 50, 60], [52, 20, 92, 60])] * 2 + [([52, 36, 92, 76], [10, 36, 50, 76])] * 2
    images = [draw_boxes((red, (200, 40, 40)), (blue, (40, 40, 200))) for red, blue in paths]
    frames = [[[*red, 0.9, 0], [*blue, 0.8, 0]] for red, blue in paths]
    assert format_ids(run_tracker(frames, images=images, times=np.arange(4) / 2)) == "12" * 4


def test_an_object_keeps_its_id_when_a_lamp_lights_it():
    images = [draw_boxes((get_box(i), 20 if i < 5 else 250)) for i in range(10)]
    assert format_ids(run_tracker(create_rows([0.9] * 10), images=images)) == "1" * 10


@pytest.mark.parametrize(("colour", "expected"), [((200, 40, 40), "1"), ((40, 40, 200), "2")])
def test_an_object_that_was_hidden_for_three_seconds_gets_its_id_back_but_another_object_does_not(colour, expected):
    images = [draw_boxes((get_box(i, speed=8), (200, 40, 40) if i < 6 else colour)) for i in range(27)]
    detections = run_tracker(
        create_rows([0.9] * 6 + [0] * 15 + [0.9] * 6, speed=8), images=images, times=np.arange(27) / 5
    )
    assert format_ids(detections) == "1" * 6 + "." * 15 + expected * 6


def test_a_track_that_is_weak_for_eight_seconds_and_sometimes_missed_keeps_its_id():
    detections = run_tracker(create_rows([0.9] * 5 + [0.3, 0.3, 0, 0.3] * 20 + [0.9] * 5), times=np.arange(90) / 10)
    assert set(format_ids(detections)) == {"1", "."}


def generate_scene(seed):
    return np.random.default_rng(seed).integers(60, 140, (6, 16, 1), np.uint8).repeat(30, 0).repeat(40, 1).repeat(3, 2)


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize(
    "video",
    [
        pytest.param(
            {"images": [draw_boxes((get_box(0), 250), background=generate_scene(i // 6)) for i in range(12)]},
            id="cut",
        ),
        pytest.param({"images": [GREY] * 6 + [GREY[:, :320].copy()] * 6}, id="another-size"),
        pytest.param({"times": [i / 25 + 60 * (i // 6) for i in range(12)]}, id="camera-lost"),
    ],
)
def test_a_scene_change_ends_all_tracks(video, is_live):
    detections = run_tracker(create_rows([0.9] * 12, speed=0), is_live, **video)
    assert format_ids(detections) == ("?11111?22222" if is_live else "111111222222")


@pytest.mark.parametrize("level", [0, 255])
@pytest.mark.parametrize(("next_scene", "expected"), [(0, "1"), (1, "2")])
def test_a_blank_frame_ends_no_track_and_hides_no_scene_change(level, next_scene, expected):
    before, after = (draw_boxes((get_box(0), 250), background=generate_scene(seed)) for seed in (0, next_scene))
    images = [before] * 6 + [np.full_like(before, level)] + [after] * 6
    detections = run_tracker(create_rows([0.9] * 6 + [0] + [0.9] * 6, speed=0), images=images)
    assert (format_ids(detections[:6]), format_ids(detections[7:])) == ("1" * 6, expected * 6)


def test_a_small_object_keeps_its_id_while_the_camera_shakes():
    shifts = [0, 0, 12, -4, 10, -8, 6, -10, 4, 0]
    wide = draw_boxes(([300, 80, 306, 100], 250), background=generate_scene(0))
    frames = [[[300 + shift, 80, 306 + shift, 100, 0.9, 0]] for shift in shifts]
    assert format_ids(run_tracker(frames, images=[np.roll(wide, shift, axis=1) for shift in shifts])) == "1" * 10


def test_boxes_carried_over_skipped_frames_keep_their_id_but_confirm_no_track():
    skipped = set(range(40)) - {0, 25}
    assert format_ids(run_tracker(create_rows([0.9] * 25 + [0] * 15, speed=0), skipped=skipped)) == "?" * 25 + "." * 15
    assert format_ids(run_tracker(create_rows([0.9] * 40, speed=0), skipped=skipped - {1})) == "1" * 40


def test_a_file_waits_for_a_bounded_number_of_frames_and_a_stream_for_none():
    for is_live, delay in ((False, LOOK_AHEAD_FRAMES), (True, 0)):
        source = generate_results(create_rows([0.9] * 40))
        next(Tracking().after(source, create_context(is_live)))
        assert next(source)[0].index == delay + 1


def test_a_one_frame_gif_gives_the_boxes_that_it_gives_without_tracking(blob_model, tmp_path):
    Image.fromarray(create_image()).save(gif := tmp_path / "a.gif")
    ((_, plain),), ((_, tracked),) = (Detector(blob_model).video(gif, track=track) for track in (False, True))
    assert len(plain) == 1 and tracked.to_json() == [plain.to_json()[0] | {"track": None}]


def test_each_visit_is_one_track_and_one_event(blob_model, tmp_path):
    def render_frame(i):
        return create_image(box=get_box(i % 50) if i < 20 or i >= 200 else (0, 0, 0, 0))

    clip = write_video(tmp_path / "gate.mp4", count=220, get_frame=render_frame)
    run_detection(Detector(blob_model), [str(clip)], output_directory := tmp_path / "out", track=True)
    tracks = [d["track"] for line in read_jsonl(output_directory / "detections.jsonl") for d in line["detections"]]
    assert tracks == [1] * 20 + [2] * 20
    with (output_directory / "events.csv").open(encoding="utf-8-sig") as table:
        times = [(float(row["first_time"]), float(row["last_time"])) for row in csv.DictReader(table)]
    assert times == [(0, 0.76), (8, 8.76)]


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_frames_that_were_waiting_come_out_before_an_error(error):
    def generate_then_fail():
        yield from generate_results(create_rows([0.9] * 5))
        raise error

    found = []
    with pytest.raises(error):
        for _, detections in Tracking().after(generate_then_fail(), create_context(False)):
            found.append(detections)
    assert format_ids(found) == "11111"


def test_moving_light_is_not_camera_motion():
    texture = np.random.default_rng(0).uniform(0.85, 1.15, (45, 80, 1)).repeat(4, 0).repeat(4, 1)
    columns = np.arange(320)[:, None]
    rows = np.arange(180)[:, None, None]
    beams = [np.exp(-(((columns - center) / 40) ** 2) - ((rows - 90) / 40) ** 2) for center in (140, 170)]
    before, after = ((texture * (10 + 200 * beam)).repeat(3, 2).astype(np.uint8) for beam in beams)
    assert estimate_camera_motion(before, after) == pytest.approx(np.eye(2, 3), abs=0.5)
    assert estimate_camera_motion(before, np.roll(before, 8, axis=1))[0, 2] == pytest.approx(8, abs=0.5)
