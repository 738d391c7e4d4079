"""Sensitivity analysis: rank the network's blocks by their INT8 quantization error."""

from collections.abc import Callable, Sequence

import numpy as np
from onnx import ModelProto

from export.checks.agreement import match_boxes
from export.precision.int8 import find_quantizable_convolutions, to_int8
from export.precision.statistics import ActivationStatistics
from export.yolov10.nodes import get_block
from serve.base.console import show_progress
from serve.detections import Detections
from serve.model.card import Device

BOXES_PER_FRAME = 30


def rank_by_sensitivity(
    fp32_model: ModelProto,
    statistics: ActivationStatistics,
    device: Device,
    detect: Callable[[ModelProto], Sequence[Detections]],
) -> list[str]:
    """Quantize one block at a time, and return the blocks by descending detection error."""
    blocks = list(dict.fromkeys(filter(None, map(get_block, find_quantizable_convolutions(fp32_model, device)))))
    expected = detect(fp32_model)
    errors = {}
    with show_progress("Measuring each block", len(blocks)) as advance:
        for block in blocks:
            actual = detect(to_int8(fp32_model, statistics, device, set(blocks) - {block}))
            errors[block] = sum(map(_compute_detection_error, actual, expected))
            advance()
    return sorted(blocks, key=lambda block: -errors[block])


def _compute_detection_error(actual: Detections, expected: Detections) -> float:
    """Sum the squared score and IoU errors of the top boxes. An unmatched box contributes its squared score."""
    actual = actual[:BOXES_PER_FRAME]
    expected = expected[:BOXES_PER_FRAME]
    matches = match_boxes(expected, actual, priority=expected.scores)
    matched_error = sum(
        (expected.scores[row] - actual.scores[column]) ** 2 + (expected.scores[row] * (1 - iou)) ** 2
        for row, (column, iou) in matches.items()
    )
    lost = np.delete(expected.scores, list(matches))
    added = np.delete(actual.scores, [column for column, _ in matches.values()])
    return float(matched_error + (lost**2).sum() + (added**2).sum())
