"""Deployment files for DeepStream: a graph, labels and a Gst-nvinfer config."""

import configparser
from pathlib import Path

import onnx

from export.graph.editing import append_graph, set_input_size
from export.yolov10.nodes import remove_top_k
from serve.base.files import write_text
from serve.model.card import ModelCard
from serve.model.letterbox import MAX_DETECTIONS, Letterbox
from serve.runtimes.loading import get_onnx_filename

# nvinfer's network-mode and engine file suffix. Its INT8 mode requires a calibration file, whereas an INT8 graph
# stores its scales in Q/DQ nodes.
NETWORK_MODES = {"fp32": (0, "fp32"), "fp16": (2, "fp16"), "int8": (2, "fp16")}
ANCHORS_OUTPUT = "anchors"
CLUSTER_BY_NMS = 2
NO_CLUSTERING = 4
SOURCE_WH = (1920, 1080)
# Converts (1, 4 + classes, anchors) to the parser's layout: one row of x1, y1, x2, y2, score and class per anchor.
_ROWS_GRAPH = """
rows () => (float[1, {anchor_count}, 6] rows) <int64[3] sizes = {{2, 2, {class_count}}}>
{{
    by_anchor = Transpose<perm = [0, 2, 1]>({source})
    {split}
    score = ReduceMax<axes = [2]>(scores)
    best = ArgMax<axis = 2>(scores)
    class_id = Cast<to = 1>(best)
    rows = Concat<axis = 2>(top_left, bottom_right, score, class_id)
}}
"""
_SPLIT_XYXY = "top_left, bottom_right, scores = Split<axis = 2>(by_anchor, sizes)"
_SPLIT_XYWH = """
    center, size, scores = Split<axis = 2>(by_anchor, sizes)
    half = Constant<value = float {0.5}>()
    half_size = Mul(size, half)
    top_left = Sub(center, half_size)
    bottom_right = Add(center, half_size)
"""


def write_deepstream(directory: Path, card: ModelCard, output_directory: Path) -> None:
    """Write DeepStream's files. It requires a static input shape, so a dynamic graph is fixed to 16:9."""
    width, height = Letterbox.fit(SOURCE_WH, card.input.size).input_wh
    model = onnx.load(directory / get_onnx_filename(card, "tensorrt"))
    set_input_size(model, (width, height))
    anchor_count = sum(width * height // stride**2 for stride in (8, 16, 32))
    dimensions = {"anchor_count": anchor_count, "class_count": len(card.names)}
    if card.head == "nms":
        append_graph(model, _ROWS_GRAPH.format(source="output0", split=_SPLIT_XYWH, **dimensions))
    elif card.get_precision("gpu") == "int8":
        # TensorRT 10.3 (JetPack 6) cannot build TopK in INT8, so nvinfer's `topk` setting replaces it.
        model = remove_top_k(model, ANCHORS_OUTPUT)
        append_graph(model, _ROWS_GRAPH.format(source=ANCHORS_OUTPUT, split=_SPLIT_XYXY, **dimensions))
    onnx.save(model, output_directory / "model.onnx")
    labels = [" ".join(name.replace(";", ",").split()) for name in card.names]
    write_text(output_directory / "labels.txt", "\n".join(labels) + "\n")

    config = configparser.ConfigParser()
    mode, mode_name = NETWORK_MODES[card.get_precision("gpu")]
    properties = {
        "gie-unique-id": 1,
        "onnx-file": "model.onnx",
        "model-engine-file": f"model.onnx_b1_gpu0_{mode_name}.engine",
        "labelfile-path": "labels.txt",
        "num-detected-classes": len(card.names),
        "network-type": 0,
        "network-mode": mode,
        # DeepStream 9 then takes each layer's precision from the graph. Earlier versions warn and ignore the key.
        "strongly-typed": 1,
        "batch-size": 1,
        "infer-dims": f"3;{height};{width}",
        "net-scale-factor": 1 / 255,
        "model-color-format": 0,
        "maintain-aspect-ratio": 1,
        "symmetric-padding": 1,
        "cluster-mode": CLUSTER_BY_NMS if card.head == "nms" else NO_CLUSTERING,
        "parse-bbox-func-name": "NvDsInferParseYolo",
        "custom-lib-path": "libnvdsinfer_custom_impl_Yolo.so",
    }
    thresholds = {"pre-cluster-threshold": card.thresholds.conf, "nms-iou-threshold": card.thresholds.nms_iou}
    config.read_dict({"property": properties, "class-attrs-all": thresholds | {"topk": MAX_DETECTIONS}})
    with (output_directory / "config_infer_primary.txt").open("w", encoding="utf-8") as file:
        config.write(file, space_around_delimiters=False)
