"""Deployment files for Frigate's ONNX detector: a graph, labels and configs."""

from pathlib import Path

import onnx
import yaml

from export.graph.editing import append_graph, set_input_size
from serve.base.errors import LowsightError
from serve.base.files import write_text
from serve.model.card import ONNX_FILE, ModelCard
from serve.model.class_names import normalize_class_name

CONTAINER_DIRECTORY = "/config/model_cache/lowsight"
# Frigate drops lower scores before it applies any setting.
MIN_SCORE = 0.4
# The lowest `threshold`. Frigate's false-positive test compares it with a track's median score, so it must exceed
# `min_score`, which every score in the track has passed.
MIN_THRESHOLD = 0.5
# Frigate reads no more rows than this.
MAX_ROWS = 20
# Frigate's `yolonas` type takes decoded boxes, by descending score, as rows of batch index, corners, score and class.
# Its `yolo-generic` type would run NMS over them, which suppresses adjacent objects.
_ROWS_GRAPH = f"""
rows () => (float[{MAX_ROWS}, 7] rows)
<int64[1] rows_from = {{0}}, int64[1] rows_to = {{{MAX_ROWS}}}, int64[1] rows_axis = {{1}},
 int64[4] rows_pads = {{0, 1, 0, 0}}>
{{
    rows_best = Slice(output0, rows_from, rows_to, rows_axis)
    rows_flat = Squeeze(rows_best, rows_from)
    rows = Pad(rows_flat, rows_pads)
}}
"""
_HEADER_0_18 = """\
# For Frigate 0.18. Replace your `detectors` and `model` sections, and merge the others.
# Every detector loads this one model, so remove any that cannot run ONNX, such as a Coral.
"""
_HEADER_0_19 = """\
# For Frigate 0.19. Replace your `models` section, and merge the others.
# To keep another model, as on a Coral, append this one with `scene: lowsight`, and set `detect.scene` on its cameras.
"""


def write_frigate(directory: Path, card: ModelCard, output_directory: Path) -> None:
    """Write Frigate's files. Frigate runs the model on square crops, so the input shape is fixed to a square."""
    size = card.input.size
    side = size if isinstance(size, int) else max(size)
    if not isinstance(size, int) and min(size) != side:
        raise LowsightError(f"Frigate needs a square input, got {size[0]}x{size[1]}. Export again with --imgsz {side}.")
    # Frigate selects the device and runs no accuracy check, so it gets the FP32 graph.
    model = onnx.load(directory / ONNX_FILE)
    set_input_size(model, (side, side))
    if card.head == "nms-free":
        append_graph(model, _ROWS_GRAPH)
    onnx.save(model, output_directory / "model.onnx")

    labels = [normalize_class_name(name) for name in card.names]
    # Without explicit indices, Frigate would parse the digit of a label such as "2 wheeler" as an index.
    write_text(output_directory / "labels.txt", "".join(f"{index} {label}\n" for index, label in enumerate(labels)))
    filters = {}
    for label, name in zip(labels, card.names, strict=True):
        threshold = max(card.thresholds.by_class.get(name, card.thresholds.conf), MIN_THRESHOLD)
        filters[label] = {"min_score": MIN_SCORE, "threshold": threshold}
    # By default, only `person` and `car` raise alerts.
    objects = {"objects": {"track": labels, "filters": filters}, "review": {"alerts": {"labels": list(labels)}}}
    model_config = {
        "path": f"{CONTAINER_DIRECTORY}/model.onnx",
        "labelmap_path": f"{CONTAINER_DIRECTORY}/labels.txt",
        "model_type": "yolonas" if card.head == "nms-free" else "yolo-generic",
        "width": side,
        "height": side,
        "input_tensor": "nchw",
        "input_pixel_format": "rgb",
        "input_dtype": "float",
    }
    configs: dict[str, tuple[str, dict]] = {
        "config.yml": (_HEADER_0_18, {"detectors": {"onnx": {"type": "onnx"}}, "model": model_config}),
        "config-0.19.yml": (_HEADER_0_19, {"models": [{"devices": ["onnx"]} | model_config]}),
    }
    for file_name, (header, config) in configs.items():
        text = yaml.safe_dump(config | objects, allow_unicode=True, sort_keys=False)
        write_text(output_directory / file_name, header + text)
