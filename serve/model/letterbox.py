"""Letterbox preprocessing, and the inverse mapping of boxes to source pixels."""

import math
from dataclasses import dataclass

import av
import numpy as np
from numpy.typing import NDArray

from serve.media.images import Pixels
from serve.media.resize import fit_size, resize_image

STRIDES = (8, 16, 32)
STRIDE = max(STRIDES)
PAD_VALUE = 114
MAX_DETECTIONS = 300
# The graph's top-k needs `MAX_DETECTIONS` anchors. `MIN_SIDE` is the smallest square input that has as many.
MIN_SIDE = 128
MAX_SIDE = 4096

InputSize = int | tuple[int, int]
"""The longer side, with the other set by the image's aspect ratio; or a fixed (height, width)."""


def round_up_side(side: int) -> int:
    """Round `side` up to a multiple of `STRIDE`, and clamp it to the range from `MIN_SIDE` to `MAX_SIDE`."""
    return min(max(math.ceil(side / STRIDE) * STRIDE, MIN_SIDE), MAX_SIDE)


def validate_side(side: int) -> int:
    """Return `side` if it is a valid input side. Otherwise raise a `ValueError` that suggests one."""
    if side != round_up_side(side):
        raise ValueError(
            f"{side} is not a multiple of {STRIDE} from {MIN_SIDE} to {MAX_SIDE}; try {round_up_side(side)}"
        )
    return side


@dataclass(frozen=True)
class Letterbox:
    """The geometry of an aspect-preserving resize, centred on grey padding."""

    source_wh: tuple[int, int]
    scaled_wh: tuple[int, int]
    input_wh: tuple[int, int]

    @classmethod
    def fit(cls, source_wh: tuple[int, int], size: InputSize) -> "Letterbox":
        """Compute the resize and padding that fit an image of `source_wh` into the input `size`."""
        max_height, max_width = (size, size) if isinstance(size, int) else size
        width, height = fit_size(source_wh, (max_width, max_height))
        if not isinstance(size, int):
            return cls(source_wh, (width, height), (max_width, max_height))
        return cls(source_wh, (width, height), (round_up_side(width), round_up_side(height)))

    @property
    def offset_xy(self) -> tuple[int, int]:
        return (self.input_wh[0] - self.scaled_wh[0]) // 2, (self.input_wh[1] - self.scaled_wh[1]) // 2

    def scale_image(self, image: Pixels | av.VideoFrame) -> Pixels:
        """Return `image` as RGB at `scaled_wh`, without padding."""
        return resize_image(image, self.scaled_wh)

    def apply(self, image: Pixels | av.VideoFrame) -> Pixels:
        """Return `image` resized and padded to `input_wh`."""
        left, top = self.offset_xy
        width, height = self.scaled_wh
        canvas = np.full((self.input_wh[1], self.input_wh[0], 3), PAD_VALUE, np.uint8)
        canvas[top : top + height, left : left + width] = self.scale_image(image)
        return canvas

    def restore_boxes(self, xyxy: NDArray[np.float32]) -> NDArray[np.float32]:
        """Map boxes from input pixels to source pixels, clipped to the image."""
        source = np.tile(self.source_wh, 2)
        restored = (xyxy - np.tile(self.offset_xy, 2)) * source / np.tile(self.scaled_wh, 2)
        return restored.clip(0, source).astype(np.float32)


def to_float_nchw(batch: Pixels, out: NDArray[np.float32] | None = None) -> NDArray[np.float32]:
    """Convert a uint8 (N, H, W, 3) batch to the graph's float32 (N, 3, H, W) input, from 0 to 1."""
    return np.divide(batch.transpose(0, 3, 1, 2), 255, out=out, dtype=np.float32, order="C")
