"""The two losses as plain torch modules."""

from train.losses.adaptive_focal import AdaptiveFocalLoss
from train.losses.smooth_ciou import SmoothCIoULoss

__all__ = ["AdaptiveFocalLoss", "SmoothCIoULoss"]
