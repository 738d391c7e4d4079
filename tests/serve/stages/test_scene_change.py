import numpy as np
import pytest
from media import BOX, create_image
from PIL import Image

from serve.stages.scene_change import SceneChangeDetector


def generate_scene(seed, width=320):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, width // 32, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, 180), Image.Resampling.BICUBIC))


def darken_image(rgb, seed):
    return (0.12 * rgb + np.random.default_rng(seed).normal(0, 4, rgb.shape)).clip(0, 255).astype(np.uint8)


def add_lamp(rgb, box=(100, 40, 200, 130)):
    return np.maximum(rgb, create_image(box=box, background=0))


def add_bars(rgb):
    return np.pad(rgb[:, :120], ((0, 0), (100, 100), (0, 0)))


@pytest.mark.parametrize(
    ("render_frame", "expected"),
    [
        pytest.param(lambda i: generate_scene(i // 4), [4, 8], id="cuts"),
        pytest.param(lambda i: darken_image(generate_scene(i // 4), i), [4, 8], id="cuts-in-the-dark"),
        pytest.param(lambda i: add_bars(generate_scene(i // 4)), [4, 8], id="cuts-between-black-bars"),
        pytest.param(lambda i: add_lamp(generate_scene(i // 4) // 2), [4, 8], id="cuts-behind-a-bright-box"),
        pytest.param(
            lambda i: add_lamp(darken_image(generate_scene(i // 4), i), BOX),
            [4, 8],
            id="cuts-in-the-dark-behind-a-lamp",
        ),
        pytest.param(lambda i: add_lamp(generate_scene(0) // (8 if i < 5 else 2)), [], id="lights-on-beside-a-lamp"),
        pytest.param(lambda i: create_image(background=5 if i < 5 else 90), [], id="lights-on-a-plain-wall"),
        pytest.param(lambda i: darken_image(create_image(box=(0, 0, 0, 0)), i), [], id="only-noise"),
        pytest.param(lambda i: darken_image(generate_scene(0), i) if i < 5 else generate_scene(0), [], id="lights-on"),
        pytest.param(lambda i: generate_scene(0, 960)[:, 4 * i * i :][:, :320], [], id="ever-faster-pan"),
        pytest.param(lambda i: generate_scene(0, 960)[:, 45 * (i // 4) :][:, :320], [], id="jolts"),
        pytest.param(lambda i: create_image(box=(30 * i, 20, 30 * i + 28, 170)), [], id="fast-object-on-a-plain-wall"),
    ],
)
def test_only_another_scene_is_a_scene_change(render_frame, expected):
    detector = SceneChangeDetector()
    assert [i for i in range(10) if detector(render_frame(i))] == expected
