"""TensorRT engine building through Polygraphy, without torch."""

from pathlib import Path
from typing import Literal

import onnx

from export.yolov10.nodes import remove_top_k
from serve.base.errors import LowsightError
from serve.model.card import ModelCard
from serve.model.letterbox import MIN_SIDE
from serve.runtimes import nvidia

TopK = Literal["inside", "outside"]


def get_default_top_k(card: ModelCard, tensorrt_version: tuple[int, int]) -> TopK:
    """Return where the NMS-free head's top-k runs. TensorRT 10.3 cannot build it inside an INT8 engine."""
    return "outside" if tensorrt_version <= (10, 3) and card.get_precision("gpu") == "int8" else "inside"


def build_engine(
    onnx_file: Path, card: ModelCard, optimal_wh: tuple[int, int], top_k: TopK | None, engine_file: Path
) -> bytes:
    """Build and return a serialized engine. The timing cache is stored in the directory of `engine_file`."""
    from polygraphy.backend import trt
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    from serve.runtimes.tensorrt_runtime import ANCHORS_OUTPUT, INPUT_NAME

    model = onnx.load(onnx_file)
    top_k = top_k or get_default_top_k(card, nvidia.get_tensorrt_version())
    if top_k == "outside" and card.head == "nms-free":
        model = remove_top_k(model, ANCHORS_OUTPUT)
    profile = trt.Profile()
    size = card.input.size
    if isinstance(size, int):
        profile.add(INPUT_NAME, min=(1, 3, MIN_SIDE, MIN_SIDE), opt=(1, 3, *optimal_wh[::-1]), max=(1, 3, size, size))
    engine_file.parent.mkdir(exist_ok=True)
    cache_file = engine_file.with_name(f"{nvidia.get_device_label()}.timing")
    config = trt.CreateConfig(profiles=[profile], load_timing_cache=str(cache_file) if cache_file.exists() else None)
    try:
        with G_LOGGER.verbosity(G_LOGGER.ERROR):
            # Precision then comes from the graph alone, as it always does in TensorRT 11.
            network = trt.NetworkFromOnnxBytes(model.SerializeToString(), strongly_typed=True)
            return bytes(trt.engine_bytes_from_network(network, config, save_timing_cache=str(cache_file)))
    except PolygraphyException as error:
        raise LowsightError(
            f"TensorRT could not build {onnx_file.name}: {error}\nTry `lowsight verify --top-k outside`, or FP16."
        ) from error
