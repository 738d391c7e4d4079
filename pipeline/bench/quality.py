"""Output quality of a timed candidate: detection recall, and the PSNR of its annotated video."""

from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from export.checks.agreement import MATCH_IOU
from serve.detections import pairwise_iou
from serve.media.video.reader import VideoReader

PSNR_FRAME_COUNT = 4
PSNR_FRAME_STRIDE = 7
BLOCK_SIZE = 16
UNANNOTATED_BLOCK_RATIO = 0.7


def compute_recall(lines: list[dict[str, Any]], reference: list[dict[str, Any]], min_score: float) -> float | None:
    """Return the recall in `lines` of the `reference` detections from `min_score` up, over the frames in both."""
    is_matched: list[bool] = []
    for line, expected in zip(lines, reference, strict=False):
        for target in (detection for detection in expected["detections"] if detection["score"] >= min_score):
            same_class = [box["xyxy"] for box in line["detections"] if box["label"] == target["label"]]
            boxes = np.array(same_class).reshape(-1, 4)
            is_matched.append(bool((pairwise_iou(np.array([target["xyxy"]]), boxes) >= MATCH_IOU).any()))
    return float(np.mean(is_matched)) if is_matched else None


def compute_psnr(output: Path, source: Path) -> float:
    """Return the PSNR of `output` against `source`, in dB. The worst blocks hold annotations, so they are excluded."""
    errors = []
    with VideoReader(output) as written, VideoReader(source) as original:
        pairs = zip(written, original, strict=False)
        for pair in islice(pairs, 0, PSNR_FRAME_COUNT * PSNR_FRAME_STRIDE, PSNR_FRAME_STRIDE):
            actual, expected = (frame.picture.to_ndarray(format="gray").astype(np.float32) for frame in pair)
            height, width = np.minimum(actual.shape, expected.shape)
            squared_errors = (actual[:height, :width] - expected[:height, :width]) ** 2
            tiles = sliding_window_view(squared_errors, (BLOCK_SIZE, BLOCK_SIZE))[::BLOCK_SIZE, ::BLOCK_SIZE]
            blocks = np.sort(tiles.mean(axis=(2, 3)), axis=None)
            errors.append(blocks[: round(UNANNOTATED_BLOCK_RATIO * len(blocks))].mean())
    return float(10 * np.log10(255**2 / max(np.mean(errors), 1e-3)))
