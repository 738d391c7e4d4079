"""PyTorch to ONNX, and ONNX to OpenVINO."""

import warnings
from pathlib import Path

import onnx
import openvino as ov
import torch

from export.graph.editing import copy_shared_weights
from export.yolov10.network import prepare_for_export
from serve.model.decoding import Head
from serve.model.letterbox import InputSize

# Old enough for the runtimes that ship with JetPack 6.
OPSET = 17


def write_onnx(model: torch.nn.Module, head: Head, size: InputSize, path: Path) -> None:
    """Export the fused network with one head. An integer `size` gives a graph with dynamic height and width."""
    is_dynamic = isinstance(size, int)
    network = prepare_for_export(model, head, is_dynamic)
    example = torch.zeros(1, 3, *((size, size) if isinstance(size, int) else size))
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The tracer warns at each Python branch. The parity check covers them.
        torch.onnx.export(
            network,
            (example,),
            str(path),
            dynamo=False,
            opset_version=OPSET,
            input_names=["images"],
            output_names=["output0"],
            dynamic_axes={"images": {2: "height", 3: "width"}} if is_dynamic else None,
        )
    # The tracer leaves every output dimension unknown once one input dimension is.
    with torch.no_grad():
        shape = list(network(example).shape)
    graph = onnx.load(path)
    copy_shared_weights(graph)
    declared_shape = [*shape[:2], "anchors"] if is_dynamic and head == "nms" else shape
    graph.graph.output[0].CopyFrom(
        onnx.helper.make_tensor_value_info("output0", onnx.TensorProto.FLOAT, declared_shape)
    )
    onnx.checker.check_model(graph)
    onnx.save(graph, path)


def write_openvino(onnx_file: Path, path: Path) -> None:
    """Convert an ONNX graph to OpenVINO IR, at the same precision."""
    path.parent.mkdir(parents=True, exist_ok=True)
    ov.save_model(ov.Core().read_model(onnx_file), path, compress_to_fp16=False)
