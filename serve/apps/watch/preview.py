"""`watch --check`: a frame of each camera, annotated with its zones, lines and ignore polygons."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from serve.apps.watch.config import CameraConfig, WatchConfig
from serve.apps.watch.rules.daylight import is_night_image
from serve.apps.watch.storage.directory import CHECK_DIRECTORY, claim_directory
from serve.base.console import log
from serve.base.errors import LowsightError
from serve.base.files import create_file_atomically
from serve.media.inputs import load_rgb
from serve.media.video.reader import VideoReader

IMAGE_SIDE = 1280
FONT_SIZE = 22
ZONE_COLOR = (0, 230, 118)
LINE_COLOR = (255, 214, 0)
IGNORE_COLOR = (255, 80, 80)
FILL_OPACITY = 50
LABEL_SHIFTS = sorted(range(-200, 201, 20), key=abs)

Label = tuple[str, np.ndarray, tuple[int, ...]]


def save_previews(config: WatchConfig, output_directory: Path) -> None:
    """Save an annotated frame of each camera. Raises one error that lists all unreadable cameras."""
    claim_directory(output_directory)

    def save_preview(name: str) -> str | None:
        try:
            with VideoReader(config.cameras[name].url) as reader:
                image = next(iter(reader)).picture
        except LowsightError as error:
            return f"  cameras.{name}: {error}"
        path = output_directory / CHECK_DIRECTORY / f"{name}.jpg"
        with create_file_atomically(path) as temporary_path:
            draw_shapes(Image.fromarray(load_rgb(image)), config.cameras[name]).save(temporary_path, quality=90)
        lighting = "night" if is_night_image(image) else "day"
        log.info("%s: %d x %d, classified as %s. Wrote %s", name, image.width, image.height, lighting, path)
        return None

    with ThreadPoolExecutor(len(config.cameras)) as pool:
        if failures := list(filter(None, pool.map(save_preview, config.cameras))):
            raise LowsightError("\n".join(["The settings are valid, but not every camera could be read:", *failures]))


def draw_shapes(image: Image.Image, camera: CameraConfig) -> Image.Image:
    """Return a copy of `image` with zones in green, lines in yellow, ignore polygons in red, and a 10 x 10 grid."""
    size = np.multiply(image.size, IMAGE_SIDE / max(image.size)).round().astype(int)
    image = image.resize(size.tolist())
    draw = ImageDraw.Draw(image, "RGBA")
    labels: list[Label] = []

    for fraction in np.arange(1, 10) / 10:
        for start, end in (((fraction, 0), (fraction, 1)), ((0, fraction), (1, fraction))):
            draw.line([*size * start, *size * end], (255, 255, 255, 70))
            labels.append((f"{fraction:g}", size * start, (255, 255, 255)))
    for name, line in camera.lines.items():
        first, last = size * np.array([line.start, line.end])
        draw.line([*first, *last], LINE_COLOR, 3)
        labels.append((name, (3 * first + last) / 4, LINE_COLOR))
        right_offset = (last - first)[::-1] * (-1, 1) * 2 * FONT_SIZE / np.linalg.norm(last - first)
        for side in line.directions:
            labels.append((side, (first + last) / 2 + (right_offset if side == "right" else -right_offset), LINE_COLOR))
    areas = [(name, zone.polygon, ZONE_COLOR) for name, zone in camera.zones.items()]
    for name, polygon, color in [*areas, *(("ignored", area, IGNORE_COLOR) for area in camera.ignore)]:
        points = size * np.array(polygon)
        draw.polygon(points.ravel().tolist(), (*color, FILL_OPACITY))
        draw.line([*points.ravel(), *points[0]], color, 3)
        labels.append((name, points.mean(axis=0), color))
    _draw_labels(draw, labels, size)
    return image


def _draw_labels(draw: ImageDraw.ImageDraw, labels: list[Label], size: np.ndarray) -> None:
    """Draw each label at its point, shifted horizontally if it would overlap an earlier one."""
    font = ImageFont.load_default(FONT_SIZE)
    occupied: list[tuple[np.ndarray, np.ndarray]] = []
    for text, point, color in labels:
        half_size = np.array([font.getlength(text) / 2 + 4, FONT_SIZE / 2 + 4])
        candidates = [np.add(point, (shift, 0)).clip(half_size, size - half_size) for shift in LABEL_SHIFTS]
        free = (
            center
            for center in candidates
            if not any(
                (abs(center - other_center) < half_size + other_half_size).all()
                for other_center, other_half_size in occupied
            )
        )
        center = next(free, candidates[0])
        occupied.append((center, half_size))
        draw.text(center.tolist(), text, color, font, "mm", stroke_width=2, stroke_fill="black")
