"""Tone mapping of dark images for display. The model's input is not affected."""

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from serve.media.images import Pixels
from serve.media.resize import get_planes

TARGET_BRIGHTNESS = 0.35
MAX_GAIN = 7.0
MAX_CHROMA_GAIN = 2.5
# Below this brightness, chroma is mostly quantisation error, which amplification turns purple or green.
MIN_CHROMA_BRIGHTNESS = 0.08
BLACK_LEVEL = 16
WHITE_LEVEL = 235
NEUTRAL_CHROMA = 128
_LEVELS = np.clip((np.arange(256) - BLACK_LEVEL) / (WHITE_LEVEL - BLACK_LEVEL), 0, 1)


def brighten_frame(image: av.VideoFrame, pixel_format: str = "yuv420p") -> av.VideoFrame:
    """Brighten the shadows of `image` without clipping highlights. Return `image` itself if it is bright enough."""
    matrix = Colorspace.ITU601 if image.format.is_rgb or image.format.has_palette else None
    source = VideoReformatter().reformat(
        image, format=pixel_format, dst_colorspace=matrix, dst_color_range=ColorRange.MPEG, threads=1
    )
    luma, *chroma = get_planes(source)
    mean = max(_LEVELS.take(luma[::8, ::8]).mean(), 1e-3)
    if mean >= TARGET_BRIGHTNESS:
        return image
    # Unlike gamma, this tone curve has a finite slope at black. It maps the mean to the target, up to `MAX_GAIN`.
    gain = min(TARGET_BRIGHTNESS * (1 - mean) / (mean * (1 - TARGET_BRIGHTNESS)), MAX_GAIN)
    gains = gain / (1 + (gain - 1) * _LEVELS)
    chroma_gains = 1 + (np.minimum(gains, MAX_CHROMA_GAIN) - 1) * np.minimum(_LEVELS / MIN_CHROMA_BRIGHTNESS, 1) ** 2

    result = av.VideoFrame(source.width, source.height, pixel_format)
    for tag in ("colorspace", "color_range", "color_primaries", "color_trc"):
        setattr(result, tag, getattr(source, tag))
    new_luma, *new_chroma = get_planes(result)
    new_luma[:] = np.rint(BLACK_LEVEL + (WHITE_LEVEL - BLACK_LEVEL) * _LEVELS * gains).astype(np.uint8).take(luma)
    step = 1 if chroma[0].shape == luma.shape else 2
    chroma_gain = chroma_gains.astype(np.float32).take(luma[::step, ::step])
    for new_plane, old_plane in zip(new_chroma, chroma, strict=True):
        new_plane[:] = np.rint(NEUTRAL_CHROMA + (old_plane - np.float32(NEUTRAL_CHROMA)) * chroma_gain).clip(0, 255)
    return result


def brighten_image(rgb: Pixels) -> Pixels:
    """Apply `brighten_frame` to an RGB array."""
    image = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), format="rgb24")
    return np.ascontiguousarray(brighten_frame(image, "yuv444p").to_ndarray(format="rgb24"))
