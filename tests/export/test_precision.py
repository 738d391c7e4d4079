import re
import shutil

import numpy as np
import onnx
import pytest
from commands import read_json

from export import verification
from export.checks.agreement import detect_all
from export.checks.latency import check_latency
from export.checks.tensorrt_fit import check_tensorrt_fit
from export.precision import sensitivity
from export.precision.int8 import calibrate_activations
from export.reference import ReferenceData
from export.verification import verify_model
from pipeline.export import export
from serve import Detector, LowsightError
from serve.base.files import compute_sha256
from serve.model.card import ModelCard
from serve.runtimes import Graph, list_available_runtimes, open_runtime, openvino_runtime
from serve.runtimes.loading import LoadedModel
from train.sample import VIDEO_SEEDS, render_scene

FRAME = render_scene(VIDEO_SEEDS["night"], 0)[0]


@pytest.fixture(scope="module")
def int8_directory(quickstart, tmp_path_factory, limit_size_classes):
    """The default for CPUs, and INT8 for GPUs too. Calibrated on the run's own dataset, since none is named."""
    with pytest.MonkeyPatch.context() as patch:
        limit_size_classes(patch)
        export(str(quickstart[0] / "run"), output_directory := tmp_path_factory.mktemp("int8"), gpu_precision="int8")
    return output_directory


def test_int8_passes_validation_on_both_devices_and_matches_fp32(int8_directory, quickstart):
    report = read_json(int8_directory / "verify.json")
    assert set(report["accuracy"]["files"]) == set(report["graph"]["files"]) - {"model.onnx"} != set()
    for result in report["accuracy"]["files"].values():
        assert result["kept"] >= 0.98 and result["map50"] >= result["fp32_map50"] - 0.01
        assert {"original", "night", "fog", "rescaled"} <= set(result["conditions"])
    assert "Q/DQ pairs are symmetric" in report["tensorrt_fit"]["summary"]
    assert sorted(Detector(int8_directory)(FRAME).labels) == sorted(Detector(quickstart[0] / "model")(FRAME).labels)


def test_int8_is_the_default_where_it_passes(int8_directory):
    assert ModelCard.load(int8_directory).precision == "int8"
    assert read_json(int8_directory / "verify.json")["choices"] == {"cpu": {"precision": "int8", "passed_over": {}}}


def test_baselines_are_under_15_percent_of_the_graph_size(int8_directory):
    graphs, baselines = (
        [file.stat().st_size for file in int8_directory.glob(name)] for name in ("*.onnx", "*/baseline*")
    )
    assert len(graphs) == len(baselines) == 3 and sum(baselines) < 0.15 * sum(graphs)


def test_first_six_convolutions_stay_in_float(int8_directory):
    for name in ("model.int8.onnx", "model.int8-cpu.onnx"):
        nodes = onnx.load(int8_directory / name).graph.node
        producers = {output: node.op_type for node in nodes for output in node.output}
        is_quantized = [producers.get(node.input[0]) == "DequantizeLinear" for node in nodes if node.op_type == "Conv"]
        assert is_quantized.index(True) == 6


def test_verify_fails_a_graph_that_moves_its_boxes(int8_directory, tmp_path):
    directory = shutil.copytree(int8_directory, tmp_path / "model")
    card = ModelCard.load(int8_directory)
    model = onnx.load(file := directory / card.graphs["cpu"])
    for bias in (t for t in model.graph.initializer if re.search(r"cv2\.\d\.2\.bias", t.name)):
        values = onnx.numpy_helper.to_array(bias).copy()
        values[:16] += np.arange(16) * 2  # The left edge's distance, as a choice of 16 bins.
        bias.CopyFrom(onnx.numpy_helper.from_array(values, bias.name))
    onnx.save(model, file)
    card = card.model_copy(update={"files": card.files | {file.name: compute_sha256(file)}})
    checks = verify_model(directory, card, ["openvino"]).checks
    assert checks["precision"].failed and checks["graph"].passed and checks["parity"].passed


def test_cpu_graph_fails_the_tensorrt_check(int8_directory):
    faults = check_tensorrt_fit(int8_directory / "model.int8-cpu.onnx").figures["faults"]
    assert any("not symmetric INT8" in fault for fault in faults)


def test_compiling_for_each_size_as_on_amx_gives_the_same_boxes(int8_directory, monkeypatch):
    frame = ReferenceData.load(int8_directory).inputs[0]
    conf = ModelCard.load(int8_directory).thresholds.conf
    runtime = Detector(int8_directory, runtime="openvino").runtime
    expected = runtime.session(None, 1)(frame, conf)
    monkeypatch.setattr(openvino_runtime, "_has_amx", lambda: True)
    actual = runtime.session(None, 1)(frame, conf / 2)
    # Before NMS, where rounding cannot change which of two boxes with nearly equal scores is kept.
    nearest = abs(expected[:, None, :4] - actual[:, :4]).max(axis=2).argmin(axis=1)
    assert len(expected) and actual[nearest, :4] == pytest.approx(expected[:, :4], abs=0.6)


def test_the_block_with_a_saturating_range_ranks_first(int8_directory, tmp_path):
    fp32_model = onnx.load(int8_directory / "model.onnx")
    card = ModelCard.load(int8_directory)
    frames = ReferenceData.load(int8_directory).inputs[:2]
    statistics = calibrate_activations(fp32_model, frames, "cpu")
    statistics["/model.2/cv2/act/Mul_output_0"].maximum = 0.01

    def detect_with_graph(model):
        onnx.save(model, tmp_path / "a.onnx")
        runtime = open_runtime(Graph(tmp_path / "a.onnx", card.head, "int8"), "openvino")
        return detect_all(LoadedModel(card, runtime), frames)

    assert sensitivity.rank_by_sensitivity(fp32_model, statistics, "cpu", detect_with_graph)[0] == "/model.3/"


def test_duplicate_box_increases_the_detection_error(quickstart):
    actual = Detector(quickstart[0] / "model")(FRAME)
    assert (
        sensitivity._compute_detection_error(actual[[0, *range(len(actual))]], actual)
        > sensitivity._compute_detection_error(actual, actual) + 0.1
    )


@pytest.mark.skipif("tensorrt" in list_available_runtimes(), reason="TensorRT works here")
def test_tensorrt_export_without_a_gpu_fails_but_leaves_a_usable_fp16_model(quickstart, trained_weights, tmp_path):
    with pytest.raises(LowsightError, match=r"No engine was built.*lowsight verify"):
        export(str(trained_weights), tmp_path, "tensorrt", "fp16", data=quickstart[0] / "videos/fog.mp4")
    fp16_graph = onnx.load(tmp_path / "model.fp16.onnx").graph
    assert {t.data_type for t in fp16_graph.initializer if "dfl" not in t.name and len(t.dims) == 4} == {
        onnx.TensorProto.FLOAT16
    }
    assert fp16_graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    assert sorted(Detector(tmp_path)(FRAME).labels) == sorted(Detector(quickstart[0] / "model")(FRAME).labels)


def test_int8_requires_calibration_data(trained_weights, tmp_path):
    with pytest.raises(LowsightError, match="--data"):
        export(shutil.copy(trained_weights, tmp_path), tmp_path / "model", precision="int8")


@pytest.mark.gpu
@pytest.mark.skipif("tensorrt" not in list_available_runtimes(), reason="no TensorRT")
@pytest.mark.parametrize("top_k", [None, "outside"])
def test_an_int8_engine_passes_every_check(int8_directory, top_k, monkeypatch):
    monkeypatch.setattr(verification, "check_latency", check_latency)
    assert verify_model(int8_directory, ModelCard.load(int8_directory), ["tensorrt"], top_k).usable
