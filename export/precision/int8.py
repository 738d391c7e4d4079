"""Post-training INT8 quantization, as QuantizeLinear and DequantizeLinear (Q/DQ) nodes in the ONNX graph."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from export.graph.editing import prune_graph
from export.precision.rounding import compute_output_shift, round_weight
from export.precision.statistics import ActivationStatistics, measure_activations
from export.yolov10.nodes import FIRST_BLOCKS, HEAD_PREFIX, get_block, is_attention, is_box_branch
from serve.media.images import Pixels
from serve.model.card import Device

# These operators only move values, so they can run on integers if all their inputs have one scale.
PASS_THROUGH_OPERATORS = ("Concat", "MaxPool", "Resize", "Split")
# x86 CPUs without VNNI add two uint8 × int8 products in an int16, which saturates unless weights have 7 bits.
MAX_WEIGHT: dict[Device, int] = {"cpu": 63, "gpu": 127}
MIN_SCALE = 1e-8

Edge = tuple[NodeProto, int]
"""A node and the index of one of its inputs."""


def calibrate_activations(fp32_model: ModelProto, images: Sequence[Pixels], device: Device) -> ActivationStatistics:
    """Measure every activation that `to_int8` needs for `device`, on letterboxed `images`."""
    producers = _map_producers(fp32_model.graph)
    convolutions = find_quantizable_convolutions(fp32_model, device)
    edges = [edge for node in convolutions for edge in ((node, 0), *_trace_inputs(node, producers))]
    return measure_activations(fp32_model, [node.input[index] for node, index in edges], images)


def find_quantizable_convolutions(model: ModelProto, device: Device) -> list[NodeProto]:
    """List the Conv nodes that may run in INT8 on `device`."""

    def is_quantizable(block: str | None) -> bool:
        # In near darkness, the activations of the first blocks vary by less than one INT8 step.
        if block is None or block in FIRST_BLOCKS:
            return False
        # A class branch's activations are up to 17 times larger on a near object than on far ones, so any
        # calibrated range may saturate. The CPU runtime computes the box branches separately, in float.
        return not block.startswith(HEAD_PREFIX) or (device == "gpu" and is_box_branch(block))

    convolutions = (node for node in model.graph.node if node.op_type == "Conv" and not is_attention(node))
    return [node for node in convolutions if is_quantizable(get_block(node))]


def to_int8(
    fp32_model: ModelProto, statistics: ActivationStatistics, device: Device, float_blocks: Collection[str]
) -> ModelProto:
    """Return a copy of an FP32 graph whose quantizable convolutions, outside `float_blocks`, run in INT8."""
    model = prune_graph(fp32_model)
    graph = model.graph
    producers = _map_producers(graph)
    convolutions = [
        node for node in find_quantizable_convolutions(model, device) if get_block(node) not in float_blocks
    ]
    traces = [list(_trace_inputs(node, producers)) for node in convolutions]

    nodes = []
    for node in convolutions:
        nodes += _quantize_weight(graph, node, np.array(statistics[node.input[0]].channel_means), device)
    quantizers: dict[str, list[NodeProto]] = {}
    for group in _merge_intersecting({node.input[index] for node, index in trace} for trace in traces):
        minimum = min(statistics[name].minimum for name in group)
        maximum = max(statistics[name].maximum for name in group)
        for name in sorted(group):
            quantizers[name] = _create_qdq_pair(graph, name, *_compute_activation_parameters(minimum, maximum, device))
    for trace in traces:
        for node, index in trace:
            if node.input[index] in quantizers:  # An edge is in several traces, and is rewired once.
                node.input[index] += "/dequantized"

    for node in graph.node:
        nodes += [node, *(quantizer for name in node.output for quantizer in quantizers.get(name, []))]
    return _replace_nodes(model, nodes)


def simulate_in_float(quantized: ModelProto) -> ModelProto:
    """Replace a GPU graph's Q/DQ nodes with float arithmetic, so that no CPU integer kernel affects its results."""
    model = prune_graph(quantized)
    graph = model.graph
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    limits = [_add_initializer(graph, f"int8_limit_{limit}", np.float32(limit)) for limit in (-128, 127)]
    nodes = []
    for node in graph.node:
        if node.op_type == "QuantizeLinear":
            scale = initializers[node.input[1]]
            if scale.dims:
                scale.dims.extend([1, 1, 1])  # Broadcasts along a weight's output channels.
            nodes += [
                helper.make_node("Div", node.input[:2], [f"{node.name}/scaled"]),
                helper.make_node("Round", [f"{node.name}/scaled"], [f"{node.name}/rounded"]),
                helper.make_node("Clip", [f"{node.name}/rounded", *limits], node.output),
            ]
        elif node.op_type == "DequantizeLinear":
            nodes.append(helper.make_node("Mul", node.input[:2], node.output))
        else:
            nodes.append(node)
    return _replace_nodes(model, nodes)


def _map_producers(graph: GraphProto) -> dict[str, NodeProto]:
    return {name: node for node in graph.node for name in node.output}


def _trace_inputs(node: NodeProto, producers: Mapping[str, NodeProto]) -> Iterator[Edge]:
    """Follow a node's activations upstream through pass-through operators, and yield the edges where they start.

    A quantizer on such an edge is fused into the layer that computes the activation.
    """
    for index in range(len(node.input) if node.op_type == "Concat" else 1):
        producer = producers[node.input[index]]
        if producer.op_type in PASS_THROUGH_OPERATORS:
            yield from _trace_inputs(producer, producers)
        else:
            yield node, index


def _merge_intersecting(sets: Iterable[set[str]]) -> list[set[str]]:
    groups: list[set[str]] = []
    for names in sets:
        merged = names.union(*(group for group in groups if group & names))
        groups = [*(group for group in groups if not group & names), merged]
    return groups


def _compute_activation_parameters(minimum: float, maximum: float, device: Device) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and zero point. TensorRT requires a symmetric range, which halves the levels after SiLU."""
    if device == "gpu":
        return np.array(max(max(-minimum, maximum) / 127, MIN_SCALE), np.float32), np.array(0, np.int8)
    scale = max((maximum - minimum) / 255, MIN_SCALE)
    return np.array(scale, np.float32), np.array(round(-minimum / scale), np.uint8)


def _quantize_weight(graph: GraphProto, convolution: NodeProto, means: np.ndarray, device: Device) -> list[NodeProto]:
    """Quantize a convolution's weight per output channel and correct its bias. Return the new nodes."""
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    _, name, bias_name = convolution.input
    weight = numpy_helper.to_array(initializers[name])
    scale = np.maximum(abs(weight).max(axis=(1, 2, 3)) / MAX_WEIGHT[device], MIN_SCALE, dtype=np.float32)
    integers = round_weight(weight / scale[:, None, None, None], means, MAX_WEIGHT[device])
    rounded_weight = integers * scale[:, None, None, None]
    bias = numpy_helper.to_array(initializers[bias_name]) - compute_output_shift(rounded_weight - weight, means)
    initializers[name].CopyFrom(numpy_helper.from_array(rounded_weight, name))
    initializers[bias_name].CopyFrom(numpy_helper.from_array(bias, bias_name))
    quantize, dequantize = _create_qdq_pair(graph, name, scale, np.zeros(len(weight), np.int8), axis=0)
    convolution.input[1] = dequantize.output[0]
    if device == "gpu":  # TensorRT requires float weights. They are exact multiples of the scale.
        return [quantize, dequantize]
    _add_initializer(graph, quantize.output[0], integers.astype(np.int8))
    return [dequantize]


def _create_qdq_pair(
    graph: GraphProto, name: str, scale: np.ndarray, zero_point: np.ndarray, axis: int | None = None
) -> list[NodeProto]:
    scale_name = _add_initializer(graph, f"{name}/scale", scale)
    zero_point_name = _add_initializer(graph, f"{name}/zero_point", zero_point)

    def create_node(operator: str, source: str, output: str) -> NodeProto:
        inputs = [source, scale_name, zero_point_name]
        return helper.make_node(operator, inputs, [output], f"{name}/{operator}", axis=axis)

    quantize = create_node("QuantizeLinear", name, f"{name}/quantized")
    return [quantize, create_node("DequantizeLinear", quantize.output[0], f"{name}/dequantized")]


def _add_initializer(graph: GraphProto, name: str, value: np.ndarray | np.generic) -> str:
    graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return name


def _replace_nodes(model: ModelProto, nodes: list[NodeProto]) -> ModelProto:
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return prune_graph(model)
