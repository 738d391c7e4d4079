"""A model repository for Triton Inference Server."""

import json
import shutil
from pathlib import Path

import onnx

from serve.base.files import write_text
from serve.model.card import CARD_FILE, ModelCard
from serve.runtimes.loading import get_onnx_filename

MODEL_NAME = "lowsight"
# Without TensorRT, ONNX Runtime's CUDA provider runs a Q/DQ graph in float.
TENSORRT_INT8_ACCELERATOR = """\
optimization { execution_accelerators { gpu_execution_accelerator {
  name: "tensorrt"
  parameters { key: "precision_mode" value: "INT8" }
} } }"""


def write_triton(directory: Path, card: ModelCard, output_directory: Path) -> None:
    """Write a model repository. It includes model.json, which specifies pre- and postprocessing for clients."""
    source = directory / get_onnx_filename(card, "tensorrt")
    entry_directory = output_directory / MODEL_NAME
    (entry_directory / "1").mkdir(parents=True)
    shutil.copyfile(source, entry_directory / "1" / "model.onnx")
    shutil.copyfile(directory / CARD_FILE, entry_directory / CARD_FILE)
    graph = onnx.load(source).graph
    lines = [f'name: "{MODEL_NAME}"', 'backend: "onnxruntime"', "max_batch_size: 0"]
    for kind, value in (("input", graph.input[0]), ("output", graph.output[0])):
        dims = [dimension.dim_value or -1 for dimension in value.type.tensor_type.shape.dim]
        lines.append(f'{kind} {{ name: "{value.name}" data_type: TYPE_FP32 dims: {dims} }}')
    lines.append("instance_group { count: 2 }")
    if card.get_precision("gpu") == "int8":
        lines.append(TENSORRT_INT8_ACCELERATOR)
    # The inner `dumps` emits ASCII, for which JSON and protobuf string escapes are identical.
    lines.append(f'parameters {{ key: "names" value {{ string_value: {json.dumps(json.dumps(card.names))} }} }}')
    write_text(entry_directory / "config.pbtxt", "\n".join(lines) + "\n")
