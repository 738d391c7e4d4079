"""Validation and conversion of the image types that `Detector` accepts."""

from os import PathLike
from pathlib import Path

import av
import numpy as np
from PIL import Image

from serve.base.errors import LowsightError
from serve.media.images import Pixels, convert_pillow_image, read_image, read_size_and_orientation, to_rgb8
from serve.media.resize import fit_size, get_image_size, resize_image
from serve.media.video.display import normalize_frame

ImageInput = np.ndarray | Image.Image | av.VideoFrame | str | PathLike
"""An array that `convert_array` accepts, a Pillow image, a video frame, or the path of an image file."""


def validate_image(image: ImageInput) -> Pixels | av.VideoFrame | Path:
    """Convert `image` to an RGB array, a video frame or a `Path`. Files are not read."""
    if isinstance(image, str | PathLike):
        return Path(image)
    if isinstance(image, av.VideoFrame):
        return normalize_frame(image)
    if isinstance(image, Image.Image):
        return convert_pillow_image(image)
    return convert_array(image)


def convert_array(pixels: np.ndarray) -> Pixels:
    """Convert a colour array of uint8 or uint16, or a grey array of any numeric type, to 8-bit RGB.

    The result may share memory with `pixels`.
    """
    array = np.asanyarray(pixels)
    channel_count = array.shape[2] if array.ndim == 3 else int(array.ndim == 2)
    is_grayscale = channel_count == 1 and array.dtype.kind in "uif"
    # The range of float colour is ambiguous: 0 to 1, 0 to 255, or standardised.
    is_color = channel_count in (3, 4) and array.dtype.kind == "u" and array.itemsize <= 2
    if not array.size or not (is_grayscale or is_color):
        hint = " Pass several images as a list." if array.ndim == 4 else ""
        raise LowsightError(
            "Expected uint8 or uint16 pixels shaped (height, width, 3 or 4), or any numbers shaped (height, width), "
            f"but got {array.dtype} shaped {array.shape}.{hint}"
        )
    return to_rgb8(array)


def get_display_size(image: Pixels | av.VideoFrame | Path) -> tuple[int, int]:
    """Return the (width, height) of `image` as displayed."""
    return read_size_and_orientation(image)[0] if isinstance(image, Path) else get_image_size(image)


def load_rgb(image: ImageInput, max_side: int | None = None) -> Pixels:
    """Read or convert `image` to an RGB array, downscaled if a side exceeds `max_side`."""
    pixels = validate_image(image)
    if isinstance(pixels, Path):
        pixels = read_image(pixels)
    longer_side = max(get_image_size(pixels))
    max_side = min(max_side or longer_side, longer_side)
    return np.ascontiguousarray(resize_image(pixels, fit_size(get_image_size(pixels), (max_side, max_side))))
