"""YOLOv10's two-head loss with smooth CIoU and Adaptive Focal Loss in place of CIoU and cross-entropy."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from serve.model.decoding import HEADS, Head
from train.config import TrainConfig
from train.data.dataset import ANY_CLASS
from train.losses import AdaptiveFocalLoss
from train.model.assigner import Assigner, select_indices
from train.model.batch import Batch
from train.model.scheduled_box_loss import ScheduledBoxLoss
from train.model.ultralytics_api import DetectionModel, DFLoss, bbox2dist, dist2bbox

BOX_GAIN = 7.5
DFL_GAIN = 1.5
# The weight of the one-to-many head's loss: in the first epoch and, if `decay_heads` is set, in the last.
ONE_TO_MANY_WEIGHTS = (0.8, 0.1)


class Criterion(nn.Module):
    """The training loss of both heads. It never synchronises with the host, so a CUDA graph can replay it.

    Each head has its own k, α and p̂. They are buffers, so the state dict is enough to resume.
    """

    def __init__(self, model: DetectionModel, config: TrainConfig) -> None:
        super().__init__()
        self.config = config
        settings = config.class_loss
        head = model.model[-1]
        self.box_losses = [ScheduledBoxLoss(config.box_loss, config.batch) for _ in HEADS]
        self.class_losses = [
            AdaptiveFocalLoss(settings.form, settings.adaptive_alpha, settings.adaptive_gamma) for _ in HEADS
        ]
        # This attribute's name is a key in the state of interrupted runs.
        self.stateful = nn.ModuleList([*self.box_losses, *self.class_losses]).to(next(model.parameters()).device)
        self._strides = head.stride.tolist()
        self._dfl = DFLoss(head.reg_max)
        self._one_to_many_weight = ONE_TO_MANY_WEIGHTS[0]
        options = {"num_classes": head.nc, "alpha": 0.5, "beta": config.assigner.iou_power, "stride": self._strides}
        options["reg_max"] = head.reg_max
        self._assigners = Assigner(topk=7, topk2=1, **options), Assigner(topk=config.assigner.top_k, **options)

    def start_epoch(self, epoch: int) -> None:
        """Advance the box loss's warm-up and the heads' weights to `epoch`, which counts from 0."""
        for loss in self.box_losses:
            loss.start_epoch(epoch)
        if self.config.optimiser.decay_heads:
            last_epoch = max(int(self.config.epochs) - 1, 1)
            self._one_to_many_weight = float(np.interp(epoch, [0, last_epoch], ONE_TO_MANY_WEIGHTS))

    @property
    def graph_key(self) -> Hashable:
        """The values that `start_epoch` changes. A CUDA graph is valid only while they stay the same."""
        return self.box_losses[0].distance, self.box_losses[0].aspect, self._one_to_many_weight

    def forward(self, outputs: dict[str, dict[str, Any]], batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the total loss, and each head's detached box, class and distribution focal loss, shaped (2, 3)."""
        centres, strides = self._make_anchors(outputs["one2many"]["feats"])
        class_count = outputs["one2many"]["scores"].shape[1]
        masks = [_mask_regions(boxes, centres, strides, class_count) for boxes in (batch.ignored, batch.unlabelled)]
        one_to_one = self._compute_head_losses(0, outputs["one2one"], batch.objects, masks, centres, strides)
        one_to_many = self._compute_head_losses(1, outputs["one2many"], batch.objects, masks, centres, strides)
        losses = one_to_one * (1 - self._one_to_many_weight) + one_to_many * self._one_to_many_weight
        return losses.sum() * len(batch.objects), torch.stack([one_to_one, one_to_many]).detach()

    def _make_anchors(self, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return each anchor's centre, in grid cells of its level, and that level's stride."""
        centres = []
        strides = []
        for level, stride in zip(levels, self._strides, strict=True):
            rows, columns = (torch.arange(size, device=level.device) + 0.5 for size in level.shape[2:])
            centres.append(torch.cartesian_prod(rows, columns).flip(1))
            strides.append(torch.full_like(centres[-1][:, :1], stride))
        return torch.cat(centres), torch.cat(strides)

    def _compute_head_losses(
        self, head: int, raw: dict[str, Any], objects: Tensor, masks: list[Tensor], centres: Tensor, strides: Tensor
    ) -> Tensor:
        # In half precision the sums overflow, and box edges are off by whole pixels.
        distributions, logits = (raw[key].float().transpose(1, 2).contiguous() for key in ("boxes", "scores"))
        # The one-to-one head may have run on only the first images of the batch.
        objects, ignored, unlabelled = (tensor[: len(logits)] for tensor in (objects, *masks))
        bin_count = self._dfl.reg_max
        boxes = objects[..., :4]

        def decode_boxes(distributions: Tensor, centres: Tensor) -> Tensor:
            probabilities = distributions.unflatten(-1, (4, bin_count)).softmax(-1)
            return dist2bbox(probabilities @ torch.arange(float(bin_count), device=logits.device), centres, xywh=False)

        with torch.no_grad():
            predicted = decode_boxes(distributions, centres) * strides
            is_used = boxes.sum(2, keepdim=True) > 0
            _, targets, scores, is_positive, _ = self._assigners[head](
                logits.sigmoid(), predicted, centres * strides, objects[..., 4:], boxes, is_used, strides.flatten()
            )
        score_sum = scores.sum().clamp(min=1)
        is_unknown = ignored | (unlabelled & ~is_positive[..., None])
        class_loss = (self.class_losses[head](logits, scores) * ((scores > 0) | ~is_unknown)).sum()

        image, anchor = (index.flatten() for index in select_indices(is_positive))
        distributions = distributions[image, anchor]
        targets = targets[image, anchor] / strides[anchor]
        weight = scores[image, anchor].sum(-1)
        centres = centres[anchor]
        box_loss = self.box_losses[head](decode_boxes(distributions, centres), targets, is_positive[image, anchor])
        dfl = self._dfl(distributions.view(-1, bin_count), bbox2dist(centres, targets, bin_count - 1)).squeeze(-1)
        box_loss = (box_loss * weight).sum()
        dfl = (dfl * weight).sum()
        return torch.stack([BOX_GAIN * box_loss, self.config.class_loss.gain * class_loss, DFL_GAIN * dfl]) / score_sum

    def finish_epoch(self, epoch: int) -> dict[Head, dict[str, float]]:
        """Fit the knee if `epoch` ends the warm-up, and return each head's adaptive values."""
        for loss in self.box_losses:
            loss.finish_epoch(epoch)
        return {
            head: {
                "k": float(box_loss.knee),
                "share_past_knee": box_loss.get_fraction_past_knee(),
                "p_hat": float(class_loss.p_hat),
                "gamma": float(class_loss.gamma),
            }
            for head, box_loss, class_loss in zip(HEADS, self.box_losses, self.class_losses, strict=True)
        }


def _mask_regions(boxes: Tensor, centres: Tensor, strides: Tensor, class_count: int) -> Tensor:
    """Return a mask (images, anchors, classes) that is True where an anchor's cell overlaps a box of that class."""
    left, top = ((centres - 0.5) * strides).T[..., None]
    right, bottom = ((centres + 0.5) * strides).T[..., None]
    x1, y1, x2, y2, class_ids = boxes[:, None].unbind(-1)
    overlaps = (right > x1) & (bottom > y1) & (left < x2) & (top < y2)
    has_class = (class_ids.mT == torch.arange(class_count, device=boxes.device)) | (class_ids.mT == ANY_CLASS)
    return overlaps.float() @ has_class.float() > 0
