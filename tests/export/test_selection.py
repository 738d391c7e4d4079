"""Automatic precision selection."""

import shutil

import onnx
import pytest
from commands import read_json

from export import model_directory
from export.checks.agreement import SIZE_CLASSES
from export.checks.result import CheckResult
from export.frames import sample_frames
from export.precision import accuracy, quantizer, selection
from export.precision.calibration import CalibrationData
from pipeline.export import export
from serve import LowsightError
from serve.model.card import ModelCard


@pytest.fixture(scope="module")
def frames(quickstart):
    return sample_frames(quickstart[0] / "data/images/val", 192, 30)


@pytest.fixture
def select_precisions(quickstart, tmp_path, monkeypatch, limit_size_classes):
    """Select for both devices, with INT8 conversion stubbed. Return the card and the CPU's rejection reasons."""
    monkeypatch.setattr(quantizer, "to_int8", lambda fp32_model, *_: fp32_model)
    monkeypatch.setattr(selection, "_has_native_fp16", lambda: True)
    monkeypatch.setattr(quantizer, "check_latency", lambda *_: CheckResult("passed", ""))
    limit_size_classes(monkeypatch)
    fp32_model = onnx.load(shutil.copy(quickstart[0] / "model/model.onnx", tmp_path))

    def select_precisions(frames):
        data = CalibrationData(frames, frames)
        requested = {"cpu": "auto", "gpu": "auto"}
        card = ModelCard.load(quickstart[0] / "model")
        selector = selection.PrecisionSelector(quantizer.Quantizer(tmp_path, card, fp32_model, data), requested)
        card = selector.write_graphs()
        selector.log_selection()
        assert {file.name for file in tmp_path.glob("*.onnx")} == {"model.onnx", *card.graphs.values()}
        return card, selector.to_json()["cpu"]["passed_over"]

    return select_precisions


def test_too_few_frames_select_fp32(select_precisions, frames, info_log):
    card, _ = select_precisions(frames[:19])
    assert card.graphs == {"cpu": "model.onnx", "gpu": "model.onnx"}
    assert (
        "Chose FP32 for CPUs" in info_log.text
        and "Skipped INT8 and FP16: validation needs at least 20 frames, got 19" in info_log.text
    )


def test_too_few_detections_select_fp32(select_precisions, frames):
    card, reasons = select_precisions([*frames[:2], *[frames[0]._replace(pixels=frames[0].pixels * 0)] * 20])
    assert card.precision == card.get_precision("gpu") == "fp32" and "too few confident" in reasons["int8"]


def test_empty_size_class_rejects_int8_but_not_fp16(select_precisions, frames, monkeypatch):
    monkeypatch.setattr(accuracy, "SIZE_CLASSES", SIZE_CLASSES)
    card, reasons = select_precisions(frames)
    assert card.precision == card.get_precision("gpu") == "fp16"
    assert "0 of large objects" in reasons["int8"]


def test_int8_that_loses_boxes_falls_back_to_fp16(select_precisions, frames, monkeypatch, info_log):
    def lower_scores(fp32_model, *_):
        model = onnx.load_from_string(fp32_model.SerializeToString())
        for bias in (t for t in model.graph.initializer if "cv3" in t.name and t.name.endswith(".2.bias")):
            bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) - 3, bias.name))
        return model

    monkeypatch.setattr(quantizer, "to_int8", lower_scores)
    monkeypatch.setattr(quantizer, "FLOAT_BLOCK_COUNTS", (0,))
    monkeypatch.setattr(quantizer, "rank_by_sensitivity", lambda *_: [])
    card, reasons = select_precisions(frames)
    assert card.precision == "fp16" and "loses boxes" in reasons["int8"] and "Chose FP16 for CPUs" in info_log.text


def test_a_library_error_during_quantization_does_not_stop_the_export(select_precisions, frames, monkeypatch):
    def raise_library_error(*_):
        raise RuntimeError("unsupported operator")

    monkeypatch.setattr(quantizer, "to_int8", raise_library_error)
    card, reasons = select_precisions(frames)
    assert card.precision == "fp16" and "unsupported operator" in reasons["int8"]


def test_precision_slower_than_fp32_is_rejected(select_precisions, frames, monkeypatch):
    monkeypatch.setattr(quantizer, "check_latency", lambda *_: CheckResult("failed", "", {"ratio": 1.5}))
    card, reasons = select_precisions(frames)
    assert (card.precision, card.get_precision("gpu")) == ("fp32", "fp16") and "1.50×" in reasons["int8"]


def test_precision_that_fails_verification_is_removed(fallback_model):
    report = read_json(fallback_model / "verify.json")
    assert report["passed"] and ModelCard.load(fallback_model).precision == "fp32"
    assert "on onnxruntime: loses boxes" in report["choices"]["cpu"]["passed_over"]["int8"]
    assert list(report["accuracy"]["files"]) == ["model.fp16.onnx"]
    assert not list(fallback_model.rglob("*int8*")) and "int8" not in str(ModelCard.load(fallback_model).files)


@pytest.mark.parametrize(
    ("options", "has_tensorrt", "gpu"),
    [
        (("onnx", "auto", None), True, "auto"),
        (("onnx", "fp32", None), False, "fp32"),
        (("onnx", "int8", None), False, "auto"),
        (("onnx", "int8", None), True, "int8"),
        (("onnx", "int8", "int8"), False, "int8"),
        (("tensorrt", "int8", None), False, "int8"),
        (("openvino", "int8", None), False, None),
        (("openvino", "auto", None), False, "fp32"),
    ],
)
def test_gpu_int8_must_be_requested(monkeypatch, options, has_tensorrt, gpu):
    monkeypatch.setattr(model_directory, "list_available_runtimes", lambda: ["tensorrt"] * has_tensorrt)
    assert model_directory.resolve_precisions(*options).get("gpu") == gpu


def test_empty_dataset_fails_only_explicit_int8(quickstart, tmp_path, monkeypatch):
    run = shutil.copytree(quickstart[0] / "run", tmp_path / "run")
    (tmp_path / "emptied").mkdir()
    (run / "config.yaml").write_text(f"data: [{tmp_path / 'emptied'}]")
    monkeypatch.setattr(model_directory, "write_model_directory", lambda request, _: request)
    assert len(export(run, tmp_path / "model").data.test) == 6
    with pytest.raises(LowsightError, match="emptied"):
        export(run, tmp_path / "model", precision="int8")
