"""A small generated dataset and videos: a road at night and in fog, and fish in murky water."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from serve.base.files import create_file_atomically
from serve.media.images import Pixels
from serve.media.video.clip import write_clip
from serve.model.card import ModelCard
from train.config import Condition
from train.data.writing import write_yolo_labels, write_yolo_yaml
from train.degradations import DEGRADATIONS

NAMES = ["car", "person", "fish"]
IMGSZ = 192
WIDTH = 640
HEIGHT = 360
HORIZON = 110
LANES = (190, 265, 345)
CONDITIONS: tuple[Condition, ...] = ("night", "fog", "underwater")
# A scene's seed determines its condition. These seeds are outside the dataset's range.
VIDEO_SEEDS = {condition: 9_999 + number for number, condition in enumerate(CONDITIONS)}
VIDEO_FRAMES = 100
# Each class's aspect ratio, and its height in pixels in the nearest lane.
_PROPORTIONS = {"car": (2.3, 78), "person": (0.42, 120), "fish": (1.9, 80)}


@dataclass(frozen=True)
class MovingObject:
    """A car, person or fish that moves along a lane, by `speed` pixels a frame. `ground` is its bottom edge."""

    name: str
    x: float
    ground: float
    speed: float
    colour: tuple[int, ...]

    def get_box(self, frame_index: int) -> tuple[float, float, float, float]:
        aspect, nearest_height = _PROPORTIONS[self.name]
        height = nearest_height * (0.3 + 0.7 * (self.ground - HORIZON) / (LANES[-1] - HORIZON))
        centre = (self.x + self.speed * frame_index + 100) % (WIDTH + 200) - 100
        return centre - aspect * height / 2, self.ground - height, centre + aspect * height / 2, self.ground


def is_synthetic_model(card: ModelCard) -> bool:
    """Return True for the model that `quickstart` trains on this synthetic dataset, which fails on real footage."""
    return card.names == NAMES and card.input.size == IMGSZ


def write_sample_dataset(data: Path, train_images: int = 272, val_images: int = 48) -> None:
    """Write the scenes as a YOLO dataset."""
    for seed in range(train_images + val_images):
        split = "train" if seed < train_images else "val"
        rgb, xyxy, class_ids = render_scene(seed, frame_index=0)
        with create_file_atomically(data / "images" / split / f"scene-{seed:04}.jpg") as temporary_path:
            Image.fromarray(rgb).save(temporary_path, quality=90)
        write_yolo_labels(data / "labels" / split / f"scene-{seed:04}.txt", xyxy, class_ids, (WIDTH, HEIGHT))
    write_yolo_yaml(data, NAMES, ("train", "val"))


def write_sample_video(condition: Condition, video: Path) -> None:
    """Write a clip of a scene that is not in the dataset."""
    write_clip(video, (render_scene(VIDEO_SEEDS[condition], frame_index)[0] for frame_index in range(VIDEO_FRAMES)))


def render_scene(seed: int, frame_index: int) -> tuple[Pixels, np.ndarray, np.ndarray]:
    """Return one frame of a scene, with the boxes and class ids of the objects that are over 30% in view."""
    rng = np.random.default_rng(seed)
    condition = CONDITIONS[seed % len(CONDITIONS)]
    image = _draw_background(rng, is_road=condition != "underwater")
    xyxy = []
    class_ids = []
    for moving_object in _generate_objects(rng, ["fish"] if condition == "underwater" else ["car", "person"]):
        box = moving_object.get_box(frame_index)
        left, top, right, bottom = box
        _DRAW_FUNCTIONS[moving_object.name](ImageDraw.Draw(image), box, moving_object.colour, frame_index)
        if min(right, WIDTH) - max(left, 0) > 0.3 * (right - left):
            xyxy.append((max(left, 0), top, min(right, WIDTH), bottom))
            class_ids.append(NAMES.index(moving_object.name))
    rgb = DEGRADATIONS[condition](np.asarray(image), rng.uniform(0.55, 0.8), rng)
    return rgb, np.array(xyxy).reshape(-1, 4), np.array(class_ids, int)


def _generate_objects(rng: np.random.Generator, names: list[str]) -> list[MovingObject]:
    objects = []
    for lane in LANES:
        name = str(rng.choice(names))
        first_x = rng.uniform(0, WIDTH)
        speed = rng.choice([-1, 1]) * rng.uniform(0.7, 1.3) * (5 if name == "car" else 1.6)
        for x in (first_x, first_x + rng.uniform(280, 560)):
            shades = (150, 255) if rng.random() < 0.5 else (0, 60)
            objects.append(
                MovingObject(name, x, lane + rng.uniform(-12, 12), speed, tuple(rng.integers(*shades, 3).tolist()))
            )
    return objects


def _draw_background(rng: np.random.Generator, is_road: bool) -> Image.Image:
    # Random illumination keeps the near-duplicate check from grouping different scenes.
    coarse_light = Image.fromarray(rng.uniform(-9, 9, (18, 32)).astype(np.float32))
    light = np.asarray(coarse_light.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC))
    edge = [HORIZON - 1, HORIZON] if is_road else [0, HEIGHT]
    level = np.interp(np.arange(HEIGHT), edge, [rng.uniform(140, 190), rng.uniform(85, 115)])[:, None] + light
    image = Image.fromarray(level.astype(np.uint8)).convert("RGB")
    if not is_road:
        return image
    draw = ImageDraw.Draw(image)
    for x in rng.uniform(-40, WIDTH, 12):
        draw.rectangle(
            (x, HORIZON - rng.uniform(15, 95), x + rng.uniform(25, 80), HORIZON), (int(rng.uniform(60, 130)),) * 3
        )
    for y in np.add(LANES[:-1], rng.uniform(15, 40, 2)):
        for x in range(-int(rng.integers(90)), WIDTH, 90):
            draw.line((x, y, x + 40, y), (170, 170, 160), 3)
    return image


def _to_pixels(box: Sequence[float], *points: float) -> list[float]:
    """Convert x, y, x, y… from fractions of `box` to pixels."""
    return [box[i % 2] + fraction * (box[2 + i % 2] - box[i % 2]) for i, fraction in enumerate(points)]


def _draw_car(draw: ImageDraw.ImageDraw, box: Sequence[float], colour: tuple[int, ...], frame_index: int) -> None:
    draw.polygon(_to_pixels(box, 0.18, 0.42, 0.3, 0, 0.68, 0, 0.84, 0.42), colour)
    draw.rounded_rectangle(_to_pixels(box, 0, 0.38, 1, 0.84), 6, colour)
    draw.polygon(_to_pixels(box, 0.26, 0.38, 0.33, 0.09, 0.65, 0.09, 0.76, 0.38), (70, 85, 100))
    for x in (0.13, 0.7):
        draw.ellipse(_to_pixels(box, x, 0.62, x + 0.17, 1), (15, 15, 15))


def _draw_person(draw: ImageDraw.ImageDraw, box: Sequence[float], colour: tuple[int, ...], frame_index: int) -> None:
    stride = 0.1 * np.sin(frame_index / 3)
    draw.ellipse(_to_pixels(box, 0.28, 0, 0.72, 0.18), (205, 170, 145))
    draw.rounded_rectangle(_to_pixels(box, 0, 0.18, 1, 0.58), 6, colour)
    for hip, foot in ((0.15, 0.1 + stride), (0.52, 0.6 - stride)):
        draw.polygon(_to_pixels(box, hip, 0.55, hip + 0.33, 0.55, foot + 0.3, 1, foot, 1), (25, 28, 45))


def _draw_fish(draw: ImageDraw.ImageDraw, box: Sequence[float], colour: tuple[int, ...], frame_index: int) -> None:
    sway = 0.08 * np.sin(frame_index / 3)
    draw.ellipse(_to_pixels(box, 0, 0.12, 0.8, 1), colour)
    draw.polygon(_to_pixels(box, 0.7, 0.56, 1, 0.16 + sway, 1, 0.9 + sway), colour)
    draw.polygon(_to_pixels(box, 0.25, 0.2, 0.45, 0, 0.6, 0.25), colour)
    draw.ellipse(_to_pixels(box, 0.12, 0.42, 0.19, 0.55), (120, 120, 120))


_DRAW_FUNCTIONS = {"car": _draw_car, "person": _draw_person, "fish": _draw_fish}
