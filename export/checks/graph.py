"""Graph check: the exported graph must equal stock YOLOv10's in everything but weight values."""

import hashlib
import math
from collections import Counter
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from onnx import numpy_helper

from export.checks.result import CheckResult
from export.graph.editing import set_input_size


class NodeSignature(NamedTuple):
    """A node without its names. Each `wiring` entry is an initializer's type and shape, or a producer's index."""

    operator: str
    attributes: dict[str, Any]
    wiring: list[Any]
    shapes: list[Any]


class GraphSignature(NamedTuple):
    """A graph without its tensor names and weight values."""

    interface: list[Any]
    nodes: list[NodeSignature]
    parameter_count: int


def check_graph(model_file: Path, baseline_file: Path, input_wh: tuple[int, int]) -> CheckResult:
    """Compare two ONNX files' operators, attributes, wiring, shapes and parameter counts at one input size."""
    candidate = _read_signature(model_file, input_wh)
    baseline = _read_signature(baseline_file, input_wh)
    figures = {
        "nodes": len(candidate.nodes),
        "baseline_nodes": len(baseline.nodes),
        "parameters": candidate.parameter_count,
        "baseline_parameters": baseline.parameter_count,
        "operators": dict(Counter(node.operator for node in candidate.nodes).most_common()),
    }
    if difference := _find_first_difference(candidate, baseline):
        return CheckResult("failed", f"differs from stock YOLOv10: {difference}", figures)
    summary = f"equals stock YOLOv10: {len(candidate.nodes)} nodes, {candidate.parameter_count:,} parameters"
    return CheckResult("passed", summary, figures)


def _find_first_difference(candidate: GraphSignature, baseline: GraphSignature) -> str | None:
    for index, (node, expected) in enumerate(zip_longest(candidate.nodes, baseline.nodes)):
        if node is None or expected is None:
            return f"{len(candidate.nodes)} nodes instead of {len(baseline.nodes)}"
        for aspect, value, expected_value in zip(NodeSignature._fields, node, expected, strict=True):
            if value != expected_value:
                return f"node {index} ({node.operator}) has {aspect} {value} instead of {expected_value}"
    if candidate.interface != baseline.interface:
        return f"the inputs and outputs are {candidate.interface} instead of {baseline.interface}"
    if candidate.parameter_count != baseline.parameter_count:
        return f"{candidate.parameter_count:,} parameters instead of {baseline.parameter_count:,}"
    return None


def _read_signature(path: Path, input_wh: tuple[int, int]) -> GraphSignature:
    model = onnx.load(path)
    interface: list[Any] = [sorted((opset.domain, opset.version) for opset in model.opset_import)]
    interface += [_get_type_and_shape(value) for value in (*model.graph.input, *model.graph.output)]
    graph = set_input_size(model, input_wh).graph

    shapes = {value.name: _get_type_and_shape(value) for value in (*graph.value_info, *graph.output)}
    weights = {tensor.name: tensor for tensor in graph.initializer}
    producers: dict = {name: ("weight", weight.data_type, *weight.dims) for name, weight in weights.items()}
    producers |= {value.name: ("input", index) for index, value in enumerate(graph.input)}
    parameter_count = sum(math.prod(tensor.dims) for tensor in weights.values())
    nodes: list[NodeSignature] = []
    for node in graph.node:
        attributes = {attribute.name: _get_attribute_value(attribute) for attribute in node.attribute}
        wiring = [producers.get(name) for name in node.input]
        producers |= {name: ("node", len(nodes), index) for index, name in enumerate(node.output)}
        nodes.append(NodeSignature(node.op_type, attributes, wiring, [shapes.get(name) for name in node.output]))
    return GraphSignature([*interface, *(producers[value.name] for value in graph.output)], nodes, parameter_count)


def _get_type_and_shape(value: onnx.ValueInfoProto) -> tuple[int, list[int | None]]:
    tensor = value.type.tensor_type
    return tensor.elem_type, [dimension.dim_value or None for dimension in tensor.shape.dim]


def _get_attribute_value(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        array = numpy_helper.to_array(value)
        return array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).hexdigest()[:16]
    return value
