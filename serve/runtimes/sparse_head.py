"""The sparse head: YOLOv10's box branch, computed only at the cells where a class score passes the threshold.

The branch is a fifth of the network's FLOPs, and nearly all of its output is discarded. This is the only
module in `serve` that depends on the head's layer names. benchmarks/sparse_head.py measures the gain.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from serve.base.console import log
from serve.model.decoding import Head, Rows, select_top_indices
from serve.model.letterbox import STRIDES

FloatArray = NDArray[np.float32]

# OpenBLAS runs a smaller matrix product on the calling thread. Its worker threads would busy-wait on the model's cores.
MAX_MULTIPLICATIONS = 500_000


class PatchConvolution:
    """A convolution, applied to a list of patches instead of a whole feature map."""

    def __init__(self, kernel: np.ndarray, bias: np.ndarray) -> None:
        """Store `kernel`, shaped (out, in, height, width), as a matrix for im2col multiplication."""
        self._matrix = np.ascontiguousarray(kernel.transpose(2, 3, 1, 0).reshape(-1, len(kernel)), np.float32)
        self._bias = np.array(bias, np.float32).ravel()

    def __call__(self, patches: FloatArray) -> FloatArray:
        patches = patches.reshape(len(patches), -1)
        step = max(1, MAX_MULTIPLICATIONS // self._matrix.size)
        return np.concatenate([patches[i : i + step] @ self._matrix for i in range(0, len(patches), step)]) + self._bias


class SparseHead:
    """Computes boxes from class logits and neck features, with the same result as the dense graph."""

    def __init__(self, head: Head, branches: Sequence[Sequence[PatchConvolution]]) -> None:
        """Each scale's branch is two 3×3 layers and a 1×1 layer."""
        self._head = head
        self._branches = branches

    def __call__(self, logits: Sequence[FloatArray], features: Sequence[FloatArray], min_score: float) -> Rows:
        """Return the rows that reach `min_score`. Both inputs have a (height, width, channels) array for each scale."""
        min_logit = math.log(max(min_score, 1e-38) / (1 - min_score)) if min_score < 1 else math.inf
        candidates = [select_top_indices(scale.ravel(), self._head, min_logit) for scale in logits]
        values = np.concatenate([scale.ravel()[indices] for scale, indices in zip(logits, candidates, strict=True)])
        top_indices = select_top_indices(values, self._head, min_logit)
        scales = np.repeat(np.arange(len(candidates)), [len(indices) for indices in candidates])[top_indices]
        cells, class_ids = np.divmod(np.concatenate(candidates)[top_indices], logits[0].shape[-1])
        rows = np.empty((len(top_indices), 6), np.float32)
        rows[:, 4] = _sigmoid(values[top_indices])
        rows[:, 5] = class_ids
        for scale in set(scales.tolist()):
            unique_cells, inverse = np.unique(cells[scales == scale], return_inverse=True)
            rows[scales == scale, :4] = self._compute_boxes(scale, features[scale], unique_cells)[inverse]
        return rows

    def _compute_boxes(self, scale: int, features: FloatArray, cells: np.ndarray) -> FloatArray:
        """Run the box branch and DFL decoding at the flat indices `cells`. Return xyxy boxes in input pixels."""
        first, second, last = self._branches[scale]
        height, width, channels = features.shape
        neighbors = _get_neighbor_indices(height, width)
        hidden_cells, inverse = np.unique(neighbors[cells], return_inverse=True)
        patches = features.reshape(-1, channels)[neighbors[hidden_cells]]
        patches[neighbors[hidden_cells] < 0] = 0
        hidden = _silu(first(patches))
        hidden[hidden_cells < 0] = 0
        bins = last(_silu(second(hidden[inverse.reshape(len(cells), -1)]))).reshape(len(cells), 4, -1)
        weights = np.exp(bins - bins.max(axis=2, keepdims=True))
        distances = (weights * np.arange(bins.shape[2], dtype=np.float32)).sum(axis=2) / weights.sum(axis=2)
        centers = np.stack([cells % width, cells // width], axis=1) + 0.5
        return np.hstack([centers - distances[:, :2], centers + distances[:, 2:]]) * STRIDES[scale]


def split_off_box_branch(model: Any, head: Head) -> tuple[Any, SparseHead | None]:
    """Cut an OpenVINO model at each scale's class logits and features. Return it and the matching `SparseHead`.

    If the box branch is not found, log a warning and return the unchanged model and None.
    """
    try:
        outputs, branches = _find_branches(model, head)
    except LookupError:
        if any(op.get_type_name() == "Convolution" for op in model.get_ops()):
            log.warning(
                "This graph has no float box branch under YOLOv10's layer names, so it runs the slower dense head. "
                "Export it again from a stock YOLOv10 checkpoint, and do not edit the ONNX file."
            )
        return model, None
    return ov.Model(outputs, model.get_parameters()), SparseHead(head, branches)


def _find_branches(model: Any, head: Head) -> tuple[list[Any], list[list[PatchConvolution]]]:
    tensors = {name: port for op in model.get_ops() for port in op.outputs() for name in port.get_names()}
    prefix = "one2one_" if head == "nms-free" else ""
    outputs = []
    branches = []
    for scale in range(len(STRIDES)):
        box = f"{prefix}cv2.{scale}"
        classes = f"{prefix}cv3.{scale}"
        layers = [f"model.23.{box}.{layer}" for layer in ("0.conv", "1.conv", "2")]
        kernels = [np.array(tensors[f"{layer}.weight"].get_node().data) for layer in layers]
        biases = [np.array(tensors[f"{layer}.bias"].get_node().data) for layer in layers]
        branches.append(list(map(PatchConvolution, kernels, biases)))
        (consumer,) = (port.get_node() for port in tensors[f"{layers[0]}.weight"].get_target_inputs())
        if consumer.get_type_name() != "Convolution":
            raise LookupError("the branch is quantised")
        outputs += [tensors[f"/model.23/{classes}/{classes}.2/Conv_output_0"], consumer.input_value(0)]
    return outputs, branches


@lru_cache(maxsize=32)
def _get_neighbor_indices(height: int, width: int) -> np.ndarray:
    """Return the flat indices of each cell's 3×3 neighbourhood, with -1 for the zero padding."""
    indices = np.pad(np.arange(height * width).reshape(height, width), 1, constant_values=-1)
    return np.lib.stride_tricks.sliding_window_view(indices, (3, 3)).reshape(-1, 9)


def _sigmoid(x: FloatArray) -> FloatArray:
    return 1 / (1 + np.exp(-np.maximum(x, -80)))


def _silu(x: FloatArray) -> FloatArray:
    return x * _sigmoid(x)
