"""A training batch, in the layout that the loss takes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from serve.model.letterbox import STRIDES

MIN_SLOTS = 64


class Batch(NamedTuple):
    """uint8 images (N, 3, H, W), and their boxes (N, slots, 5) as x1, y1, x2, y2 and class id, padded with zeros."""

    images: Tensor
    objects: Tensor
    ignored: Tensor
    """Crowds, difficult objects and DontCare regions, which count neither as positives nor as negatives."""
    unlabelled: Tensor
    """Regions where a class is not labelled. There, only the positives of other classes are negatives for it."""

    @classmethod
    def collate(cls, images: Tensor, *boxes: list[Tensor]) -> "Batch":
        """Pad and stack each image's boxes. `boxes` follows the order of the fields."""
        return cls(images, *(pad_sequence(rows, batch_first=True) for rows in boxes))

    @property
    def pair_count(self) -> int:
        """The number of box-anchor pairs, including padding."""
        height, width = self.images.shape[2:]
        return self.objects.shape[:2].numel() * sum((height // stride) * (width // stride) for stride in STRIDES)

    def pad_to_power_of_two(self) -> "Batch":
        """Pad the box slots to a power of two, so that few CUDA graphs cover all batches."""
        return Batch(self.images, *map(_pad_slots, self[1:]))

    def to(self, device: torch.device) -> "Batch":
        """Copy the batch to `device` asynchronously."""
        if device.type != "cuda":
            return self
        return Batch(*(tensor.pin_memory().to(device, non_blocking=True) for tensor in self))


def _pad_slots(boxes: Tensor) -> Tensor:
    slot_count = max(MIN_SLOTS, 1 << (boxes.shape[1] - 1).bit_length())
    return pad(boxes, (0, 0, 0, slot_count - boxes.shape[1]))
