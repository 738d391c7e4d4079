"""Recall and cost of `search`, by codec and container."""

import subprocess
from collections import Counter

import av
import numpy as np
import pytest
from media import decode_video, write_video
from PIL import Image
from visits import BACKGROUND, RATE, SIZE_WH, assert_event_times, write_visits

from pipeline.search import search
from serve.apps.detect.job import run_detection
from serve.apps.search import segments
from serve.apps.search.decoding import PacketDecoder
from serve.detections import Detections
from serve.inference.detector import Detector

# Between two keyframes, across one, and at the very end.
VISITS = [(3.3, 6.3), (18.4, 21.4), (32, 35)]


@pytest.fixture
def call_counts(monkeypatch):
    """Counts the packets that are decoded and the runs of the model."""
    counts = Counter()

    def count_calls(name, function):
        return lambda *arguments, **keywords: counts.update([name]) or function(*arguments, **keywords)

    monkeypatch.setattr(PacketDecoder, "_copy_packet", count_calls("decoded", PacketDecoder._copy_packet))
    monkeypatch.setattr(Detector, "detect", count_calls("detected", Detector.detect))
    return counts


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("every-second.mp4", {"keyframes": 1}),
        ("every-2-seconds.mkv", {"keyframes": 2}),
        ("standing.mp4", {"speed": 0}),
        ("one-keyframe.ts", {"keyframes": 100}),
        ("no-b-frames.flv", {"keyframes": 4, "options": {"bf": "0"}}),
        ("open-groups.mp4", {"keyframes": 5, "options": {"x264-params": "open-gop=1"}}),
        ("intra-refresh.mp4", {"keyframes": 2, "options": {"x264-params": "intra-refresh=1"}}),
        ("shuffled.avi", {}),
        ("raw.h264", {"rate": 25}),
        ("hevc.mp4", {"codec": "libx265", "options": {"x265-params": "log-level=none", "preset": "ultrafast"}}),
        ("mpeg4.avi", {"codec": "mpeg4"}),
        ("mjpeg.avi", {"codec": "mjpeg", "pix_fmt": "yuvj420p"}),
        ("slow.mp4", {"rate": 2}),
    ],
)
def test_visits_of_three_seconds_are_found_and_play_in_their_clips(blob_model, tmp_path, name, encoding):
    events = search(blob_model, write_visits(tmp_path / name, 35, VISITS, **encoding), tmp_path / "out").events
    assert_event_times(events, VISITS)
    for event in events:
        assert np.asarray(Image.open(tmp_path / "out" / event.snapshot)).max() > 240
        visible_times = [time for time, rgb in decode_video(tmp_path / "out" / event.recording) if rgb.max() > 200]
        assert any(abs(time - event.recording_time) < 0.25 for time in visible_times)
        assert max(visible_times) - event.recording_time >= event.last_time - event.first_time - 0.25


@pytest.mark.parametrize(
    ("keyframes", "clock", "max_fraction"), [(1, False, 0.1), (10, False, 0.15), (2, True, 0.25), (5, True, 0.3)]
)
def test_only_a_visits_surroundings_are_decoded(blob_model, tmp_path, call_counts, keyframes, clock, max_fraction):
    video = write_visits(tmp_path / "gate.mp4", 100, [(41, 44)], keyframes, rate=25, clock=clock)
    assert_event_times(search(blob_model, video, tmp_path / "out").events, [(41, 44)])
    assert call_counts["decoded"] < max_fraction * 2500 and call_counts["detected"] < 30


def test_a_visit_is_one_event_wherever_the_segments_are_split(blob_model, tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "MAX_SEGMENT_SECONDS", 10)
    # Across a cut, starting just before one, hidden at one, and across two.
    in_view = [(8, 12), (19.8, 23), (36, 39), (41, 44), (55, 75)]
    events = search(blob_model, write_visits(tmp_path / "a.mp4", 80, in_view, 2, speed=1), tmp_path / "out").events
    assert_event_times(events, [(8, 12), (19.8, 23), (36, 44), (55, 75)])


def test_nothing_is_lost_at_a_segment_boundary_with_intra_refresh(blob_model, tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "MAX_SEGMENT_SECONDS", 10)
    options = {"x264-params": "intra-refresh=1"}
    visits = [(10.5, 13.5), (20.2, 23.2), (31, 34)]
    video = write_visits(tmp_path / "a.mp4", 45, visits, options=options)
    assert_event_times(search(blob_model, video, tmp_path / "out").events, visits)


def test_an_object_that_is_still_throughout_a_short_clip_is_found(blob_model, tmp_path):
    video = write_visits(tmp_path / "a.mp4", 6, [(0, 6)], speed=0)
    assert_event_times(search(blob_model, video, tmp_path / "out").events, [(0, 6)])


@pytest.mark.parametrize("encoding", [{"rate": 1}, {"options": {"x264-params": "interlaced=1"}}])
def test_a_visit_after_the_last_keyframe_ends_when_the_object_leaves(blob_model, tmp_path, encoding):
    video = write_visits(tmp_path / "a.ts", 10, [(3, 6)], speed=0, **encoding)
    assert_event_times(search(blob_model, video, tmp_path / "out").events, [(3, 6)], tolerance=1)


def test_a_parked_car_is_one_event_and_few_model_runs(blob_model, tmp_path, call_counts):
    video = write_visits(tmp_path / "drive.mp4", 200, [(15, 200)], speed=0)
    (event,) = search(blob_model, video, tmp_path / "out", clip_seconds=30).events
    assert_event_times([event], [(15, 200)])
    assert call_counts["decoded"] < 0.25 * 200 * RATE and call_counts["detected"] < 25
    assert decode_video(tmp_path / "out" / event.recording)[-1][0] < 40


def test_a_parked_car_that_the_model_misses_for_a_while_is_still_one_event(blob_model, tmp_path, monkeypatch):
    def detect(self, image, original=Detector.detect, **keywords):
        return Detections.empty() if 50 < image.time < 110 else original(self, image, **keywords)

    monkeypatch.setattr(Detector, "detect", detect)
    video = write_visits(tmp_path / "drive.mp4", 200, [(0, 140), (160, 200)], speed=0)
    assert_event_times(search(blob_model, video, tmp_path / "out").events, [(0, 140), (160, 200)])


@pytest.mark.parametrize("keyframe_interval", ["5", "7"], ids=["at a keyframe", "between keyframes"])
def test_a_gap_in_the_recording_ends_an_event_as_in_detect(blob_model, tmp_path, keyframe_interval):
    def render_frame(index):
        rgb = BACKGROUND.copy()
        rgb[30:70, 20 + index : 40 + index] = 255
        return rgb

    times = [index / 5 + 3600 * (index >= 20) for index in range(40)]
    options = {"g": keyframe_interval, "bf": "0", "sc_threshold": "0"}
    video = write_video(tmp_path / "gap.mkv", size_wh=SIZE_WH, times=times, get_frame=render_frame, options=options)
    expected = [(0, 3.8), (3604, 3607.8)]
    assert_event_times(search(blob_model, video, tmp_path / "search").events, expected)
    assert_event_times(
        run_detection(Detector(blob_model), [str(video)], tmp_path / "detect", False, track=True).events, expected
    )


def test_a_change_of_resolution_splits_no_event(blob_model, tmp_path):
    rgb = BACKGROUND.copy()
    rgb[30:70, 60:80] = 255
    with (video := tmp_path / "resized.ts").open("wb") as file:
        for size_wh in (SIZE_WH, (80, 64)):
            image = np.asarray(Image.fromarray(rgb).resize(size_wh))
            part = write_video(
                tmp_path / f"{size_wh[0]}.ts", size_wh=size_wh, rate=5, count=15, get_frame=lambda _, image=image: image
            )
            file.write(part.read_bytes())
    assert_event_times(search(blob_model, video, tmp_path / "out", suppress_stationary=False).events, [(0, 6)])


def test_one_dropout_does_not_hide_a_standing_object(blob_model, tmp_path, monkeypatch):
    def detect(self, image, original=Detector.detect, **options):
        return Detections.empty() if image.time == 0 else original(self, image, **options)

    monkeypatch.setattr(Detector, "detect", detect)
    video = write_visits(tmp_path / "a.mp4", 10, [(0, 10)], 2, speed=0)
    assert_event_times(search(blob_model, video, tmp_path / "out").events, [(1, 10)], tolerance=1)


def test_one_frame_in_a_time_lapse_is_a_visit(blob_model, tmp_path):
    frames = [BACKGROUND.copy() for _ in range(12)]
    frames[7][30:70, 20:40] = 255
    times = [10 * number for number in range(12)]
    video = write_video(tmp_path / "trail.mp4", size_wh=SIZE_WH, times=times, get_frame=frames.__getitem__)
    assert_event_times(search(blob_model, video, tmp_path / "out").events, [(70, 70)])


def test_times_run_on_through_joined_recordings(blob_model, tmp_path):
    part = write_visits(tmp_path / "part.ts", 12, [(7, 10)], 4).read_bytes()
    (tmp_path / "joined.ts").write_bytes(2 * part)
    assert_event_times(search(blob_model, tmp_path / "joined.ts", tmp_path / "out").events, [(7, 10), (19, 22)])


def test_a_trimmed_and_rotated_file_is_searched_as_it_plays(blob_model, tmp_path, require_executable):
    whole = write_visits(tmp_path / "whole.mp4", 20, [(1, 3), (12, 15)])
    copy = tmp_path / "phone.mp4"
    trim = ["-display_rotation", "90", "-ss", "5", "-i", whole, "-c", "copy", copy]
    if subprocess.run([require_executable("ffmpeg"), *trim], capture_output=True).returncode:
        trim = [*trim[2:-1], "-metadata:s:v", "rotate=90", copy]  # Before version 6.
        subprocess.run(["ffmpeg", *trim], capture_output=True, check=True)
    (event,) = search(blob_model, copy, tmp_path / "out").events
    assert_event_times([event], [(7, 10)])
    width, height = Image.open(tmp_path / "out" / event.snapshot).size
    with av.open(tmp_path / "out" / event.recording) as clip:
        assert width > height and abs(next(clip.decode()).rotation) == 90
