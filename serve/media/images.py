"""Image decoding to 8-bit RGB arrays, shared by training and inference."""

import math
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import av
import numpy as np
import pillow_heif
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from serve.base.console import warn_once
from serve.base.errors import LowsightError
from serve.media import tiff
from serve.media.high_bit_depth import SAMPLING_STEP, read_thermal_avif, read_thermal_heif
from serve.media.normalization import is_raw_thermal, normalize_levels

Pixels = NDArray[np.uint8]

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".pgm", ".ppm"),
    *(".heic", ".heif", ".hif"),
}
# The allowlist stops Pillow from passing a misnamed PostScript file to Ghostscript.
PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "AVIF", "PPM", "HEIF")
MAX_PIXELS = 120_000_000
JPEG_END_MARKER = b"\xff\xd9"
# The transform that makes an image upright, by EXIF orientation.
TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImageError(LowsightError):
    """An image file is missing, damaged, too large or in an unsupported format."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read the image {path}: {reason}.")
        self.reason = reason


def is_image(path: Path) -> bool:
    """Return True if `path` has an image suffix."""
    return path.suffix.lower() in IMAGE_SUFFIXES


def read_size_and_orientation(path: Path) -> tuple[tuple[int, int], int]:
    """Return the (width, height) after EXIF rotation, and the EXIF orientation. Reads only the header."""
    with _open_image(path) as image:
        orientation = _get_orientation(image)
        # Pillow's TIFF reader already reports the rotated size.
        swaps_axes = orientation in (5, 6, 7, 8) and image.format != "TIFF"
        return ((image.height, image.width) if swaps_axes else image.size), orientation


def read_image(path: Path, min_side: int | None = None) -> Pixels:
    """Return the upright RGB image. A JPEG may be decoded at reduced size, down to a longer side of `min_side`."""
    with _open_image(path) as image:
        # The additional images of a HEIF or a multi-picture JPEG (MPO) are depth and gain maps.
        if image.format not in ("HEIF", "MPO") and getattr(image, "is_animated", False):
            warn_once(f"{path} contains several images. Only the first is read; save them separately or as a video.")
        if min_side and image.format != "HEIF":  # For HEIF, `draft` selects the thumbnail.
            width, height = (math.ceil(side * min_side / max(image.size)) for side in image.size)
            image.draft("RGB", (width, height))
        orientation = _get_orientation(image)
        if image.format in ("JPEG", "MPO"):
            rgb = _decode_jpeg(path, image)
        elif _has_16_bit_color(image):
            rgb = _decode_16_bit_color(path, image)
        elif image.format in ("AVIF", "HEIF") and not image.mode.startswith("I"):
            rgb = _decode_avif_or_heif(path, image)
        elif image.format == "TIFF":
            return convert_pillow_image(image)  # Pillow applies a TIFF's orientation as it loads.
        else:
            rgb = convert_pillow_image(image)
    # `ImageOps.exif_transpose` also rewrites the EXIF data, which fails on any tag of an unexpected type.
    return rgb if orientation == 1 else np.asarray(Image.fromarray(rgb).transpose(TRANSPOSITIONS[orientation]))


def convert_pillow_image(image: Image.Image) -> Pixels:
    """Convert a Pillow image of any mode to 8-bit RGB."""
    if image.mode.startswith(("I", "F", "L")) and len(image.getbands()) == 1:
        samples = tiff.read_samples(image) if isinstance(image, TiffImagePlugin.TiffImageFile) else np.asarray(image)
        if image.format == "PPM" and image.mode == "I":  # Pillow widens a 16-bit PGM to int32.
            samples = samples.astype(np.uint16)
        return to_rgb8(samples, _get_nodata(image))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGBA").convert("RGB"))


def encode_jpeg(rgb: Pixels, quality: int) -> bytes:
    """Return `rgb` encoded as JPEG, with 4:2:0 chroma subsampling."""
    return simplejpeg.encode_jpeg(np.ascontiguousarray(rgb), quality, colorsubsampling="420", fastdct=False)


def to_rgb8(pixels: np.ndarray, nodata: float | None = None, bit_depth: int = 16) -> Pixels:
    """Convert grey, RGB or RGBA pixels to 8-bit RGB. Any type but uint8 goes through `normalize_levels`."""
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    pixels = pixels[..., :3]
    if pixels.dtype != np.uint8:
        pixels = normalize_levels(pixels, nodata, bit_depth)
    return np.ascontiguousarray(np.repeat(pixels, 3, axis=2) if pixels.shape[2] == 1 else pixels)


def _get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation in the header, or 1 if it is missing or invalid."""
    with suppress(SyntaxError, LookupError, TypeError, ValueError, struct.error):
        # Pillow's PNG reader decodes the whole image to look for a late EXIF chunk; the base class does not.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        if orientation in TRANSPOSITIONS:
            return int(orientation)
    return 1


def _get_nodata(image: Image.Image) -> float | None:
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return tiff.get_nodata(image)
    transparent_level = image.info.get("transparency")
    return transparent_level if isinstance(transparent_level, int) else None


def _decode_jpeg(path: Path, image: ImageFile.ImageFile) -> Pixels:
    """Decode at the size of `image`, which `draft` may have reduced."""
    content = path.read_bytes()
    # Some cameras omit the end marker. simplejpeg still rejects a file that lacks image data.
    terminated = content + JPEG_END_MARKER
    error_message = ""
    if image.mode != "CMYK":
        try:  # The same pixels as Pillow's, in half the time.
            return simplejpeg.decode_jpeg(terminated, min_width=image.width, min_height=image.height)
        except ValueError as error:
            error_message = str(error)
    rgb = convert_pillow_image(image)  # Pillow accepts non-standard files, and rejects truncated ones.
    if "premature end of data" in error_message:
        warn_once(f"{path} is truncated before its end marker, so part of the image is blank. Copy it again.")
    return rgb


def _decode_avif_or_heif(path: Path, image: Image.Image) -> Pixels:
    """Decode with Pillow, which reduces to 8 bits. Decode again at full depth if the result looks like thermal data."""
    rgb = convert_pillow_image(image)
    subsampled = rgb[::SAMPLING_STEP, ::SAMPLING_STEP]
    if np.ptp(subsampled, axis=2).max() > 1 or not is_raw_thermal(subsampled, bit_depth=8):
        return rgb
    thermal = read_thermal_heif(path) if image.format == "HEIF" else read_thermal_avif(path, image.size)
    return rgb if thermal is None else to_rgb8(thermal[0], bit_depth=thermal[1])


def _has_16_bit_color(image: ImageFile.ImageFile) -> bool:
    if image.mode not in ("RGB", "RGBA") or not image.tile:
        return False
    decoder, _, _, arguments = image.tile[0]
    if decoder.startswith("ppm") and isinstance(arguments, tuple):
        return int(arguments[-1]) > 255  # The header's maximum value.
    return re.search(";16[BLN]", str(arguments)) is not None


def _decode_16_bit_color(path: Path, image: Image.Image) -> Pixels:
    """Decode with FFmpeg, because Pillow drops the low byte of 16-bit colour."""
    with path.open("rb") as file, av.open(file, "r") as container:
        return to_rgb8(next(container.decode(video=0)).to_ndarray(format="rgb48le"), _get_nodata(image))


@contextmanager
def _open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Open `path` with Pillow, and convert any decoding error in the block to `UnreadableImageError`."""
    size_limit_reason = f"it is over the limit of {MAX_PIXELS // 10**6} megapixels"
    try:
        with Image.open(path, formats=PILLOW_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableImageError(path, size_limit_reason)
            yield image
    except UnidentifiedImageError as error:
        reason = "it is empty, damaged or not an image"
        if sample_type := tiff.describe_samples(path):
            reason = (
                f"this TIFF of {sample_type} samples is unsupported or damaged. "
                "Save one channel of uint16 or float32, or RGB of uint8 or uint16"
            )
        raise UnreadableImageError(path, reason) from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(path, size_limit_reason) from error
    except (OSError, ValueError, TypeError, SyntaxError, EOFError, RuntimeError, av.FFmpegError) as error:
        raise UnreadableImageError(path, getattr(error, "strerror", None) or str(error).strip()) from error


pillow_heif.register_heif_opener()
# `MAX_PIXELS` is enforced instead, and exceeds Pillow's warning threshold.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
