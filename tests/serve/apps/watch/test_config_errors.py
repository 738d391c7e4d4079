import re

import numpy as np
import pytest
from PIL import Image

from pipeline.watch import read_watch_config
from serve.apps.watch import preview
from serve.apps.watch.config import CameraConfig
from serve.base.errors import LowsightError


@pytest.fixture
def read_camera(tmp_path, blob_model):
    def read_config(text):
        (tmp_path / "cameras.yaml").write_text(f"model: {blob_model}\ncameras:\n  gate: {text}\n")
        return read_watch_config(tmp_path / "cameras.yaml").cameras["gate"]

    return read_config


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("rtsp://127.0.0.1/live", "with the keys url, zones"),
        ("{url: 0, zones: {a: [[0, 0], [1, 0], [1, 1]]}}", "with the keys polygon, classes"),
        ("{url: 0, zones: {a: {polygon: [0, 0, 1, 0, 1, 1]}}}", "a list of points, such as"),
        ("{url: 0, zones: {a: {polygon: '0,0,1,0,1,1'}}}", "a list of points, such as"),
        ("{url: 0, lines: {a: {from: 0.5, to: [1, 1]}}}", "a point is two fractions"),
        ("{url: rtsp://admin:${PASSWORD}@127.0.0.1/live}", "Put quotes around"),
    ],
)
def test_malformed_setting_error_shows_the_expected_format(read_camera, text, advice):
    with pytest.raises(LowsightError, match=re.escape(advice)):
        read_camera(text)


def test_single_ignore_polygon_needs_no_enclosing_list(read_camera):
    assert read_camera("{url: 0, ignore: [[0, 0], [1, 0], [1, 1]]}").ignore == [[(0, 0), (1, 0), (1, 1)]]


def test_line_label_does_not_overlap_zone_label():
    def count_name_pixels(**settings):
        zones = {"drive": {"polygon": [[0, 0.5], [1, 0.5], [1, 1], [0, 1]]}}
        camera = CameraConfig.model_validate({"url": "0", "zones": zones} | settings)
        rgb = np.array(preview.draw_shapes(Image.new("RGB", (1280, 720)), camera))
        return (rgb[520:560, 400:880] == preview.ZONE_COLOR).all(axis=2).sum()

    assert count_name_pixels(lines={"kerb": {"from": [0, 0.7], "to": [1, 0.7]}}) == count_name_pixels() > 0
