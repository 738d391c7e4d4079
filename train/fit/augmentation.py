"""Augmenting one training image: a mosaic of scaled, flipped and colour-jittered tiles, with their boxes."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from serve.detections import compute_box_areas
from serve.media.images import Pixels
from serve.model.letterbox import PAD_VALUE
from train.config import Augment

# A box is dropped if cropping leaves less than this fraction of its area.
MIN_VISIBLE_FRACTION = 0.2
# The kinds of box. UNLABELLED covers a whole image in which its class is not annotated.
OBJECT, IGNORED, UNLABELLED = range(3)
_LEVELS = np.arange(256)


class Tile(NamedTuple):
    """A source image. `boxes` has a row of x1, y1, x2, y2 in pixels, class and kind for each box."""

    rgb: Pixels
    boxes: np.ndarray
    focus: int | None = None
    """The index of a box that the crop must contain."""


def compose_mosaic(
    tiles: Sequence[Tile], canvas_wh: tuple[int, int], settings: Augment, rng: np.random.Generator
) -> tuple[Pixels, np.ndarray]:
    """Fill a canvas with one tile, or with four that meet at a random point. Return the image and its boxes."""
    width, height = canvas_wh
    regions = [(0, 0, width, height)]
    if len(tiles) > 1:
        x, y = (rng.uniform(0.275, 0.725, 2) * canvas_wh).astype(int).tolist()
        regions = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
    canvas = np.empty((height, width, 3), np.uint8)
    boxes = []
    for tile, position in zip(tiles, rng.permutation(len(regions)), strict=True):
        left, top, right, bottom = regions[position]
        view, rows = _crop_tile(tile, (right - left, bottom - top), len(tiles) > 1, settings, rng)
        canvas[top:bottom, left:right] = view
        boxes.append(rows + np.array([left, top, left, top, 0, 0]))
    return _jitter_hsv(canvas, settings.hsv, rng), np.concatenate(boxes).astype(np.float32)


def _crop_tile(
    tile: Tile, view_wh: tuple[int, int], in_mosaic: bool, settings: Augment, rng: np.random.Generator
) -> tuple[Pixels, np.ndarray]:
    zoom = float(np.exp(rng.uniform(*np.log(settings.zoom))))
    view = np.array(view_wh)
    zoomed = np.array(tile.rgb.shape[1::-1]) * zoom
    margin = view - zoomed
    if in_mosaic:
        point = rng.uniform(0, zoomed)
        if tile.focus is not None:
            point = tile.boxes[tile.focus, :4].reshape(2, 2).mean(axis=0) * zoom
        offset = (view * rng.uniform(0.25, 0.75, 2) - point).clip(np.minimum(margin, 0), np.maximum(margin, 0))
    else:
        offset = margin * rng.random(2) + view * rng.uniform(-1, 1, 2) * settings.translate

    # OpenCV maps the centres of pixels, and boxes are measured from their corners.
    matrix = np.column_stack([np.eye(2) * zoom, offset + (zoom - 1) / 2])
    rgb = cv2.warpAffine(tile.rgb, matrix, view_wh, borderValue=(PAD_VALUE,) * 3)
    unclipped_xyxy = tile.boxes[:, :4] * zoom + np.tile(offset, 2)
    xyxy = unclipped_xyxy.clip(0, np.tile(view, 2))
    is_visible = (compute_box_areas(xyxy) > MIN_VISIBLE_FRACTION * compute_box_areas(unclipped_xyxy)) | (
        tile.boxes[:, 5] != OBJECT
    )
    rows = np.column_stack([xyxy, tile.boxes[:, 4:]])[is_visible & (xyxy[:, 2:] - xyxy[:, :2] > 1).all(axis=1)]
    if rng.random() < settings.flip:
        rgb = cv2.flip(rgb, 1)
        rows[:, [0, 2]] = view_wh[0] - rows[:, [2, 0]]
    return rgb, rows


def _jitter_hsv(rgb: Pixels, limits: tuple[float, float, float], rng: np.random.Generator) -> Pixels:
    if not any(limits):
        return rgb
    hue, saturation, value = rng.uniform(-1, 1, 3) * limits
    table = np.column_stack([(_LEVELS + 180 * hue) % 180, _LEVELS * (1 + saturation), _LEVELS * (1 + value)])
    hsv = cv2.LUT(cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV), table.clip(0, 255).astype(np.uint8)[None])
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
