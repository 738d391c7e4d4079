"""Lookup of YOLOv10's components in an ONNX graph, by the node names that the exporter assigns."""

import re

from onnx import ModelProto, NodeProto, TensorProto, helper

from export.graph.editing import prune_graph

FIRST_BLOCKS = ("/model.0/", "/model.1/", "/model.2/")
HEAD_PREFIX = "/model.23/"
_BLOCK_PATTERN = re.compile(r"/model\.23/(?:one2one_)?cv[23]\.\d/|/model\.(?!23/)\d+/")
_LAST_LAYER_PATTERN = re.compile(r"/model\.23/(?:one2one_)?cv[23]\.\d/[^/]+\.2/Conv")


def get_block(node: NodeProto) -> str | None:
    """Return the name of the backbone stage, neck stage or head branch of `node`, or None for box decoding."""
    match = _BLOCK_PATTERN.match(node.name)
    return match[0] if match else None


def is_box_branch(block: str) -> bool:
    """Return True if `block` is a box regression branch of the head."""
    return block.startswith(HEAD_PREFIX) and "cv2." in block


def is_attention(node: NodeProto) -> bool:
    """Return True if `node` belongs to the self-attention layer."""
    return "/attn/" in node.name


def find_branch_outputs(model: ModelProto) -> list[str]:
    """Return the names of each scale's raw box and class tensors, which are the inputs of box decoding."""
    return [node.output[0] for node in model.graph.node if _LAST_LAYER_PATTERN.fullmatch(node.name)]


def remove_top_k(model: ModelProto, output: str) -> ModelProto:
    """Return an NMS-free graph without top-k. Its `output` is (1, 4 + classes, anchors), with xyxy boxes."""
    model = prune_graph(model)
    (concat,) = (
        node
        for node in model.graph.node
        if node.op_type == "Concat" and node.input[-1].startswith(f"{HEAD_PREFIX}Sigmoid")
    )
    model.graph.node.append(helper.make_node("Identity", concat.output, [output], name=output))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(output, TensorProto.FLOAT, [1, "values", "cells"]))
    return prune_graph(model)
