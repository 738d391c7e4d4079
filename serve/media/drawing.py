"""Drawing of boxes and captions. Video frames are drawn on their YUV planes, which saves two colour conversions."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import av
import numpy as np
from av.video.reformatter import Colorspace
from PIL import Image, ImageDraw, ImageFont

from serve.detections import NO_TRACK_ID, Detections
from serve.media.images import Pixels
from serve.media.palette import get_class_color
from serve.media.resize import get_planes

# Fallbacks for non-ASCII class names, because Pillow's default font has only Latin glyphs.
SYSTEM_FONTS = ("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "msyh.ttc", "arial.ttf")
MAX_CAPTION_LENGTH = 40
# RGB to limited-range YUV.
_BT601_MATRIX = np.array([[65.5, 128.6, 25.0], [-37.8, -74.2, 112.0], [112.0, -93.8, -18.2]]) / 255
_BT709_MATRIX = np.array([[46.6, 156.6, 15.8], [-25.7, -86.3, 112.0], [112.0, -101.7, -10.3]]) / 255

Color = Sequence[int]


def draw_on_image(rgb: Pixels, detections: Detections, show_scores: bool = True) -> Pixels:
    """Return a copy of `rgb` with the boxes drawn. With `show_scores`, captions end in the track id or score."""
    canvas = rgb.copy()
    planes = [canvas[..., channel] for channel in range(3)]
    _draw_detections(planes, (1, 1, 1), lambda color: color, detections, show_scores)
    return canvas


def draw_on_frame(frame: av.VideoFrame, detections: Detections) -> None:
    """Draw in place on a writable yuv420p frame."""
    convert_color = partial(_convert_to_yuv, is_bt709=frame.colorspace == Colorspace.ITU709)
    _draw_detections(get_planes(frame), (1, 2, 2), convert_color, detections, show_scores=True)


def compute_font_size(size_wh: tuple[int, int]) -> int:
    """Return the font size, in pixels, of the captions drawn on an image of `size_wh`."""
    return 2 * max(5, round(max(size_wh) / 160))


def format_caption(detections: Detections, index: int) -> str:
    """Return the caption of the box at `index`: its class name, then its track id or score."""
    return _shorten_label(detections.labels[index]) + _format_suffix(detections, index)


@lru_cache(maxsize=1024)
def _convert_to_yuv(rgb: Color, is_bt709: bool) -> Color:
    matrix = _BT709_MATRIX if is_bt709 else _BT601_MATRIX
    return np.rint(matrix @ rgb + (16, 128, 128)).astype(int).tolist()


def _shorten_label(label: str) -> str:
    return " ".join(label.split())[:MAX_CAPTION_LENGTH]


def _format_suffix(detections: Detections, index: int) -> str:
    track_id = NO_TRACK_ID if detections.track_ids is None else detections.track_ids[index]
    return f" {detections.scores[index]:.2f}" if track_id == NO_TRACK_ID else f" #{track_id}"


def _draw_detections(
    planes: list[np.ndarray],
    subsampling: Sequence[int],
    convert_color: Callable[[Color], Color],
    detections: Detections,
    show_scores: bool,
) -> None:
    """Draw in place. `subsampling` has each plane's factor, and `convert_color` maps RGB to the planes' values."""
    height, width = planes[0].shape
    # Even coordinates and sizes keep the subsampled chroma planes aligned with the luma plane.
    line_width = 2 * max(1, round(max(width, height) / 1280))
    font_size = compute_font_size((width, height))
    boxes = (np.rint(detections.xyxy / 2).astype(int) * 2).tolist()
    for index in reversed(range(len(boxes))):  # Draw the highest score last, on top.
        left, top, right, bottom = boxes[index]
        class_id = int(detections.class_ids[index])
        suffix = _format_suffix(detections, index) if show_scores else ""
        caption_alpha = _render_caption(detections.labels[index], class_id, suffix, font_size)
        caption_left = max(0, min(left, (width - caption_alpha.shape[1]) // 2 * 2))
        caption_top = max(0, top - caption_alpha.shape[0])
        levels = zip(convert_color(get_class_color(class_id)), convert_color((0, 0, 0)), strict=True)
        for plane, step, (level, black) in zip(planes, subsampling, levels, strict=True):
            box = plane[top // step : bottom // step + 1, left // step : right // step + 1]
            thickness = line_width // step
            box[:thickness] = box[-thickness:] = box[:, :thickness] = box[:, -thickness:] = level
            alpha = caption_alpha[::step, ::step]
            caption_region = plane[caption_top // step :, caption_left // step :][: alpha.shape[0], : alpha.shape[1]]
            caption_region[:] = level + (black - level) * alpha[: caption_region.shape[0], : caption_region.shape[1]]


@lru_cache(maxsize=1024)
def _render_caption(label: str, class_id: int, suffix: str, size: int) -> np.ndarray:
    """Return the alpha mask of a caption, from 0 to 1."""
    label = _shorten_label(label)
    font = _find_font(label, size)
    text = (label if font else f"class {class_id}") + suffix
    font = font or ImageFont.load_default(size)
    image = Image.new("L", ((int(font.getlength(text)) + 7) // 2 * 2, round(size * 0.65) * 2))
    ImageDraw.Draw(image).text((3, image.height / 2), text, fill=255, font=font, anchor="lm")
    return np.asarray(image, np.float32) / 255


@lru_cache(maxsize=256)
def _find_font(label: str, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont | None:
    """Return a font that has every glyph of `label`, or None."""
    if label.isascii():
        return ImageFont.load_default(size)
    for name in SYSTEM_FONTS:
        try:
            font = ImageFont.truetype(name, size)
        except OSError:
            continue
        missing_glyph = bytes(font.getmask("\U0010ffff"))
        if all(bytes(font.getmask(character)) != missing_glyph for character in label.replace(" ", "")):
            return font
    return None
