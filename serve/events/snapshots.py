"""The images that show an event's object."""

import av
import numpy as np
from PIL import Image

from serve.detections import Detections
from serve.events.sample import Observation
from serve.media.brightening import brighten_image
from serve.media.drawing import draw_on_image
from serve.media.images import Pixels, encode_jpeg
from serve.media.inputs import load_rgb
from serve.media.resize import get_image_size

CROP_SIDE = 256
FRAME_SIDE = 1280
JPEG_QUALITY = 90


def crop_object(image: Pixels | av.VideoFrame, box: np.ndarray) -> Pixels:
    """Return the normalised `box` with a margin, brightened if dark."""
    frame = Image.fromarray(load_rgb(image, FRAME_SIDE))
    xyxy = box * (frame.size * 2)
    margin = max(8, 0.25 * (xyxy[2:] - xyxy[:2]).max())
    left, top, right, bottom = (xyxy + np.array([-1, -1, 1, 1]) * margin).clip(0, frame.size * 2).round().tolist()
    # A box that the tracker predicted may lie outside the frame, and an empty image cannot be saved.
    crop = frame.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
    crop.thumbnail((CROP_SIDE, CROP_SIDE))
    return brighten_image(np.asarray(crop))


def encode_crop(image: Pixels | av.VideoFrame | bytes, box: np.ndarray) -> bytes:
    """Return `crop_object`'s result as a JPEG. An `image` of bytes already is one."""
    return image if isinstance(image, bytes) else encode_jpeg(crop_object(image, box), JPEG_QUALITY)


def draw_observation(image: av.VideoFrame, observation: Observation) -> Pixels:
    """Return the whole of `image`, brightened if dark, with the observation's box."""
    rgb = brighten_image(load_rgb(image, FRAME_SIDE))
    xyxy = np.array([observation.box * (get_image_size(rgb) * 2)], np.float32)
    scores = np.array([observation.score], np.float32)
    return draw_on_image(rgb, Detections(xyxy, scores, np.array([observation.class_id]), [observation.label]))


def get_snapshot_name(number: int) -> str:
    """Return the path, relative to the output directory, of the snapshot of a job's event."""
    return f"snapshots/{number:06}.jpg"
