"""Model-independent ONNX graph edits."""

from collections.abc import Iterable

import onnx.parser
from onnx import ModelProto, NodeProto, helper


def find_ancestor_nodes(model: ModelProto, tensors: Iterable[str]) -> list[NodeProto]:
    """List the nodes that `tensors` depend on, in topological order."""
    required_tensors = set(tensors)
    ancestors = []
    for node in reversed(model.graph.node):
        if required_tensors.intersection(node.output):
            required_tensors.update(node.input)
            ancestors.append(node)
    return ancestors[::-1]


def prune_graph(model: ModelProto) -> ModelProto:
    """Return a copy without the nodes and weights that no output depends on."""
    nodes = find_ancestor_nodes(model, (output.name for output in model.graph.output))
    used = {name for node in nodes for name in node.input}
    weights = [tensor for tensor in model.graph.initializer if tensor.name in used]
    graph = helper.make_graph(nodes, model.graph.name, model.graph.input, model.graph.output, weights)
    return helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)


def copy_shared_weights(model: ModelProto) -> None:
    """Give each layer a separate initializer. The exporter merges equal ones, so structure would depend on values."""
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in [node for node in model.graph.node if node.op_type == "Identity" and node.input[0] in weights]:
        model.graph.initializer.append(weights[node.input[0]])
        model.graph.initializer[-1].name = node.output[0]
        model.graph.node.remove(node)


def set_input_size(model: ModelProto, input_wh: tuple[int, int]) -> ModelProto:
    """Set the input size of `model` in place, and return a copy with inferred shapes."""
    height, width = model.graph.input[0].type.tensor_type.shape.dim[2:]
    width.dim_value, height.dim_value = input_wh
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def append_graph(model: ModelProto, graph_text: str) -> None:
    """Append a graph in ONNX text syntax to `model` in place. Its output replaces the model's."""
    graph = onnx.parser.parse_graph(graph_text)
    model.graph.node.extend(graph.node)
    model.graph.initializer.extend(graph.initializer)
    model.graph.output[0].CopyFrom(graph.output[0])
