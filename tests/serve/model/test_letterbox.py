import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from media import create_image

from serve.model.letterbox import MAX_DETECTIONS, Letterbox


@pytest.mark.parametrize(
    ("source_wh", "size", "input_wh"),
    [
        ((1280, 720), 640, (640, 384)),
        ((478, 850), 640, (384, 640)),
        ((100, 100), 320, (320, 320)),
        ((100, 100), (384, 640), (640, 384)),
    ],
)
def test_input_size_follows_aspect_ratio_unless_fixed(source_wh, size, input_wh):
    assert Letterbox.fit(source_wh, size).input_wh == input_wh


@given(st.integers(1, 8000), st.integers(1, 8000), st.integers(4, 40))
def test_any_image_size_has_enough_anchors_and_restores_exactly(width, height, cells):
    letterbox = Letterbox.fit((width, height), 32 * cells)
    assert max(letterbox.input_wh) == 32 * cells
    assert sum(letterbox.input_wh[0] * letterbox.input_wh[1] / stride**2 for stride in (8, 16, 32)) >= MAX_DETECTIONS
    corners = np.array([[*letterbox.offset_xy, *np.add(letterbox.offset_xy, letterbox.scaled_wh)]], np.float32)
    assert letterbox.restore_boxes(corners).tolist() == [[0, 0, width, height]]


def test_image_is_centered_on_padding():
    letterboxed = Letterbox.fit((640, 360), 320).apply(create_image((640, 360)))
    assert letterboxed[:, 0, 0].tolist() == [114] * 6 + [30] * 180 + [114] * 6
    assert letterboxed[16:36, 20:50].min() > 250
