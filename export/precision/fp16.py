"""Mixed-precision conversion: the network runs in float16, and its input and box decoding in float32."""

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper, numpy_helper

from export.graph.editing import find_ancestor_nodes, prune_graph
from export.yolov10.nodes import find_branch_outputs


def to_fp16(fp32_model: ModelProto) -> ModelProto:
    """Convert an FP32 graph to FP16. Box decoding is excluded, since float16 has a resolution of 0.5 px above 512."""
    model = prune_graph(fp32_model)
    graph = model.graph
    head_outputs = find_branch_outputs(model)
    network_nodes = find_ancestor_nodes(model, head_outputs)
    # Resize requires float32 scales.
    fp16_tensors = {name for node in network_nodes if node.op_type != "Resize" for name in node.input}
    tensors = {node.output[0]: node.attribute[0].t for node in network_nodes if node.op_type == "Constant"}
    tensors |= {weight.name: weight for weight in graph.initializer}
    for name, tensor in tensors.items():
        if name in fp16_tensors and tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))

    casts = {graph.input[0].name: TensorProto.FLOAT16} | dict.fromkeys(head_outputs, TensorProto.FLOAT)
    nodes: list[onnx.NodeProto] = []
    for node in prune_graph(model).graph.node:
        for index, name in enumerate(node.input):
            if name in casts:
                node.input[index] = f"{name}/cast"
                if not any(previous.name == f"{name}/cast" for previous in nodes):
                    nodes.append(helper.make_node("Cast", [name], [f"{name}/cast"], f"{name}/cast", to=casts[name]))
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)
    onnx.checker.check_model(model, full_check=True)
    return model
