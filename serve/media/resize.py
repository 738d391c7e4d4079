"""The size and planes of an image, and resizing with FFmpeg's scaler."""

import threading

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from serve.media.images import Pixels

_thread_local = threading.local()


def get_image_size(image: Pixels | av.VideoFrame) -> tuple[int, int]:
    """Return the width and height of `image`."""
    return (image.shape[1], image.shape[0]) if isinstance(image, np.ndarray) else (image.width, image.height)


def get_planes(frame: av.VideoFrame) -> list[np.ndarray]:
    """Return writable views of the planes of an 8-bit planar frame."""
    return [np.asarray(plane).reshape(-1, plane.line_size)[: plane.height, : plane.width] for plane in frame.planes]


def fit_size(source_wh: tuple[int, int], max_wh: tuple[int, int]) -> tuple[int, int]:
    """Return the largest size within `max_wh` that has the aspect ratio of `source_wh`."""
    scale = min(max_wh[0] / source_wh[0], max_wh[1] / source_wh[1])
    return max(1, round(source_wh[0] * scale)), max(1, round(source_wh[1] * scale))


def resize_image(image: Pixels | av.VideoFrame, size_wh: tuple[int, int]) -> Pixels:
    """Return `image` as RGB at `size_wh`. A video frame is scaled directly from its planes."""
    if isinstance(image, np.ndarray):
        image = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(image), format="rgb24")
    # A reformatter caches its filter tables between calls, but is not thread-safe.
    if not hasattr(_thread_local, "reformatters"):
        _thread_local.reformatters = VideoReformatter(), VideoReformatter()
    downscaler, converter = _thread_local.reformatters
    if image.format.name in ("yuv420p", "yuvj420p") and size_wh[0] < image.width:
        # FFmpeg has SIMD code for scaling and for colour conversion, but not for both in one pass.
        image = downscaler.reformat(image, *size_wh, interpolation="AREA", threads=1)
    return converter.reformat(image, *size_wh, "rgb24", interpolation="AREA", threads=1).to_ndarray()
