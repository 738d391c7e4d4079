import configparser
import json
import runpy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
from blob_model import write_blob_model
from google.protobuf import text_format

from export.checks.parity import check_parity
from export.deploy.deepstream import write_deepstream
from export.deploy.engine import get_default_top_k
from export.deploy.triton import write_triton
from export.reference import ReferenceData
from export.yolov10.nodes import remove_top_k
from pipeline.deploy import deploy
from serve.model.card import ModelCard
from serve.model.decoding import select_top_anchors
from serve.model.letterbox import to_float_nchw

# From gstnvinfer_property_parser.h in NVIDIA's DeepStream API reference.
NVINFER_KEYS = {
    *("gie-unique-id", "onnx-file", "model-engine-file", "labelfile-path", "num-detected-classes", "network-type"),
    *("network-mode", "batch-size", "infer-dims", "net-scale-factor", "model-color-format", "maintain-aspect-ratio"),
    *("symmetric-padding", "cluster-mode", "parse-bbox-func-name", "custom-lib-path", "process-mode", "interval"),
    "strongly-typed",
}


def run_graph(model, frame):
    from serve.runtimes.onnx_runtime import ort

    return ort.InferenceSession(model.SerializeToString()).run(None, {"images": to_float_nchw(frame[None])})[0][0]


def read_triton_config(repository):
    # Its package would import gRPC.
    schema = runpy.run_path(str(Path(find_spec("tritonclient").origin).parent / "grpc/model_config_pb2.py"))
    return text_format.Parse((repository / "lowsight/config.pbtxt").read_text(), schema["ModelConfig"]())


@pytest.mark.parametrize("target", ["frigate", "triton", "deepstream"])
def test_a_deployed_model_names_its_licence_and_holds_no_frames(blob_model, tmp_path, target):
    deploy(blob_model, target, tmp_path)
    notice = (tmp_path / "NOTICE.txt").read_text()
    assert "AGPL-3.0" in notice and "frames" not in notice
    assert not list(tmp_path.rglob("*.npz"))


@pytest.mark.parametrize(("precision", "expected"), [("fp16", []), ("int8", [("tensorrt", "INT8")])])
def test_triton_runs_an_int8_graph_on_tensorrt(tmp_path, precision, expected):
    card = ModelCard.load(write_blob_model(tmp_path))
    graph_file = (tmp_path / "model.onnx").rename(tmp_path / f"model.{precision}.onnx")
    write_triton(tmp_path, card.model_copy(update={"graphs": {"gpu": graph_file.name}}), tmp_path / "out")
    accelerators = read_triton_config(tmp_path / "out").optimization.execution_accelerators.gpu_execution_accelerator
    assert [(accelerator.name, accelerator.parameters["precision_mode"]) for accelerator in accelerators] == expected


def test_deepstream_builds_a_strongly_typed_network(blob_model, tmp_path):
    deploy(blob_model, "deepstream", tmp_path)
    config = configparser.ConfigParser()
    config.read(tmp_path / "config_infer_primary.txt")
    assert config["property"]["strongly-typed"] == "1"


def test_triton_schema_parses_the_config(tmp_path):
    name = 'a "quoted" \\ лампа'
    deploy(write_blob_model(tmp_path, name), "triton", tmp_path / "out")
    config = read_triton_config(tmp_path / "out")
    assert (config.input[0].dims, config.output[0].dims) == ([1, 3, -1, -1], [1, 300, 6])
    assert json.loads(config.parameters["names"].string_value) == [name]
    assert (tmp_path / "out" / config.name / "1/model.onnx").read_bytes() == (tmp_path / "model.onnx").read_bytes()


def test_deepstream_gets_rows_that_match_pytorch_from_either_head(model_directories, tmp_path):
    for head, directory in model_directories.items():
        deploy(directory, "deepstream", output_directory := tmp_path / head)
        (config := configparser.ConfigParser()).read(output_directory / "config_infer_primary.txt")
        assert set(config["property"]) <= NVINFER_KEYS and config["property"]["infer-dims"] == "3;128;192"
        assert (output_directory / config["property"]["labelfile-path"]).read_text().split() == [
            "car",
            "person",
            "fish",
        ]
        reference = ReferenceData.load(directory)
        rows = run_graph(onnx.load(output_directory / config["property"]["onnx-file"]), reference.inputs[0])
        assert rows[rows[:, 4].argmax()] == pytest.approx(reference.rows[0][0], abs=0.01)


def test_deepstream_int8_graph_has_no_top_k_and_uses_the_fp16_engine_name(model_directories, tmp_path):
    directory = model_directories["nms-free"]
    (tmp_path / "model.int8.onnx").symlink_to(directory / "model.onnx")
    card = ModelCard.load(directory).model_copy(update={"graphs": {"gpu": "model.int8.onnx"}})
    write_deepstream(tmp_path, card, tmp_path)
    (config := configparser.ConfigParser()).read(tmp_path / "config_infer_primary.txt")
    assert config["property"]["network-mode"] == "2"
    assert config["property"]["model-engine-file"] == "model.onnx_b1_gpu0_fp16.engine"
    model = onnx.load(tmp_path / "model.onnx")
    reference = ReferenceData.load(directory)
    assert not {"TopK", "Mod"} & {node.op_type for node in model.graph.node}
    rows = run_graph(model, reference.inputs[0])
    assert rows[np.argsort(-rows[:, 4])[:3]] == pytest.approx(reference.rows[0][:3], abs=0.01)


def test_top_k_outside_the_graph_gives_the_same_detections(model_directories):
    reference = ReferenceData.load(model_directories["nms-free"])
    truncated_model = remove_top_k(onnx.load(model_directories["nms-free"] / "model.onnx"), "x")
    assert not {"TopK", "Mod"} & {node.op_type for node in truncated_model.graph.node}
    actual = [select_top_anchors(run_graph(truncated_model, frame), "nms-free", 0) for frame in reference.inputs]
    assert check_parity(actual, reference.rows).passed and np.shape(actual) == np.shape(reference.rows)


@pytest.mark.parametrize(
    ("precision", "version", "expected"),
    [("int8", (10, 3), "outside"), ("fp16", (10, 3), "inside"), ("int8", (10, 13), "inside")],
)
def test_default_top_k_location(blob_model, precision, version, expected):
    graphs = {"cpu": "model.int8-cpu.onnx", "gpu": f"model.{precision}.onnx"}
    card = ModelCard.load(blob_model).model_copy(update={"precision": "int8", "graphs": graphs})
    assert get_default_top_k(card, version) == expected
