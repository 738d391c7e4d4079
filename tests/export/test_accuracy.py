"""Frame sampling, and the accuracy check for reduced precisions."""

from dataclasses import replace

import numpy as np
import pytest
from media import write_video
from PIL import Image

from export.frames import sample_frames
from export.precision.accuracy import AccuracyCheck
from export.precision.calibration import CalibrationData, GroundTruth, underexpose
from serve import Detector
from serve.media.video.clip import generate_pan_frames, write_clip
from serve.media.video.reader import VideoReader
from train.degradations import degrade

DEGRADATIONS = {"dark": underexpose, "fog": lambda image, seed: degrade(image, "fog", seed=seed)}


@pytest.fixture(scope="module")
def fp32(quickstart):
    return Detector(quickstart[0] / "model", runtime="openvino").model


@pytest.fixture(scope="module")
def frames(quickstart):
    return sample_frames(quickstart[0] / "data/images/val", 192, 12)


def test_calibration_spans_near_darkness_to_the_brightest_frame(fp32, frames):
    inputs = CalibrationData(frames * 10, [], DEGRADATIONS).create_calibration_inputs(fp32)
    assert sum(pixels[40:-40, 40:-40].mean() < 15 for pixels in inputs) >= 8
    brightest = max(frames, key=lambda frame: frame.image[::4, ::4].mean())
    assert any(pixels is brightest.pixels for pixels in inputs)


def test_degradation_in_one_condition_fails(fp32, frames):
    check = AccuracyCheck(fp32, CalibrationData([], frames, DEGRADATIONS))
    expected = check.detect_test_sets(fp32)
    assert not check.compare_detections(expected).failed
    result = check.compare_detections(
        expected | {"fog": [replace(detections, scores=detections.scores / 2) for detections in expected["fog"]]}
    )
    assert result.failed and "on the fog frames" in result.summary


def test_condition_without_fp32_detections_is_reported_and_excluded(fp32, frames):
    check = AccuracyCheck(fp32, CalibrationData([], frames, {"blank": lambda image, _: image * 0 + 114}))
    result = check.compare_detections(check.detect_test_sets(fp32))
    assert (
        "no confident detection in the blank frames" in result.summary and "blank" not in result.figures["conditions"]
    )


@pytest.mark.parametrize(
    ("int8_map50", "passes", "trained_on"), [(0.695, True, 0), (0.695, True, 12), (0.68, False, 0)]
)
def test_map50_may_drop_one_point_and_reports_training_overlap(fp32, frames, int8_map50, passes, trained_on):
    scores = iter([0.7, int8_map50])
    check = AccuracyCheck(
        fp32, CalibrationData([], frames, ground_truth=GroundTruth(lambda _: next(scores), trained_on))
    )
    result = check.compare_detections(check.detect_test_sets(fp32))
    assert result.failed != passes and result.to_json()["map50_frames_trained_on"] == trained_on
    assert ("trained on 12 of 12 test frames" in result.summary) == bool(trained_on)


def test_directory_sampling_includes_videos_and_warns_of_unreadable_files(tmp_path, info_log):
    image = np.full((96, 128, 3), 200, np.uint8)
    Image.fromarray(image).save(tmp_path / "thumbnail.jpg")
    write_clip(tmp_path / "clip.mp4", generate_pan_frames([image], (128, 96), 12))
    for name in ("broken.jpg", "broken.mp4"):
        (tmp_path / name).write_bytes(b"nothing")
    assert len(sample_frames(tmp_path, 128, 9)) == 5
    assert "broken.jpg" in info_log.text and "broken.mp4" in info_log.text


def test_long_video_is_sampled_evenly_by_seeking(tmp_path, monkeypatch):
    def render_frame(index):
        return np.full((64, 64, 3), index // 4, np.uint8)

    video = write_video(
        tmp_path / "a.mp4", size_wh=(64, 64), count=1000, rate=2, options={"g": "10"}, get_frame=render_frame
    )
    monkeypatch.setattr(VideoReader, "__iter__", None)
    levels = [frame.image.mean() for frame in sample_frames(video, 128, 10)]
    assert levels == pytest.approx(np.linspace(12, 237, 10), abs=5)
