"""Training batches. The seed fixes their order and augmentation, so a resumed run reproduces them."""

import math
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np
import torch

from serve.base.concurrency import prefetch_map
from serve.base.environment import get_cpu_count
from serve.model.class_names import match_classes
from serve.model.letterbox import Letterbox
from train.config import TrainConfig
from train.data.dataset import Sample
from train.data.image_cache import ImageCache
from train.degradations import degrade_for_training
from train.degradations.camera import apply_camera_effects
from train.degradations.lamps import VEHICLES
from train.fit.augmentation import IGNORED, OBJECT, UNLABELLED, Tile, compose_mosaic
from train.fit.schedule import Schedule
from train.model.batch import Batch
from train.model.hardware import Hardware

MAX_THREADS = 8


class _BatchRequest(NamedTuple):
    """This rank's part of one batch. `images` maps a position in the epoch to the index of its first tile."""

    images: dict[int, int]
    canvas_wh: tuple[int, int]


class BatchLoader:
    """The data loader. `samples` are the training split, then the held-out images, then the rehearsal images."""

    def __init__(
        self, samples: list[Sample], names: list[str], config: TrainConfig, schedule: Schedule, hardware: Hardware
    ) -> None:
        self.samples = samples
        self.config = config
        self.schedule = schedule
        self.hardware = hardware
        self._images = ImageCache(samples, config.imgsz)
        self._inputs_wh = np.array([Letterbox.fit(sample.size_wh, config.imgsz).input_wh for sample in samples])
        self._vehicle_class_ids = [i for i, row in enumerate(match_classes(names, VEHICLES)) if row is not None]
        self._object_indices = [np.flatnonzero(~sample.ignored) for sample in samples]
        self._rehearsal_indices = np.arange(schedule.training_count + schedule.held_out_count, len(samples))

    def iterate_epoch(self, epoch: int) -> Generator[Batch, None, None]:
        """Yield the batches of `epoch`, which threads prefetch while the model trains."""
        user_indices = np.array(self.schedule.list_image_indices(epoch))
        rng = np.random.default_rng([self.config.seed, epoch])
        rehearsal_indices = np.resize(rng.permutation(self._rehearsal_indices), self.schedule.rehearsal_count)
        image_indices = np.append(user_indices, rehearsal_indices)
        # Each image index is repeated once per object, so a uniform draw samples objects uniformly.
        object_image_indices = np.repeat(image_indices, [len(self._object_indices[i]) for i in image_indices])
        uses_mosaic = self.config.augment.mosaic > 0 and epoch < self.schedule.epochs - self.config.augment.close_mosaic

        def build_batch(request: _BatchRequest) -> Batch:
            mosaics = []
            for position, image in request.images.items():
                rng = np.random.default_rng([self.config.seed, epoch, position + 1])
                if uses_mosaic:
                    tiles = self._load_tiles(image, image_indices, object_image_indices, rng)
                else:
                    tiles = [self._load_tile(image, None, rng)]
                mosaics.append(compose_mosaic(tiles, request.canvas_wh, self.config.augment, rng))
            return _collate_batch(mosaics)

        # On a CPU the network needs the cores, and one loader thread keeps up with it.
        on_gpu = self.hardware.device.type == "cuda"
        thread_count = min(MAX_THREADS, max(1, get_cpu_count() // self.hardware.local_processes - 1)) if on_gpu else 1
        requests = self._plan_batches(image_indices, self.config.augment.square or uses_mosaic, rng)
        return prefetch_map(build_batch, requests, thread_count)

    def _plan_batches(
        self, image_indices: np.ndarray, square: bool, rng: np.random.Generator
    ) -> Iterator[_BatchRequest]:
        batch = self.config.batch
        # Pad the last batch by wrapping around: a small batch would distort the BatchNorm statistics.
        order = np.resize(rng.permutation(image_indices), math.ceil(len(image_indices) / batch) * batch)
        if not square:
            # Group images by aspect ratio to minimise padding.
            order = order[np.argsort(np.subtract(*self._inputs_wh[order].T), kind="stable")]
        for batch_index, images in enumerate(rng.permutation(order.reshape(-1, batch))):
            width, height = (self.config.imgsz,) * 2 if square else self._inputs_wh[images].max(axis=0).tolist()
            rank_positions = range(self.hardware.rank, batch, self.hardware.world_size)
            yield _BatchRequest({batch_index * batch + i: int(images[i]) for i in rank_positions}, (width, height))

    def _load_tiles(
        self, first_index: int, image_indices: np.ndarray, object_image_indices: np.ndarray, rng: np.random.Generator
    ) -> list[Tile]:
        """Load one tile, or four for a mosaic. With probability `augment.focus`, a tile is centred on an object."""
        if rng.random() >= self.config.augment.mosaic:
            return [self._load_tile(first_index, None, rng)]
        tiles = []
        for index in range(4):
            is_focused = rng.random() < self.config.augment.focus and len(object_image_indices) > 0
            image = int(rng.choice(object_image_indices if is_focused else image_indices)) if index else first_index
            object_indices = self._object_indices[image]
            focus = int(rng.choice(object_indices)) if is_focused and len(object_indices) else None
            tiles.append(self._load_tile(image, focus, rng))
        return tiles

    def _load_tile(self, image: int, focus: int | None, rng: np.random.Generator) -> Tile:
        sample = self.samples[image]
        rgb = self._images[image]
        augment = self.config.augment
        xyxy = sample.xyxy * np.tile(np.divide(rgb.shape[1::-1], sample.size_wh), 2)
        if rng.random() < float(augment.degrade):
            vehicles = np.isin(sample.class_ids, self._vehicle_class_ids) & ~sample.ignored
            rgb = degrade_for_training(rgb, xyxy[vehicles], augment.conditions, rng)
            rgb = apply_camera_effects(rgb, augment.camera_effects, rng) if augment.camera_effects else rgb
        rows = np.column_stack([xyxy, sample.class_ids, np.where(sample.ignored, IGNORED, OBJECT)])
        unlabelled_rows = ([0, 0, *rgb.shape[1::-1], class_id, UNLABELLED] for class_id in sample.unlabelled_classes)
        return Tile(rgb, np.vstack([rows, *unlabelled_rows]), focus)


def _collate_batch(mosaics: list[tuple[np.ndarray, np.ndarray]]) -> Batch:
    images = torch.from_numpy(np.stack([rgb for rgb, _ in mosaics])).permute(0, 3, 1, 2)
    rows = [torch.from_numpy(boxes) for _, boxes in mosaics]
    by_kind = [[boxes[boxes[:, 5] == kind, :5] for boxes in rows] for kind in (OBJECT, IGNORED, UNLABELLED)]
    return Batch.collate(images, *by_kind)
