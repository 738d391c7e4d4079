import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from media import BOX, create_image, write_video
from PIL import Image

from pipeline.models import load_model
from serve import Detector, LowsightError
from serve.model.letterbox import to_float_nchw
from serve.runtimes import list_available_runtimes

ON_GPU = [
    pytest.param(
        name, marks=[pytest.mark.gpu, pytest.mark.skipif(need not in list_available_runtimes(), reason=f"no {need}")]
    )
    for name, need in (("cuda", "cuda"), ("onnxruntime-tensorrt", "tensorrt"), ("tensorrt", "tensorrt"))
]


@pytest.mark.parametrize("runtime", ["openvino", "onnxruntime", *ON_GPU])
def test_every_runtime_handles_arrays_of_any_size_and_video(blob_model, tmp_path, runtime):
    detector = Detector(load_model(blob_model, runtime))
    assert detector.runtime.name == runtime
    for size_wh in [(320, 180), (640, 640), (161, 321)]:
        assert detector(create_image(size_wh)).xyxy[0] == pytest.approx(BOX, abs=1.5)
    clip = write_video(tmp_path / "a.mp4", count=30, get_frame=lambda i: create_image(box=(4 * i, 20, 4 * i + 40, 60)))
    assert [round(detections.xyxy[0, 0] / 4) for _, detections in detector.video(clip)] == list(range(30))


def test_channels_are_rgb(blob_model):
    detector = Detector(blob_model)
    assert len(detector(create_image() * np.array([1, 0, 0], np.uint8))) == 1
    assert len(detector(create_image() * np.array([0, 0, 1], np.uint8))) == 0


def test_grey_and_sixteen_bit_arrays(blob_model):
    for pixels in (create_image()[..., 0], create_image()[..., 0].astype(np.uint16) + 8000):
        assert Detector(blob_model)(pixels).xyxy.tolist() == [list(BOX)]


@pytest.mark.parametrize(
    "pixels", [create_image() / 255, create_image().transpose(2, 0, 1), create_image()[:0], create_image()[None]]
)
def test_other_arrays_are_refused(blob_model, pixels):
    with pytest.raises(LowsightError, match="Expected uint8"):
        Detector(blob_model)(pixels)


@pytest.mark.parametrize(("runtime", "step"), [("cuda", "onnxruntime-gpu"), ("tensorrt", "install tensorrt")])
def test_a_missing_runtime_is_an_error_and_not_a_fall_back(blob_model, runtime, step):
    if runtime in list_available_runtimes():
        pytest.skip(f"{runtime} works here")
    with pytest.raises(LowsightError, match=step):
        load_model(blob_model, runtime)


def test_io_binding_follows_changes_of_image_and_size(blob_model):
    from serve.runtimes.onnx_runtime import create_io_binding_runner, ort

    infer = create_io_binding_runner(ort.InferenceSession(blob_model / "model.onnx"), "cpu")
    for size_wh, box in [((320, 180), BOX), ((320, 180), (8, 8, 30, 30)), ((128, 128), BOX)]:
        assert infer(to_float_nchw(create_image(size_wh, box)[None]))[0, 0, :4].tolist() == list(box)


def test_the_cache_of_compiled_models_may_be_damaged_or_unwritable(blob_model, tmp_path, monkeypatch):
    monkeypatch.setenv("LOWSIGHT_CACHE", str(tmp_path))
    for damage in (lambda data: data, lambda data: data[:50], lambda data: b""):
        assert Detector(blob_model)(create_image()).xyxy.tolist() == [list(BOX)]
        (blob,) = tmp_path.glob("compiled/*")
        blob.write_bytes(damage(blob.read_bytes()))
    monkeypatch.setenv("LOWSIGHT_CACHE", str(blob))
    assert len(Detector(blob_model)(create_image())) == 1


def set_version(directory):
    card = json.loads((directory / "model.json").read_text())
    (directory / "model.json").write_text(json.dumps(card | {"format_version": 99, "new": 1}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda directory: (directory / "model.onnx").write_bytes((directory / "model.onnx").read_bytes()[:99]),
            "truncated",
        ),
        (lambda directory: (directory / "model.onnx").unlink(), r"model\.onnx is missing"),
        (lambda directory: (directory / "model.json").unlink(), r"has no model\.json"),
        (lambda directory: (directory / "model.json").write_text("{"), "not valid JSON"),
        (set_version, "Upgrade Lowsight"),
        (shutil.rmtree, "no model directory"),
    ],
)
def test_a_damaged_model_directory_gets_a_clear_error(blob_model, tmp_path, damage, message):
    damage(directory := shutil.copytree(blob_model, tmp_path / "model"))
    with pytest.raises(LowsightError, match=message):
        Detector(directory)


def test_running_loads_neither_training_nor_telemetry_code(blob_model):
    program = (
        "import sys, numpy, pipeline.__main__, serve; serve.Detector(sys.argv[1])(numpy.zeros((9, 9), 'uint8'));"
        "print([m for m in ('torch', 'cv2', 'scipy', 'openvino_telemetry', 'openvino') if sys.modules.get(m)])"
    )
    assert subprocess.check_output([sys.executable, "-c", program, blob_model], text=True).strip() == "['openvino']"


def test_lists_and_iterables_of_any_kind_of_image_keep_their_order(blob_model, tmp_path):
    images = [create_image((320, 180 + i % 2 * 20), box=(10 * i, 20, 10 * i + 40, 60)) for i in range(12)]
    Image.fromarray(images[1]).save(tmp_path / "a.png")
    images[1:3] = tmp_path / "a.png", Image.fromarray(images[2]).convert("CMYK")
    detector = Detector(blob_model)
    for results in (detector(images), detector.map(iter(images))):
        assert [detections.xyxy[0, 0] for detections in results] == [10 * i for i in range(12)]
    assert detector([]) == []


def test_a_class_keeps_its_own_threshold_unless_one_is_given(blob_model, tmp_path):
    directory = shutil.copytree(blob_model, tmp_path / "model")
    card = json.loads((directory / "model.json").read_text())
    card |= {"names": ["lamp", "moth"], "thresholds": {"conf": 0.7, "by_class": {"lamp": 0.9}}}
    (directory / "model.json").write_text(json.dumps(card))
    detector = Detector(directory)
    dim = create_image().clip(0, 204)
    assert detector.thresholds.tolist() == pytest.approx([0.9, 0.7])
    assert [len(detections) for detections in detector([dim, create_image()])] == [0, 1]
    assert len(Detector(directory, conf=0.75)(dim)) == 1


def test_only_the_classes_asked_for_are_reported(blob_model, tmp_path):
    directory = shutil.copytree(blob_model, tmp_path / "model")
    card = json.loads((directory / "model.json").read_text())
    (directory / "model.json").write_text(json.dumps(card | {"names": ["person", "car"]}))
    assert [Detector(directory, classes=[text])(create_image()).labels for text in ("cars", "car,people")] == [
        [],
        ["person"],
    ]
