"""Calibration statistics of an ONNX graph's activations, measured on OpenVINO."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import openvino as ov
from onnx import ModelProto

from serve.base.environment import get_cpu_count
from serve.media.images import Pixels
from serve.model.letterbox import to_float_nchw


@dataclass
class TensorStatistics:
    """An NCHW tensor's range, which includes the padding value 0, and its channel means in each image."""

    minimum: float = 0
    maximum: float = 0
    channel_means: list[np.ndarray] = field(default_factory=list)


ActivationStatistics = dict[str, TensorStatistics]


def measure_activations(model: ModelProto, names: Sequence[str], images: Sequence[Pixels]) -> ActivationStatistics:
    """Return the statistics of the tensors `names` over all letterboxed `images`."""
    core = ov.Core()
    graph = core.read_model(model.SerializeToString())
    ports = {name: port for node in graph.get_ops() for port in node.outputs() for name in port.get_names()}
    statistics = {name: TensorStatistics() for name in names}
    probe = ov.Model([ports[name] for name in statistics], graph.get_parameters())
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": get_cpu_count(),
        "ENABLE_CPU_PINNING": False,
    }
    compiled = core.compile_model(probe, "CPU", settings)
    for image in images:
        activations = compiled(to_float_nchw(image[None]), share_outputs=True).to_tuple()
        for entry, activation in zip(statistics.values(), activations, strict=True):
            entry.minimum = min(entry.minimum, float(activation.min()))
            entry.maximum = max(entry.maximum, float(activation.max()))
            entry.channel_means.append(activation.mean(axis=(0, 2, 3)))
    return statistics
