"""Running a model on a dataset's frames, clean or degraded, through the `Detector` that `detect` uses."""

from collections import Counter
from dataclasses import replace

import numpy as np

from serve.base.console import log, show_progress
from serve.detections import Detections
from serve.inference.detector import Detector
from serve.media.images import Pixels, read_image
from serve.model.class_names import match_classes
from serve.model.decoding import EVALUATION_CONF
from serve.model.letterbox import InputSize, Letterbox
from serve.runtimes.loading import LoadedModel
from train.config import Condition
from train.data.dataset import Dataset, count_boxes
from train.data.image_cache import ImageCache
from train.degradations import degrade

# Each tile yields up to 300 boxes, nearly all of them far below any threshold.
MAX_TILED_BOXES = 3000


def remap_classes(detections: Detections, class_ids: np.ndarray, names: list[str]) -> Detections:
    """Replace each class id `i` with `class_ids[i]`, an index into `names`. Drop detections that map to -1."""
    new_ids = class_ids[detections.class_ids]
    return replace(detections, class_ids=new_ids, labels=[names[class_id] for class_id in new_ids])[new_ids >= 0]


class ClassRemapper:
    """Maps a model's class ids to a dataset's, by name, and drops detections of classes that the dataset lacks."""

    def __init__(self, model_label: str, model_names: list[str], dataset: Dataset) -> None:
        self._names = dataset.names
        self._class_ids = np.full(len(model_names), -1)
        box_counts = count_boxes(dataset.samples, dataset.names)
        for class_id, model_id in enumerate(match_classes(dataset.names, model_names)):
            if model_id is not None:
                self._class_ids[model_id] = class_id
            elif box_counts[dataset.names[class_id]]:
                log.warning("%s has no class that matches %r, so its AP is 0.", model_label, dataset.names[class_id])

    def __call__(self, detections: Detections) -> Detections:
        return remap_classes(detections, self._class_ids, self._names)


class Predictor:
    """Runs models at `EVALUATION_CONF` on a dataset's frames: cached at `size`, or at full size with `tile`."""

    def __init__(self, dataset: Dataset, size: InputSize, tile: bool = False) -> None:
        self.dataset = dataset
        self._tile = tile
        self.images = ImageCache(dataset.samples, size)
        self._scaled_whs = [Letterbox.fit(sample.size_wh, size).scaled_wh for sample in dataset.samples]
        # The most frequent shape goes first, because the model is compiled for the first shape that it receives.
        counts = Counter(self._scaled_whs)
        shapes = self._scaled_whs
        self._order = sorted(range(len(shapes)), key=lambda index: (-counts[shapes[index]], shapes[index]))

    def __call__(self, model: LoadedModel, condition: Condition | None = None) -> list[Detections]:
        """Return each frame's detections, in source pixels and with the model's class ids."""
        predictions = {}
        with show_progress(f"Scoring {condition or 'clean'} frames", len(self._order)) as advance:
            images = (self._load_image(index, condition) for index in self._order)
            results = Detector(model, EVALUATION_CONF, tile=self._tile).map(images)
            for index, detections in zip(self._order, results, strict=True):
                if self._tile:
                    predictions[index] = detections[:MAX_TILED_BOXES]
                else:
                    scale = np.tile(np.divide(self.dataset.samples[index].size_wh, self._scaled_whs[index]), 2)
                    predictions[index] = replace(detections, xyxy=(detections.xyxy * scale).astype(np.float32))
                advance()
        return [predictions[index] for index in range(len(predictions))]

    def _load_image(self, index: int, condition: Condition | None) -> Pixels:
        sample = self.dataset.samples[index]
        rgb = read_image(sample.path) if self._tile else self.images[index]
        # Seeding with the image's digest gives every model the same degraded frame.
        return degrade(rgb, condition, seed=int(sample.digest or "0", 16)) if condition else rgb
