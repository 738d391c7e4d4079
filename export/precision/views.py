"""Augmented views that show a frame's objects at other scales, positions and brightness levels."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from PIL import Image

from export.checks.agreement import SIZE_CLASSES, classify_sizes, detect_all, get_confident_mask
from export.frames import LetterboxedFrame
from serve.inference.detector import Detector
from serve.media.images import Pixels
from serve.model.decoding import EVALUATION_CONF
from serve.model.letterbox import PAD_VALUE, Letterbox
from serve.runtimes.loading import LoadedModel

# An object's longer side in a view, as a fraction of the input's longer side.
MIN_OBJECT_FRACTION = 0.06
MAX_OBJECT_FRACTION = 0.95
EXPOSURE_RANGE_STOPS = (-1.5, 1.0)
MAX_VIEWS_PER_DETECTION = 4


def create_views(fp32: LoadedModel, frames: Sequence[LetterboxedFrame], detection_count: int) -> list[LetterboxedFrame]:
    """Return views in which `fp32` makes `detection_count` confident detections per size class, smallest class first.

    A size class gets fewer if the model does not recognize the objects in `frames` at that size.
    """
    thresholds = Detector(fp32).thresholds
    results = detect_all(fp32, (frame.image for frame in frames))
    sources = [detections[get_confident_mask(detections, thresholds)] for detections in results]
    objects = [(frame.image, box) for frame, source in zip(frames, sources, strict=True) for box in source.xyxy]
    if not objects:
        return []
    # Every class is sampled equally often, and its largest objects most, because they need the least upscaling.
    class_ids = np.concatenate([source.class_ids for source in sources])
    areas = np.array([np.prod(box[2:] - box[:2]) for _, box in objects], np.float64)
    weights = areas / np.bincount(class_ids, areas)[class_ids]

    size = fp32.card.input.size
    height, width = (size, size) if isinstance(size, int) else size
    letterbox = Letterbox.fit((width, height), size)
    detector = Detector(fp32, EVALUATION_CONF)
    rng = np.random.default_rng(0)

    def generate_views(size_class: str) -> Iterator[Pixels]:
        fraction_range = np.clip(SIZE_CLASSES[size_class], MIN_OBJECT_FRACTION, MAX_OBJECT_FRACTION)
        while True:
            image, box = objects[rng.choice(len(objects), p=weights / weights.sum())]
            yield render_view(image, box, rng.uniform(*fraction_range) * max(width, height), (width, height), rng)

    views = []
    for size_class in SIZE_CLASSES:
        remaining_count = detection_count
        for view in islice(generate_views(size_class), MAX_VIEWS_PER_DETECTION * detection_count):
            detections = detector.detect(view, fp32.runtime.streams, same_size=True)
            sizes = classify_sizes(detections.xyxy[get_confident_mask(detections, thresholds)], size)
            if count := np.count_nonzero(sizes == size_class):
                views.append(LetterboxedFrame(letterbox, view))
                remaining_count -= int(count)
            if remaining_count <= 0:
                break
    return views


def render_view(
    image: Pixels, box: np.ndarray, object_side: float, view_wh: tuple[int, int], rng: np.random.Generator
) -> Pixels:
    """Scale `image` until the longer side of `box` is `object_side` px, with a random offset, flip and exposure."""
    zoom = object_side / (box[2:] - box[:2]).max()
    offset = rng.random(2) * (view_wh - (box[2:] - box[:2]) * zoom) - box[:2] * zoom
    gain = 2 ** rng.uniform(*EXPOSURE_RANGE_STOPS)
    source = Image.fromarray(np.rint(image * np.float32(gain)).clip(0, 255).astype(np.uint8))
    if zoom < 1:  # An affine transform does not filter, so it would alias.
        source = source.resize(np.ceil(np.multiply(source.size, zoom)).astype(int).tolist(), Image.Resampling.BOX)
        zoom = 1
    inverse = (1 / zoom, 0, -offset[0] / zoom, 0, 1 / zoom, -offset[1] / zoom)
    view = source.transform(view_wh, Image.Transform.AFFINE, inverse, Image.Resampling.BICUBIC, 1, (PAD_VALUE,) * 3)
    return np.array(view.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else view)
