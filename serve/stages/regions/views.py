"""Views and regions of an image, and cropping them for the model."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product

import av
import numpy as np

from serve.detections import Detections
from serve.media.images import Pixels
from serve.media.resize import get_image_size, get_planes
from serve.model.decoding import Decoder, Rows
from serve.model.letterbox import STRIDE, InputSize, Letterbox, round_up_side

Box = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels."""

# Adjacent tiles overlap by at least this fraction of the input's side, so that a small object is whole in one.
TILE_OVERLAP = 0.15
# Below this downscale factor, tiles detect nothing more.
MIN_TILED_DOWNSCALE = 1.25
_PLANAR_FORMATS = ("yuv420p", "yuvj420p")


@dataclass(frozen=True)
class View:
    """The whole image or one tile, with the letterbox that makes it the model's input."""

    xyxy: Box
    letterbox: Letterbox
    is_tiled: bool = False
    """Tiling is enabled for the image."""

    def to_input(self, xyxy: np.ndarray) -> np.ndarray:
        """Convert boxes from image pixels to input pixels."""
        scale = np.divide(self.letterbox.scaled_wh * 2, self.letterbox.source_wh * 2)
        return (xyxy - self.xyxy[:2] * 2) * scale + self.letterbox.offset_xy * 2

    @cached_property
    def content(self) -> np.ndarray:
        """The box that the image fills in the input. The rest is padding."""
        return self.to_input(np.array(self.xyxy))


@dataclass(frozen=True)
class Region:
    """The input of one run: a whole view, or a window in it."""

    view: View
    window: Box | None = None
    """In input pixels, on multiples of the model's stride, so that objects keep their scale and grid cells."""

    def crop_input(self, image: Pixels | av.VideoFrame) -> Pixels:
        """Crop the model's input from the whole `image`."""
        canvas = self.view.letterbox.apply(_crop(image, self.view.xyxy))
        return np.ascontiguousarray(_crop(canvas, self.window)) if self.window else canvas

    def decode(self, rows: Rows, decoder: Decoder) -> Detections:
        """Convert the model's output `rows` into detections in the pixels of the whole image."""
        if self.window:
            rows = rows + np.array([*self.window[:2] * 2, 0, 0], np.float32)
        detections = decoder(rows, self.view.letterbox)
        return replace(detections, xyxy=detections.xyxy + np.array(self.view.xyxy[:2] * 2, np.float32))


@lru_cache(maxsize=64)
def get_views(size_wh: tuple[int, int], input_size: InputSize, tile: bool) -> tuple[View, ...]:
    """Return the whole view and then, with `tile`, equal overlapping tiles at full resolution."""
    whole = View((0, 0, *size_wh), Letterbox.fit(size_wh, input_size), tile)
    if not tile or max(size_wh) < MIN_TILED_DOWNSCALE * max(whole.letterbox.scaled_wh):
        return (whole,)
    limit_wh = (input_size, input_size) if isinstance(input_size, int) else input_size[::-1]
    (width, lefts), (height, tops) = map(_compute_tile_spans, size_wh, limit_wh)
    input_wh = (round_up_side(width), round_up_side(height)) if isinstance(input_size, int) else limit_wh
    letterbox = Letterbox((width, height), (width, height), input_wh)
    return whole, *(View((x, y, x + width, y + height), letterbox, tile) for y, x in product(tops, lefts))


def _compute_tile_spans(length: int, limit: int) -> tuple[int, list[int]]:
    """Return the tiles' length and their offsets along a side of `length` pixels."""
    if length <= limit:
        return length, [0]
    overlap = TILE_OVERLAP * limit
    count = math.ceil((length - overlap) / (limit - overlap))
    side = min(limit, STRIDE * math.ceil((length + (count - 1) * overlap) / count / STRIDE))
    # Even, for 4:2:0 chroma subsampling.
    starts = [2 * round((length - side) * number / (count - 1) / 2) for number in range(count - 1)]
    return side, [*starts, length - side]


def convert_for_cropping(image: av.VideoFrame) -> av.VideoFrame:
    """Convert `image` to RGB unless tiles can be cropped from its planes. Call it once for all tiles."""
    is_top_down = image.planes[0].line_size > 0  # FFmpeg flips a frame by reading its rows backwards.
    if image.format.name in _PLANAR_FORMATS and is_top_down and not (image.width % 2 or image.height % 2):
        return image
    return image.reformat(format="rgb24", threads=1)


def _crop(image: Pixels | av.VideoFrame, xyxy: Box) -> Pixels | av.VideoFrame:
    left, top, right, bottom = xyxy
    if xyxy == (0, 0, *get_image_size(image)):
        return image
    if isinstance(image, av.VideoFrame) and (image := convert_for_cropping(image)).format.name in _PLANAR_FORMATS:
        part = av.VideoFrame(right - left, bottom - top, image.format.name)
        part.colorspace = image.colorspace
        part.color_range = image.color_range
        for source, target, step in zip(get_planes(image), get_planes(part), (1, 2, 2), strict=True):
            target[:] = source[top // step : bottom // step, left // step : right // step]
        return part
    pixels = image if isinstance(image, np.ndarray) else image.to_ndarray()
    return np.asarray(pixels, np.uint8)[top:bottom, left:right]
