"""`search` gives the events of `detect --track` where sparse samples alone would not."""

import numpy as np
import pytest
from media import write_video
from patch_model import create_patch_detector
from PIL import Image
from visits import BACKGROUND, SIZE_WH, assert_event_times, write_visits

from pipeline.search import search
from serve import Detections, Detector
from serve.apps.detect.job import run_detection
from serve.apps.search import segments


@pytest.mark.parametrize("x264_params", ["open-gop=0", "open-gop=1", "intra-refresh=1"])
def test_crossing_objects_have_identical_events_across_segments(blob_model, tmp_path, monkeypatch, x264_params):
    def render_frame(index):
        rgb = np.minimum(BACKGROUND, 110)
        for row, (start, stop, speed) in enumerate([(3, 68, 7), (11, 77, -9), (26, 53, 5)]):
            if start <= index < stop:
                left = abs((speed * index) % 260 - 130)
                rgb[10 + 25 * row : 32 + 25 * row, left : left + 22] = 255
        return rgb

    detector = create_patch_detector(blob_model)
    monkeypatch.setattr("pipeline.search.load_model", lambda *_: detector.model)
    monkeypatch.setattr(segments, "MAX_SEGMENT_SECONDS", 2)
    options = {"g": "20", "sc_threshold": "0", "x264-params": x264_params}
    video = write_video(tmp_path / "a.mp4", size_wh=SIZE_WH, rate=10, count=80, get_frame=render_frame, options=options)
    expected = run_detection(detector, [str(video)], tmp_path / "detect", False, track=True).events
    events = search(blob_model, video, tmp_path / "search").events
    assert len(expected) >= 3
    assert [(event.first_time, event.last_time) for event in events] == [
        (event.first_time, event.last_time) for event in expected
    ]
    assert all(np.asarray(Image.open(tmp_path / "search" / event.snapshot)).max() > 240 for event in events)


def test_dropouts_at_the_once_a_second_samples_do_not_shorten_an_event(blob_model, tmp_path, monkeypatch):
    def detect(self, image, original=Detector.detect, **options):
        return Detections.empty() if image.time % 1 > 0.7 else original(self, image, **options)

    monkeypatch.setattr(Detector, "detect", detect)
    video = write_visits(tmp_path / "a.mp4", 10, [(2.1, 5.7)], 2, speed=0, options={"bf": "0"})
    assert_event_times(search(blob_model, video, tmp_path / "out").events, [(2.1, 5.7)], tolerance=0.4)


def test_low_contrast_object_in_noise_is_found(blob_model, tmp_path, monkeypatch):
    def render_frame(index):
        luma = np.random.default_rng(index).normal(20, 2, (96, 160, 1))
        luma[30:70, 20:40] += 5 * (14 <= index < 22)
        return luma.repeat(3, axis=2).astype(np.uint8)

    def detect(self, image, **options):
        detections = Detections(np.float32([[20, 30, 40, 70]]), np.float32([0.9]), np.array([0]), ["lamp"])
        return detections if 7 <= image.time < 11 else Detections.empty()

    monkeypatch.setattr(Detector, "detect", detect)
    options = {"g": "4", "crf": "10"}
    video = write_video(tmp_path / "a.mp4", size_wh=SIZE_WH, rate=2, count=30, get_frame=render_frame, options=options)
    assert_event_times(search(blob_model, video, tmp_path / "out").events, [(7, 10.5)])
