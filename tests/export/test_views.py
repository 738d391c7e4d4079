"""Calibration and validation across object sizes, on footage that shows only small objects."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from export.checks.agreement import MIN_DETECTIONS, SIZE_CLASSES, classify_sizes, detect_all
from export.frames import LetterboxedFrame
from export.precision import calibration
from export.precision.accuracy import AccuracyCheck
from export.precision.calibration import CalibrationData
from export.precision.views import create_views
from serve import Detector
from serve.model.letterbox import Letterbox

INPUT_SIZE = 320


def create_frame(left):
    pixels = np.zeros((192, 320, 3), np.uint8)
    pixels[80:110, left : left + 20, 0] = 255
    return LetterboxedFrame(Letterbox.fit((320, 192), INPUT_SIZE), pixels)


FRAMES = [create_frame(left) for left in range(100, 100 + MIN_DETECTIONS)]


@pytest.fixture(scope="module")
def fp32(blob_model):
    return Detector(blob_model, runtime="openvino").model


def detect_boxes(model, images):
    return np.concatenate([detections.xyxy for detections in detect_all(model, images)])


def test_views_vary_in_size_position_and_brightness(fp32):
    images = [view.pixels for view in create_views(fp32, FRAMES, 20)]
    boxes = detect_boxes(fp32, images)
    assert classify_sizes(boxes, INPUT_SIZE).tolist() == [name for name in SIZE_CLASSES for _ in range(20)]
    assert (np.ptp(boxes[:, :2], axis=0) > INPUT_SIZE / 2).all()
    assert len({image.max() for image in images}) > 1


def test_calibration_includes_large_objects(fp32):
    boxes = detect_boxes(fp32, CalibrationData(FRAMES, []).create_calibration_inputs(fp32))
    assert set(classify_sizes(boxes, INPUT_SIZE)) == set(SIZE_CLASSES)


def test_a_model_that_loses_only_large_objects_fails(fp32):
    check = AccuracyCheck(fp32, CalibrationData([], FRAMES))
    expected = check.detect_test_sets(fp32)
    assert check.compare_detections(expected).passed
    candidate = {
        name: [detections[classify_sizes(detections.xyxy, INPUT_SIZE) != "large"] for detections in results]
        for name, results in expected.items()
    }
    result = check.compare_detections(candidate)
    assert result.failed and "loses large boxes" in result.summary


def test_empty_size_class_passes_only_in_fp16(fp32, monkeypatch):
    monkeypatch.setattr(calibration, "create_views", lambda *_: [])
    check = AccuracyCheck(fp32, CalibrationData([], FRAMES))
    detections = check.detect_test_sets(fp32)
    result = check.compare_detections(detections, "int8")
    assert result.status == "unclear" and "0 of large objects" in result.summary
    assert check.compare_detections(detections, "fp16").passed


def test_a_few_large_detections_do_not_rule_out_fp16(fp32, monkeypatch):
    monkeypatch.setattr(calibration, "MIN_DETECTIONS", 3)
    check = AccuracyCheck(fp32, CalibrationData([], FRAMES))
    assert "3 of large objects" in check.describe_sample_shortfall("int8")
    assert check.describe_sample_shortfall("fp16") is None


def test_low_recall_in_a_condition_with_few_detections_does_not_pass(fp32, monkeypatch):
    monkeypatch.setattr(calibration, "TEST_COPIES", 2)
    check = AccuracyCheck(fp32, CalibrationData([], FRAMES, {"fog": lambda image, _: image}))
    expected = check.detect_test_sets(fp32)
    assert check.compare_detections(expected).passed
    first, second = expected["fog"]
    result = check.compare_detections(expected | {"fog": [first, second[:0]]})
    assert result.status == "unclear" and "on the fog frames, keeps 50.0%" in result.summary


@pytest.mark.parametrize(("score", "factor", "fault"), [(0.9, 0.94, "shifts scores"), (0.701, 0.99, "displays")])
def test_small_score_shift_in_one_condition_fails(fp32, score, factor, fault):
    check = AccuracyCheck(fp32, CalibrationData([], FRAMES, {"night": lambda image, _: image}))
    expected = check._expected
    for detections in expected["night"][::2]:
        detections.scores[:] = score
    assert check.compare_detections(expected).passed
    night = [replace(detections, scores=detections.scores * factor) for detections in expected["night"]]
    result = check.compare_detections(expected | {"night": night})
    assert result.failed and f"on the night frames, {fault}" in result.summary


def test_reference_frames_include_large_objects_and_no_photos(fp32):
    photo = create_frame(10)
    photo.pixels[..., 2] = 200
    images = AccuracyCheck(fp32, CalibrationData([], FRAMES, test_photos=[photo])).select_reference_frames()
    assert "large" in classify_sizes(detect_boxes(fp32, images), INPUT_SIZE)
    assert len(images) <= 12
    assert max(image[..., 2].max() for image in images) < 150


@pytest.mark.parametrize(("frame_count", "expected"), [(1, []), (8, [2, 3, 6, 7])])
def test_footage_is_split_into_disjoint_segments(tmp_path, frame_count, expected):
    for index in range(frame_count):
        Image.new("RGB", (128, 128), (index, index, index)).save(tmp_path / f"{index}.png")
    data = CalibrationData.from_footage(tmp_path, 128, {})
    assert [frame.pixels.max() for frame in data.calibration] == expected
    assert [frame.pixels.max() for frame in data.test] == [i for i in range(frame_count) if i not in expected]
