"""Postprocessing of the graph's output into detections, for both YOLOv10 heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from serve.detections import Detections, pairwise_iou
from serve.model.letterbox import MAX_DETECTIONS, Letterbox

Head = Literal["nms-free", "nms"]
HEADS: tuple[Head, ...] = ("nms-free", "nms")
DEFAULT_CONF = 0.25
DEFAULT_NMS_IOU = 0.7
# Evaluation keeps nearly every box, so that the precision-recall curve is complete.
EVALUATION_CONF = 0.001
# NMS runs in blocks of descending score, which avoids an IoU matrix of quadratic size.
NMS_BLOCK_SIZE = 256
MAX_CANDIDATES: dict[Head, int] = {"nms-free": MAX_DETECTIONS, "nms": 4096}

Rows = NDArray[np.float32]
"""An (N, 6) array of x1, y1, x2, y2 in input pixels, score and class id, by descending score."""


@dataclass(frozen=True)
class Decoder:
    """Converts a runtime's rows to detections in the pixels of the source image."""

    names: Sequence[str]
    head: Head
    nms_iou: float = DEFAULT_NMS_IOU

    def __call__(self, rows: Rows, letterbox: Letterbox) -> Detections:
        if self.head == "nms":
            rows = apply_nms(rows, self.nms_iou)
        xyxy = letterbox.restore_boxes(rows[:, :4])
        is_inside_image = (xyxy[:, 2:] > xyxy[:, :2]).all(axis=1)
        class_ids = rows[is_inside_image, 5].astype(np.int64)
        labels = [self.names[class_id] for class_id in class_ids]
        return Detections(xyxy[is_inside_image], rows[is_inside_image, 4], class_ids, labels)


def candidate_rows(output: NDArray[np.float32], head: Head, min_score: float) -> Rows:
    """Return the rows that reach `min_score`. `output` is (300, 6), or (4 + classes, anchors) for the NMS head."""
    if head == "nms-free":
        return output[output[:, 4] >= min_score]
    rows = select_top_anchors(output, head, min_score)
    centers = rows[:, :2].copy()
    half_sizes = rows[:, 2:4] / 2
    rows[:, :2] = centers - half_sizes
    rows[:, 2:4] = centers + half_sizes
    return rows


def select_top_anchors(output: NDArray[np.float32], head: Head, min_score: float) -> Rows:
    """Return the top-scoring rows of a (4 + classes, anchors) output. Boxes keep the graph's coordinate format."""
    scores = output[4:].ravel()
    top_indices = select_top_indices(scores, head, min_score)
    class_ids, anchors = np.divmod(top_indices, output.shape[1])
    return np.vstack([output[:4, anchors], scores[top_indices], class_ids], dtype=np.float32).T


def select_top_indices(values: NDArray[np.float32], head: Head, min_value: float) -> NDArray[np.intp]:
    """Return the indices of `values` that reach `min_value`, by descending value, up to `MAX_CANDIDATES[head]`."""
    indices = np.flatnonzero(values >= min_value)
    limit = MAX_CANDIDATES[head]
    if len(indices) > limit:
        indices = indices[np.argpartition(-values[indices], limit)[:limit]]
    return indices[np.argsort(-values[indices], kind="stable")]


def apply_nms(rows: Rows, max_iou: float) -> Rows:
    """Apply greedy per-class non-maximum suppression, and return at most `MAX_DETECTIONS` rows."""

    def find_overlaps(first: Rows, second: Rows) -> NDArray[np.bool_]:
        return (pairwise_iou(first[:, :4], second[:, :4]) > max_iou) & (first[:, 5, None] == second[:, 5])

    kept = rows[:0]
    for start in range(0, len(rows), NMS_BLOCK_SIZE):
        block = rows[start : start + NMS_BLOCK_SIZE]
        block = block[~find_overlaps(kept, block).any(axis=0)]
        suppresses = np.triu(find_overlaps(block, block), 1)
        is_kept = np.ones(len(block), bool)
        for i in np.flatnonzero(suppresses.any(axis=1)):
            if is_kept[i]:
                is_kept &= ~suppresses[i]
        kept = np.concatenate([kept, block[is_kept]])
        if len(kept) >= MAX_DETECTIONS:
            break
    return kept[:MAX_DETECTIONS]
