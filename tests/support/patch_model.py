"""A detector of bright patches, for tests that need several objects in an image."""

from fractions import Fraction

import av
import numpy as np
from scipy import ndimage

from serve import Detector
from serve.media.video.frame import Frame
from serve.model.card import InputSpec, ModelCard
from serve.runtimes.loading import LoadedModel

# Like a real model, it misses what is too small in its input.
MIN_HEIGHT = 12


class PatchRuntime:
    """A patch scores its brightest red level, from 0.5 up. `inputs` lists the size of each run."""

    name = "patches"
    streams = 2

    def __init__(self):
        self.inputs = []

    def session(self, input_wh, streams):
        def run(image, min_score):
            assert input_wh in (None, image.shape[1::-1])
            self.inputs.append(image.shape[1::-1])
            red = image[..., 0] / 255
            patches = ndimage.find_objects(ndimage.label(red > 0.5)[0])
            rows = [(x.start, y.start, x.stop, y.stop, red[y, x].max(), 0) for y, x in patches]
            rows = np.array(sorted(rows, key=lambda row: -row[4]), np.float32).reshape(-1, 6)
            return rows[(rows[:, 4] >= min_score) & (rows[:, 3] - rows[:, 1] >= MIN_HEIGHT)]

        return run


def create_patch_detector(blob_model, size=320, **options):
    card = ModelCard.load(blob_model).model_copy(update={"input": InputSpec(size=size)})
    return Detector(LoadedModel(card, PatchRuntime()), **options)


def draw_patches(size_wh, boxes):
    """Draw `boxes` on a dark image. A box may have its level as a fifth number."""
    rgb = np.full((size_wh[1], size_wh[0], 3), 30, np.uint8)
    for left, top, right, bottom, *level in boxes:
        rgb[top:bottom, left:right] = level[0] if level else 255
    return rgb


def generate_frames(images, rate=25):
    for index, rgb in enumerate(images):
        yield Frame(index, Fraction(index, rate), av.VideoFrame.from_ndarray(rgb, format="rgb24"))


def assert_boxes(detections, expected, pixels=1):
    """Assert that `detections` holds each of `expected` once, and nothing else."""
    expected = np.array([box[:4] for box in expected]).reshape(-1, 4)
    assert len(detections) == len(expected), detections.xyxy
    assert (np.abs(detections.xyxy[:, None] - expected).max(axis=2) <= pixels).any(axis=0).all(), detections.xyxy
