"""TensorRT compatibility check (`tensorrt_fit`): static analysis of the graph, which needs no GPU."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import numpy_helper

from export.checks.result import CheckResult

# The operators that a YOLOv10 export uses and that onnx-tensorrt's docs/operators.md lists from TensorRT 8.5 on.
SUPPORTED_OPERATORS = {
    *("Add", "Cast", "Concat", "Constant", "ConstantOfShape", "Conv", "DequantizeLinear", "Div", "Equal", "Expand"),
    *("Flatten", "Gather", "GatherElements", "Identity", "MatMul", "MaxPool", "Mod", "Mul", "QuantizeLinear"),
    *("Range", "ReduceMax", "Reshape", "Resize", "Shape", "Sigmoid", "Slice", "Softmax", "Split", "Sub", "Tile"),
    *("TopK", "Transpose", "Unsqueeze", "Squeeze", "Where", "Min"),
}


def check_tensorrt_fit(model_file: Path) -> CheckResult:
    """Fail if the graph has an operator or a quantization scheme that TensorRT does not support."""
    graph = onnx.load(model_file).graph
    unknown_operators = sorted({node.op_type for node in graph.node} - SUPPORTED_OPERATORS)
    faults = [f"the operator {name} is not known to work" for name in unknown_operators]
    faults += _iter_quantizer_faults(graph)
    if faults:
        return CheckResult("failed", faults[0], {"faults": faults})
    summary = "TensorRT supports every operator"
    if pair_count := sum(node.op_type == "QuantizeLinear" for node in graph.node):
        summary += f", and {pair_count} Q/DQ pairs are symmetric INT8"
    return CheckResult("passed", summary, {"faults": faults})


def _iter_quantizer_faults(graph: onnx.GraphProto) -> Iterator[str]:
    weights = {tensor.name: tensor for tensor in graph.initializer}
    activations = {name for node in graph.node for name in node.output}
    dequantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    for node in graph.node:
        if node.op_type == "QuantizeLinear":
            scale, zero_point = (numpy_helper.to_array(weights[name]) for name in node.input[1:])
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 1)
            if zero_point.dtype != "int8" or zero_point.any() or not (scale > 0).all():
                yield f"{node.name} is not symmetric INT8"
            if scale.size > 1 and (node.input[0] not in weights or axis != 0):
                yield f"{node.name} has per-channel scales on something other than a weight's output channels"
        elif node.op_type == "DequantizeLinear" and node.input[0] not in activations:
            yield f"{node.name} has no preceding QuantizeLinear"
        elif node.op_type == "Conv" and dequantized.intersection(node.input[2:]):
            yield f"{node.name} has a quantized bias"
