import numpy as np
import pytest
from media import create_scene

from train.degradations import DEGRADATIONS, degrade
from train.degradations.camera import apply_camera_effects
from train.degradations.lamps import draw_lamps

STRIPES = np.broadcast_to(np.where(np.arange(320) // 20 % 2, 200, 60).astype(np.uint8)[:, None], (180, 320, 3)).copy()


def measure_contrast(rgb):
    return rgb[:, 25:35].mean() - rgb[:, 45:55].mean()


@pytest.mark.parametrize("condition", DEGRADATIONS)
def test_degradation_is_seeded_and_grows_with_severity(condition):
    none, mild, full = (degrade(STRIPES, condition, severity, seed=1) for severity in (0, 0.4, 1))
    assert np.array_equal(none, STRIPES) and np.array_equal(full, degrade(STRIPES, condition, 1, seed=1))
    assert np.array_equal(full, degrade(STRIPES, condition, 1, seed=2)) == (condition == "article")
    assert 0 < np.abs(mild - STRIPES.astype(int)).mean() < np.abs(full - STRIPES.astype(int)).mean()


@pytest.mark.parametrize("condition", DEGRADATIONS)
@pytest.mark.parametrize(("dark", "light"), [(8, 20), (30, 70), (50, 110), (150, 165)])
def test_objects_in_a_dark_or_flat_frame_do_not_vanish(condition, dark, light):
    frame = np.where(STRIPES > 100, light, dark).astype(np.uint8)
    assert min(measure_contrast(degrade(frame, condition, 1, seed)) for seed in range(5)) >= min(light - dark, 16)


@pytest.mark.parametrize("condition", DEGRADATIONS)
@pytest.mark.parametrize("size_wh", [(1, 1), (300, 2), (5, 333)])
def test_degradation_keeps_any_image_shape(condition, size_wh):
    rgb = np.asarray(create_scene(0, size_wh))
    assert DEGRADATIONS[condition](rgb, 1, np.random.default_rng(0)).shape == rgb.shape


def test_article_condition_applies_gamma_1_8():
    assert degrade(STRIPES, "article")[90, 30, 0] == round(255 * (200 / 255) ** 1.8)


def test_night_is_darker_and_noisier():
    nights = np.array([degrade(STRIPES, "night", seed=seed) for seed in range(5)], int)
    assert np.median(nights) < np.median(STRIPES) / 2 and np.diff(nights[:, :, 25:35], axis=1).std() > 0.3


def test_fog_thickens_with_distance():
    foggy = degrade(STRIPES, "fog")
    assert measure_contrast(foggy[:20]) < 0.5 * measure_contrast(foggy[-20:])


def test_underwater_attenuates_red_most():
    red, green, blue = degrade(STRIPES, "underwater").mean(axis=(0, 1))
    assert red < 0.7 * min(green, blue)


def test_lamps_light_the_vehicle_and_not_the_far_background():
    dark = np.full((100, 200, 3), 20, np.uint8)
    lit = draw_lamps(dark, np.array([[10.0, 10, 50, 40], [190, 90, 200, 100]]), 1, np.random.default_rng(0))
    assert lit[10:40, 10:50].max() > 150 and (lit[:, 110:160] == 20).all()


def test_camera_effects_change_pixels_without_shifting_objects():
    rgb = np.zeros((41, 41, 3), np.uint8)
    rgb[15:26, 15:26] = 100, 40, 20
    original = rgb.copy()
    rng = np.random.default_rng(0)
    assert (apply_camera_effects(rgb, 0, rng) == original).all()
    changed = apply_camera_effects(rgb, 1, rng)
    assert (rgb == original).all() and (changed == changed[..., :1]).all()
    assert changed[20, 20, 0] > 60 and 0 < changed[14, 20, 0] < changed[20, 20, 0]
    assert np.argwhere(changed[..., 0]).mean(axis=0).tolist() == [20, 20]
