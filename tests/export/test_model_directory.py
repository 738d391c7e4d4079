from dataclasses import replace

import onnx
import pytest
import torch
from commands import read_json

from export import model_directory
from export.yolov10.network import build_baseline, get_class_branch_width
from pipeline.export import export
from serve import Detector, LowsightError
from serve.detections import pairwise_iou
from serve.model.card import HeadResult, Tuning
from serve.runtimes import Graph, open_runtime
from serve.runtimes.loading import LoadedModel
from train.model.checkpoint import load_checkpoint, save_checkpoint
from train.model.ultralytics_api import DetectionModel
from train.sample import VIDEO_SEEDS, render_scene


def get_shape(value):
    return [dimension.dim_value or None for dimension in value.type.tensor_type.shape.dim]


def read_io_shapes(directory):
    graph = onnx.load(directory / "model.onnx").graph
    return get_shape(graph.input[0]), get_shape(graph.output[0])


def has_expected_recall(directory):
    rgb, xyxy, _ = render_scene(VIDEO_SEEDS["fog"], 0)
    return (pairwise_iou(xyxy, Detector(directory)(rgb).xyxy).max(axis=1) > 0.5).mean() >= 0.6


@pytest.mark.parametrize(("head", "output"), [("nms-free", [1, 300, 6]), ("nms", [1, 7, None])])
def test_either_head_finds_the_objects_and_is_checked_on_every_runtime(model_directories, head, output):
    assert read_io_shapes(model_directories[head]) == ([1, 3, None, None], output) and has_expected_recall(
        model_directories[head]
    )
    assert set(read_json(model_directories[head] / "verify.json")["parity"]["runtimes"]) >= {"openvino", "onnxruntime"}
    assert Detector(model_directories[head], runtime="openvino").runtime._sparse_head


@pytest.mark.parametrize(
    ("head", "score", "warns"), [("nms-free", 0.5, True), ("nms-free", 0.6, False), (None, 0.5, False)]
)
def test_weaker_nms_free_head_logs_a_warning(trained_weights, tmp_path, monkeypatch, info_log, head, score, warns):
    monkeypatch.setattr(model_directory, "write_model_directory", lambda *_: None)
    checkpoint = load_checkpoint(trained_weights)
    heads = {"nms": HeadResult(map50=0.6), "nms-free": HeadResult(map50=score)}
    save_checkpoint(replace(checkpoint, tuning=Tuning(imgsz=128, head="nms", heads=heads)), tmp_path / "tuned.pt")
    export(tmp_path / "tuned.pt", tmp_path / "model", precision="fp32", head=head)
    assert ("scored 50.0 mAP50 in this run, and the NMS head 60.0" in info_log.text) == warns


def test_the_directory_names_its_licence_and_says_that_it_holds_frames(model_directories):
    notice = (model_directories["nms"] / "NOTICE.txt").read_text()
    assert "AGPL-3.0" in notice and "reference/frames.npz holds up to 12 of your frames" in notice


def test_a_fixed_shape_in_openvinos_format(trained_weights, tmp_path):
    result = export(trained_weights, str(tmp_path), "openvino", "fp32", imgsz=(128, 192), head="nms-free")
    assert result.card.input.size == (128, 192) and result.verification.checks["parity"].passed
    assert result.verification.to_json() == read_json(tmp_path / "verify.json") and Detector(result).card == result.card
    assert read_io_shapes(tmp_path) == ([1, 3, 128, 192], [1, 300, 6]) and has_expected_recall(tmp_path)
    assert Detector(tmp_path, runtime="openvino").runtime._sparse_head


@pytest.mark.parametrize(
    "invalid_options",
    [{"format": "trt"}, {"precision": "INT4"}, {"head": "free"}, {"imgsz": 300}, {"gpu_precision": "half"}],
)
def test_invalid_keyword_is_rejected_before_export(tmp_path, invalid_options):
    with pytest.raises(LowsightError, match=next(iter(invalid_options))):
        export("missing.pt", out=tmp_path / "model", **invalid_options)


def test_graph_without_a_sparse_head_warns_and_gives_the_same_boxes(model_directories, tmp_path, info_log):
    sparse_detector = Detector(model_directories["nms-free"], runtime="openvino")
    rgb = render_scene(VIDEO_SEEDS["fog"], 0)[0]
    assert "slower" not in info_log.text
    onnx.save(
        onnx.compose.add_prefix(onnx.load(model_directories["nms-free"] / "model.onnx"), "x"), tmp_path / "renamed.onnx"
    )
    dense_detector = Detector(
        LoadedModel(sparse_detector.card, open_runtime(Graph(tmp_path / "renamed.onnx", "nms-free"), "openvino"))
    )
    assert "slower" in info_log.text and dense_detector(rgb).xyxy == pytest.approx(sparse_detector(rgb).xyxy, abs=0.1)


def test_extra_layer_fails_export_and_leaves_no_loadable_model(trained_weights, tmp_path):
    model = load_checkpoint(trained_weights).model
    model.model[-1].one2one_cv2[0].insert(0, torch.nn.Conv2d(64, 64, 1))
    torch.save({"model": model, "train_args": {"imgsz": 128}}, tmp_path / "a.pt")
    with pytest.raises(LowsightError, match="graph check failed"):
        export(str(tmp_path / "a.pt"), tmp_path / "model")
    assert not read_json(tmp_path / "model/verify.json")["graph"]["passed"]
    with pytest.raises(LowsightError, match="failed a check"):
        Detector(tmp_path / "model")


def test_a_conversion_that_scales_scores_fails_parity_alone(trained_weights, tmp_path, monkeypatch):
    write_onnx = model_directory.write_onnx

    def write_faulty_onnx(model, head, size, path):
        write_onnx(model, head, size, path)
        graph = onnx.load(path)
        for bias in (t for t in graph.graph.initializer if "cv3" in t.name and t.name.endswith(".2.bias")):
            bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) - 0.3, bias.name))
        onnx.save(graph, path)

    monkeypatch.setattr(model_directory, "write_onnx", write_faulty_onnx)
    with pytest.raises(LowsightError, match="parity check failed"):
        export(str(trained_weights), tmp_path, precision="fp32")
    assert read_json(tmp_path / "verify.json")["graph"]["passed"]


def test_a_stock_fine_tune_with_cocos_wider_class_branch_matches_the_baseline():
    pretrained = build_baseline("yolov10n", 80, 80)
    tuned = DetectionModel("yolov10n.yaml", nc=3, verbose=False)
    tuned.load(pretrained, verbose=False)
    baseline = build_baseline("yolov10n", 3, get_class_branch_width(tuned))
    shapes = [{name: tensor.shape for name, tensor in model.state_dict().items()} for model in (tuned, baseline)]
    assert get_class_branch_width(tuned) == 80 and shapes[0] == shapes[1]
