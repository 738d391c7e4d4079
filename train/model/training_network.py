"""YOLOv10's forward pass for training, with less work than ultralytics' own."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from train.model.ultralytics_api import DetectionModel


class TrainingNetwork(nn.Module):
    """Outputs both heads' raw predictions, the NMS-free head's for only the first `nms_free_fraction` of a batch.

    That head takes a fifth of a training step, and its input is detached, so no other layer's gradient changes.
    """

    def __init__(self, model: DetectionModel, nms_free_fraction: float) -> None:
        super().__init__()
        self.model = model
        self._nms_free_fraction = nms_free_fraction

    def forward(self, images: Tensor) -> dict[str, dict[str, Any]]:
        """Run `images`, scaled to [0, 1]. The outputs have the keys and shapes of ultralytics' own."""
        *layers, head = self.model.model
        saved: dict[int, Tensor] = {-1: images}
        for layer in layers:
            saved[-1] = layer(saved[layer.f] if isinstance(layer.f, int) else [saved[i] for i in layer.f])
            if layer.i in self.model.save:
                saved[layer.i] = saved[-1]
        levels = [saved[i] for i in head.f]
        nms_free_count = math.ceil(len(images) * self._nms_free_fraction)
        return {
            "one2many": _run_head(levels, **head.one2many),
            "one2one": _run_head([level[:nms_free_count].detach() for level in levels], **head.one2one),
        }


def _run_head(levels: list[Tensor], box_head: nn.ModuleList, cls_head: nn.ModuleList) -> dict[str, Any]:
    def run_branches(branches: nn.ModuleList) -> Tensor:
        # Concatenating in channels-last order keeps the gradients in that layout, which avoids slow kernels.
        rows = [branch(level).permute(0, 2, 3, 1).flatten(1, 2) for branch, level in zip(branches, levels, strict=True)]
        return torch.cat(rows, 1).mT

    return {"boxes": run_branches(box_head), "scores": run_branches(cls_head), "feats": levels}
