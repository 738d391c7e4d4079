"""ultralytics' task-aligned assignment of anchors to labelled boxes, in a form that a CUDA graph can replay."""

import math
from typing import Any

import torch
from torch import Tensor

from train.model.ultralytics_api import TaskAlignedAssigner

# Dense assignment takes about this many bytes for each box-anchor pair, and may use this fraction of GPU memory.
BYTES_PER_PAIR = 128
MAX_MEMORY_FRACTION = 1 / 8


def get_gpu_memory(device: torch.device) -> float:
    """Return the GPU's total memory in bytes, or infinity for any other device."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else math.inf


def fits_in_memory(pair_count: int, device: torch.device) -> bool:
    """Return True if dense assignment of `pair_count` box-anchor pairs fits in the memory of `device`."""
    return pair_count * BYTES_PER_PAIR <= MAX_MEMORY_FRACTION * get_gpu_memory(device)


def is_dense(pair_count: int, device: torch.device) -> bool:
    """Return True if all box-anchor pairs are computed, so that tensor shapes do not depend on the data."""
    return device.type != "cpu" and fits_in_memory(pair_count, device)


def select_indices(mask: Tensor) -> tuple[Tensor, ...]:
    """Return indices that include every True entry of `mask`.

    On a GPU with enough memory they cover the whole tensor: `nonzero` synchronises with the host, and varies in shape.
    """
    if not is_dense(mask.numel(), mask.device):
        return mask.nonzero(as_tuple=True)
    return torch.meshgrid(*(torch.arange(size, device=mask.device) for size in mask.shape), indexing="ij")


class Assigner(TaskAlignedAssigner):
    """Computes the stock assignment with no transfer between host and device."""

    def forward(
        self,
        scores: Tensor,
        predicted: Tensor,
        centres: Tensor,
        class_ids: Tensor,
        boxes: Tensor,
        is_used: Tensor,
        strides: Tensor,
    ) -> tuple[Tensor, ...]:
        """Return each anchor's target class, box and scores, whether it is a positive, and the index of its box."""
        arguments = scores, predicted, centres, class_ids, boxes, is_used
        if not (boxes.numel() and is_dense(is_used.numel() * len(centres), boxes.device)):
            return super().forward(*arguments, strides)
        # The stock method splits a large batch by box counts that it copies to the host.
        self.bs, self.n_max_boxes = boxes.shape[:2]
        self.anc_strides = strides
        return self._forward(*arguments)

    def get_box_metrics(
        self, scores: Tensor, predicted: Tensor, class_ids: Tensor, boxes: Tensor, is_inside: Tensor, **_: Any
    ) -> tuple[Tensor, Tensor]:
        """Return the alignment metric and the IoU of each box-anchor pair. Both are 0 for anchors outside the box."""
        is_inside = is_inside.bool()
        entries = select_indices(is_inside)
        image, box, anchor = entries
        overlap = self.iou_calculation(boxes[image, box], predicted[image, anchor]).where(is_inside[entries], 0)
        score = scores[image, anchor, class_ids[image, box, 0].long()]
        alignments = predicted.new_zeros(is_inside.shape)
        overlaps = predicted.new_zeros(is_inside.shape)
        alignments[entries] = score**self.alpha * overlap**self.beta
        overlaps[entries] = overlap
        return alignments, overlaps
