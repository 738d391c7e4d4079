"""Seeded synthetic camera footage with known visits, for the event simulator and the tests."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageOps

MOTIONS = ("approach", "cross", "run", "stand", "return", "drive")
LIGHTING_MODES = ("day", "headlights", "infrared")
NIGHT_GAIN = 0.12
HEADLIGHT_PERIOD_SECONDS = 23
HEADLIGHT_SWEEP_SECONDS = 6
INFRARED_PERIOD_SECONDS = 37
# Foliage is bright in near infrared and blue paint is dark, so contrast changes along with colour.
INFRARED_WEIGHTS = np.float32([0.5, 0.8, -0.3])
# The same object within 5 s continues its event.
MIN_RETURN_SECONDS = 6
PARKED_ID = -1


@dataclass(frozen=True)
class Assets:
    """RGB backgrounds, and RGBA cut-outs by label."""

    backgrounds: list[Image.Image]
    cutouts: dict[str, list[Image.Image]]


def generate_assets() -> Assets:
    """Generate random textures and silhouettes, which need no dataset."""
    rng = np.random.default_rng(0)

    def generate_texture(size_wh: tuple[int, int], cell_size: int, spread: int) -> Image.Image:
        shape = (size_wh[1] // cell_size, size_wh[0] // cell_size, 1)
        cells = rng.uniform(70, 170, 3) + rng.uniform(-spread, spread, shape)
        return Image.fromarray(cells.astype(np.uint8)).resize(size_wh, Image.Resampling.BICUBIC)

    def generate_cutout(size_wh: tuple[int, int]) -> Image.Image:
        mask = Image.new("L", size_wh)
        ImageDraw.Draw(mask).ellipse((0, 0, *size_wh), fill=255)
        return Image.merge("RGBA", (*generate_texture(size_wh, 12, 70).split(), mask))

    cutouts = {
        "person": [generate_cutout((48, 120)) for _ in range(12)],
        "car": [generate_cutout((120, 60)) for _ in range(4)],
    }
    return Assets([generate_texture((320, 180), 8, spread) for spread in (3, 25)], cutouts)


def load_assets(data_directory: Path) -> Assets:
    """Cut people and vehicles out of coco-clear with GrabCut, and take backgrounds from the fixed cameras."""
    import cv2

    coco = json.loads((data_directory / "coco-clear/annotations.json").read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    paths = {image["id"]: data_directory / "coco-clear/images" / image["file_name"] for image in coco["images"]}
    cutouts: dict[str, list[Image.Image]] = {"person": [], "car": []}
    cv2.setRNGSeed(0)
    for annotation in coco["annotations"]:
        left, top, width, height = annotation["bbox"]
        name = names[annotation["category_id"]]
        is_person = name == "person" and height > 150 and 2 < height / width < 4
        is_vehicle = name in ("car", "truck", "bus") and width > 70 and 1.2 < width / height < 3
        if not (is_person or is_vehicle):
            continue
        crop = Image.open(paths[annotation["image_id"]]).convert("RGB")
        crop = crop.crop((left - 8, top - 8, left + width + 8, top + height + 8))
        crop.thumbnail((160, 160))
        mask = np.zeros((crop.height, crop.width), np.uint8)
        cv2.grabCut(np.array(crop), mask, (3, 3, crop.width - 6, crop.height - 6), None, None, 2, cv2.GC_INIT_WITH_RECT)
        if (mask & 1).mean() > 0.3:
            crop.putalpha(Image.fromarray((mask & 1) * np.uint8(255)))
            cutouts["person" if is_person else "car"].append(crop.crop(crop.getbbox()))
    with av.open(data_directory / "videos/plaza-720p.mp4") as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in islice(container.decode(video=0), 0, None, 30)]
    plaza = Image.fromarray(np.median(frames, axis=0).astype(np.uint8))
    road = Image.open(min((data_directory / "highway-day").rglob("*.jpg"))).convert("RGB")
    return Assets([plaza.crop((0, 400, 560, 715)), plaza.crop((640, 0, 1280, 360)), road], cutouts)


@dataclass(frozen=True)
class Visit:
    """One object's time in view. A pose is (centre x, bottom y, height), in fractions of the frame."""

    motion: str
    label: str
    cutout: Image.Image
    start: float
    end: float
    poses: list[tuple[float, float, float]]
    """Evenly spaced from `start` to `end`."""

    def interpolate_pose(self, time: float) -> list[float]:
        times = np.linspace(self.start, self.end, len(self.poses))
        return [float(np.interp(time, times, values)) for values in zip(*self.poses, strict=True)]


@dataclass(frozen=True)
class SceneFrame:
    """A rendered frame, with the label and visible box (in pixels) of each visit by index, and of `PARKED_ID`."""

    time: float
    rgb: np.ndarray
    objects: dict[int, tuple[str, np.ndarray]]


class Scene:
    """A fixed camera with visits in turn, 2 to 9 s apart, and optionally a parked car."""

    def __init__(
        self,
        assets: Assets,
        seed: int,
        fps: float,
        lighting: str,
        visit_count: int,
        has_parked_car: bool = False,
        idle_seconds: float = 0,
        size_wh: tuple[int, int] = (320, 180),
    ) -> None:
        self.seed = seed
        self.fps = fps
        self.lighting = lighting
        self.size_wh = size_wh
        self._assets = assets
        self._rng = np.random.default_rng(seed)
        self._background = ImageOps.fit(assets.backgrounds[seed % len(assets.backgrounds)], size_wh)
        self._door_pose = (self._rng.uniform(0.3, 0.6), self._rng.uniform(0.7, 0.9), self._rng.uniform(0.25, 0.55))
        self.visits: list[Visit] = []
        for _ in range(visit_count):
            self.visits.append(self._create_visit(idle_seconds))
        self.duration = self.visits[-1].end + 2
        self.parked_car = None
        if has_parked_car:
            pose = (self._rng.uniform(0.6, 0.8), 0.62, self._rng.uniform(0.12, 0.28))
            self.parked_car = Visit("park", "car", self._choose_cutout("car"), 0, self.duration, [pose] * 2)

    def render_frames(self) -> Iterator[SceneFrame]:
        """Yield every frame, with lighting and sensor noise applied."""
        rng = np.random.default_rng(self.seed)
        width, height = self.size_wh
        noise = rng.standard_normal((2 * height, width, 1), np.float32) * (2 if self.lighting == "day" else 4)
        for index in range(round(self.duration * self.fps)):
            time = index / self.fps
            image = self._background.copy()
            objects = {}
            for object_id, visit in [(PARKED_ID, self.parked_car), *enumerate(self.visits)]:
                if visit and visit.start <= time < visit.end:
                    objects[object_id] = visit.label, self._paste(image, visit, time)
            pixels = self._apply_lighting(np.asarray(image, np.float32), time, objects)
            offset = rng.integers(height)
            yield SceneFrame(time, (pixels + noise[offset : offset + height]).clip(0, 255).astype(np.uint8), objects)

    def _choose_cutout(self, label: str) -> Image.Image:
        previous = self.visits[-1].cutout if self.visits else None
        candidates = [cutout for cutout in self._assets.cutouts[label] if cutout is not previous]
        return candidates[self._rng.integers(len(candidates))]

    def _create_visit(self, idle_seconds: float) -> Visit:
        rng = self._rng
        motion = str(rng.choice(MOTIONS))
        label = "car" if motion == "drive" else "person"
        cutout = self._choose_cutout(label)
        start = (self.visits[-1].end if self.visits else 0) + idle_seconds + rng.uniform(2, 9)
        x, y, height = self._door_pose
        if motion == "return" and self.visits and self.visits[-1].motion in ("stand", "return"):
            cutout = self.visits[-1].cutout  # The worst case: identical pixels at an identical position.
            start = max(start, self.visits[-1].end + MIN_RETURN_SECONDS)
        if motion == "approach":
            poses = [(x, y - 0.1, 0.6 * height), (x, y, height), (x, y - 0.1, 0.6 * height)]
        elif motion in ("stand", "return"):
            poses = [self._door_pose] * 2
        else:
            path_y = rng.uniform(0.65, 0.95)
            poses = [(edge, path_y, 0.25 if motion == "drive" else height) for edge in rng.permutation([0.02, 0.98])]
        seconds = rng.uniform(1, 1.6) if motion == "run" else rng.uniform(1.2 if motion == "stand" else 3, 7)
        return Visit(motion, label, cutout, start, start + seconds, poses)

    def _paste(self, image: Image.Image, visit: Visit, time: float) -> np.ndarray:
        x, y, height = np.multiply(visit.interpolate_pose(time), (image.width, image.height, image.height))
        cutout = visit.cutout.resize((round(height * visit.cutout.width / visit.cutout.height), round(height)))
        left = round(x - cutout.width / 2)
        top = round(y - height)
        image.paste(cutout, (left, top), cutout)
        return np.float32([left, top, left + cutout.width, top + cutout.height]).clip(0, image.size * 2)

    def _apply_lighting(self, pixels: np.ndarray, time: float, objects: dict) -> np.ndarray:
        """Light the frame. At night, the parked car's box in `objects` is reduced to the part that is lit."""
        if self.lighting == "infrared" and time // INFRARED_PERIOD_SECONDS % 2:
            return (pixels @ INFRARED_WEIGHTS)[..., None].repeat(3, axis=2) * np.float32(0.7) + 15
        if self.lighting != "headlights":
            return pixels
        centre = -0.6 + 2.2 * (time % HEADLIGHT_PERIOD_SECONDS) / HEADLIGHT_SWEEP_SECONDS
        beam = 1.2 * np.exp(-(((np.linspace(0, 1, pixels.shape[1], dtype=np.float32) - centre) / 0.25) ** 2))
        if PARKED_ID in objects:
            label, (left, top, right, bottom) = objects.pop(PARKED_ID)
            columns = int(left) + np.flatnonzero(beam[int(left) : int(right)] > 0.3)
            if len(columns) > 0.4 * (right - left):
                objects[PARKED_ID] = label, np.float32([columns[0], top, columns[-1] + 1, bottom])
        return pixels * (NIGHT_GAIN + beam[:, None])
