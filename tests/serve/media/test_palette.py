from itertools import combinations

import av
import numpy as np
import pytest
from av.video.reformatter import Colorspace
from PIL import Image

from serve.detections import Detections
from serve.media.drawing import draw_on_frame, draw_on_image
from serve.media.palette import PALETTE_SIZE, get_class_color


def create_detections(class_id):
    return Detections(np.array([[20, 20, 600, 600]], np.float32), np.ones(1, np.float32), np.array([class_id]), ["a"])


def test_80_classes_are_drawn_in_distinguishable_colours():
    black = np.zeros((64, 64, 3), np.uint8)
    colors = np.array([[draw_on_image(black, create_detections(class_id))[40, 20] for class_id in range(80)]])
    bands = Image.fromarray(colors).convert("LAB").split()
    lab = np.stack(bands, axis=-1)[0] * (100 / 255, 1, 1)
    assert min(np.linalg.norm(first - second) for first, second in combinations(lab, 2)) > 15


def test_colours_are_unique_within_palette():
    assert len({get_class_color(class_id) for class_id in range(PALETTE_SIZE)}) == PALETTE_SIZE
    assert get_class_color(PALETTE_SIZE + 12) == get_class_color(12)


@pytest.mark.parametrize("colorspace", [Colorspace.ITU601, Colorspace.ITU709])
def test_video_colour_matches_palette(colorspace):
    frame = av.VideoFrame.from_ndarray(np.zeros((1080, 1920), np.uint8), format="yuv420p")
    frame.colorspace = colorspace
    draw_on_frame(frame, create_detections(0))
    assert frame.to_ndarray(format="rgb24")[300, 22] == pytest.approx(get_class_color(0), abs=4)
