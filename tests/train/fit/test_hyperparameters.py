from dataclasses import replace

import numpy as np
import pytest
import torch
from datasets import CAR_ROW
from hypothesis import given
from hypothesis import strategies as st
from media import create_scene
from PIL import Image

from pipeline.config import inherit_from_run
from serve.detections import Detections
from train.data.dataset import Sample
from train.fit.hyperparameters import DatasetStatistics, resolve_hyperparameters
from train.fit.plan import load_initial_model, plan_run
from train.fit.schedule import Schedule
from train.recipes import resolve_config
from train.sample import write_sample_dataset
from train.scoring.matches import match_detections
from train.scoring.significance import BootstrapScores, compute_weighted_map50

CPU = torch.device("cpu")
DIVERSE_PHOTOS = DatasetStatistics(
    image_count=100,
    class_count=60,
    scene_count=70,
    headroom=0.9,
    is_pretrained=True,
    initial_map50=0.45,
    has_new_class=False,
)
ANY_STATISTICS = st.builds(
    DatasetStatistics,
    image_count=st.integers(2, 10**5),
    class_count=st.integers(1, 100),
    scene_count=st.floats(1, 10**4),
    headroom=st.floats(0, 1),
    initial_map50=st.floats(0, 1),
)


def resolve_for(statistics, **settings):
    return resolve_hyperparameters(resolve_config({"data": "."}, settings), statistics)


def plan_images(directory, draw_image, source="yolov10n", **settings):
    for index in range(50):
        draw_image(index).save(directory / f"{index}.png")
        (directory / f"{index}.txt").write_text(CAR_ROW)
    (directory / "classes.txt").write_text("car")
    return plan_run(resolve_config({"data": directory, "imgsz": 128}, settings), source, CPU)


def draw_fixed_camera_frame(index):
    rgb = np.array(create_scene(0))
    rgb[:8, index : index + 8] = 255
    return Image.fromarray(rgb)


@given(ANY_STATISTICS)
def test_explicit_settings_are_never_changed(statistics):
    optimiser = {"lr": 0.002, "averaged_share": 0.1, "final_lr_share": 0.2}
    settings = {"epochs": 90, "tuned_share": 0.05, "usual_conf": 0.3, "optimiser": optimiser}
    config = resolve_config({"data": ".", "augment": {"degrade": 0.9}}, settings)
    assert resolve_hyperparameters(config, statistics) == config


@given(ANY_STATISTICS)
def test_better_initial_weights_are_never_changed_more(statistics):
    weaker = resolve_for(replace(statistics, initial_map50=statistics.initial_map50 / 2))
    stronger = resolve_for(statistics)
    assert stronger.optimiser.lr <= weaker.optimiser.lr and 0 < stronger.tuned_share <= weaker.tuned_share


@given(ANY_STATISTICS)
def test_a_few_cameras_are_tuned_in_full_and_a_new_class_mostly(statistics):
    assert resolve_for(replace(statistics, scene_count=5)).tuned_share == 1
    assert resolve_for(replace(statistics, has_new_class=True)).tuned_share > 0.5


@pytest.mark.parametrize("class_count", [1, 3, 60])
def test_diverse_photos_of_known_classes_stay_near_the_initial_weights(class_count):
    assert resolve_for(replace(DIVERSE_PHOTOS, class_count=class_count, initial_map50=0.2)).tuned_share < 0.2


@pytest.mark.parametrize(
    ("changes", "settings", "is_long"),
    [
        pytest.param({}, {}, True, id="default length"),
        pytest.param({}, {"batch": 64}, False, id="few steps"),
        pytest.param({}, {"optimiser": {"lr": 0.01}}, False, id="explicit lr"),
        pytest.param({}, {"footage": "night.mp4"}, False, id="footage"),
        pytest.param({"is_pretrained": False}, {}, False, id="random weights"),
    ],
)
def test_only_a_run_that_overfits_gets_a_long_ema(changes, settings, is_long):
    short_run = resolve_for(DIVERSE_PHOTOS, epochs=5, batch=1).optimiser
    optimiser = resolve_for(replace(DIVERSE_PHOTOS, **changes), **settings).optimiser
    assert (optimiser.averaged_share > short_run.averaged_share) == is_long
    assert (optimiser.final_lr_share > short_run.final_lr_share) == is_long


def test_only_images_that_the_initial_weights_know_are_regularized(tmp_path, published_weights):
    source = load_initial_model(str(published_weights))
    write_sample_dataset(tmp_path / "known", train_images=40, val_images=6)
    known = plan_run(resolve_config({"data": tmp_path / "known", "imgsz": 192}), source, CPU)
    (tmp_path / "camera").mkdir()
    camera = plan_images(tmp_path / "camera", draw_fixed_camera_frame, source, classes={"car": "crab"})
    assert known.config.optimiser.lr < camera.config.optimiser.lr / 3
    assert known.config.tuned_share < camera.config.tuned_share == 1
    assert known.min_alpha < camera.min_alpha


@pytest.mark.parametrize(("level", "spread", "is_degraded"), [(128, 127, True), (30, 25, False), (170, 10, False)])
def test_only_clear_images_are_degraded(tmp_path, level, spread, is_degraded):
    config = plan_images(tmp_path, lambda index: create_scene(index, level=level, spread=spread)).config
    assert (config.augment.degrade > 0.05) == is_degraded


@pytest.mark.parametrize("epochs", [1, 2, 3, 10, 150])
def test_held_out_frames_join_after_the_score_and_before_the_end(epochs):
    schedule = Schedule.from_config(resolve_config({"data": ".", "epochs": epochs}), 16, 4, False)
    shown = [set(schedule.list_image_indices(epoch)) for epoch in range(schedule.epochs)]
    assert shown[: schedule.selection_epoch] == [set(range(16))] * schedule.selection_epoch
    assert shown[-1] == set(range(20))
    assert schedule.total_batches == sum(map(schedule.count_batches, range(schedule.epochs)))


def test_weighted_map50_equals_the_bootstraps_point_estimate():
    rng = np.random.default_rng(0)
    xyxy = np.float32([[10 * i, 0, 10 * i + 8, 8] for i in range(5)])
    samples = [Sample(None, (50, 8), xyxy, np.array([0, 0, 0, 0, 1]), np.zeros(5, bool))] * 9
    detections = [Detections(xyxy, np.sort(rng.random(5))[::-1], rng.integers(2, size=5), [""] * 5) for _ in samples]
    resampled = BootstrapScores(matches := match_detections(samples, detections), np.arange(9))
    assert resampled.unweighted[0] != compute_weighted_map50(matches) == pytest.approx(resampled.weighted[0], abs=1e-12)


@pytest.mark.parametrize(("began_from", "frozen"), [("yolov10n", 3), ("yolov10n-scratch", 0)])
def test_continuing_a_run_from_scratch_trains_its_first_layers_too(tmp_path, began_from, frozen):
    (tmp_path / "config.yaml").write_text(f"data: frames\nweights: {began_from}")
    (tmp_path / "best.pt").touch()
    assert resolve_config(inherit_from_run({"weights": str(tmp_path)})).optimiser.frozen_layers == frozen


def test_continuing_a_run_for_the_nms_free_head_keeps_to_that_head(tmp_path):
    (tmp_path / "config.yaml").write_text("data: frames\nhead: nms-free")
    (tmp_path / "best.pt").touch()
    assert resolve_config(inherit_from_run({"weights": str(tmp_path)})).head == "nms-free"


@pytest.mark.parametrize(("epochs", "images_per_step"), [(10, 16), (300, 32), (1000, 64)])
def test_the_stock_recipe_accumulates_fewer_batches_in_a_short_run(tmp_path, epochs, images_per_step):
    """An epoch has 3 batches of 16. ultralytics keeps 400 steps, and scales its lr by the root of the step size."""
    optimiser = plan_images(tmp_path, create_scene, recipe="stock", epochs=epochs).config.optimiser
    assert optimiser.images_per_step == images_per_step
    assert optimiser.lr == pytest.approx(0.002 * (images_per_step / 64) ** 0.5)
