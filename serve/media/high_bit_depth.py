"""Decoding of thermal samples that Pillow or a YUV-to-RGB conversion would reduce to 8 bits."""

import re
from pathlib import Path

import av
import numpy as np
from pillow_heif import open_heif

from serve.media.normalization import is_raw_thermal

SAMPLING_STEP = 4


def read_thermal_plane(frame: av.VideoFrame) -> np.ndarray | None:
    """Return the grey levels of a planar frame of over 8 bits that holds raw thermal data, or None for any other."""
    if not re.fullmatch(r"(yuva?4\d\dp|gbra?p|gray)(9|1\d)le", frame.format.name):
        return None
    bit_depth = frame.format.components[0].bits
    levels, *other_planes = (
        np.frombuffer(plane, "<u2").reshape(plane.height, -1)[:, : plane.width] for plane in frame.planes[:3]
    )
    subsampled = np.s_[::SAMPLING_STEP, ::SAMPLING_STEP]
    neutral = levels[subsampled].astype(np.int32) if frame.format.is_rgb else np.int32(2 ** (bit_depth - 1))
    tolerance = 2 ** (bit_depth - 8)  # One 8-bit level.
    if any(np.abs(plane[subsampled] - neutral).max() > tolerance for plane in other_planes):
        return None
    is_limited_range = not frame.format.is_rgb and frame.color_range != av.video.reformatter.ColorRange.JPEG
    black_level = 16 * tolerance if is_limited_range else 0
    return levels if is_raw_thermal(levels[subsampled], bit_depth, black_level) else None


def read_thermal_avif(path: Path, size_wh: tuple[int, int]) -> tuple[np.ndarray, int] | None:
    """Return the stored grey levels and the bit depth of an AVIF file of raw thermal data, or None for any other."""
    with path.open("rb") as file, av.open(file, "r") as container:
        frame = next(container.decode(video=0))
    # FFmpeg gives only one tile of a grid image.
    levels = read_thermal_plane(frame) if (frame.width, frame.height) == size_wh else None
    return None if levels is None else (levels, frame.format.components[0].bits)


def read_thermal_heif(path: Path) -> tuple[np.ndarray, int] | None:
    """Return the upright grey levels and the bit depth of a HEIF file of raw thermal data, or None for any other."""
    image = open_heif(path, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    bit_depth = image.info["bit_depth"]
    if bit_depth <= 8:
        return None
    levels = np.array(image)[..., 1]
    return (levels, bit_depth) if is_raw_thermal(levels, bit_depth) else None
