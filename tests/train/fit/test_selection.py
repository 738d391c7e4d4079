import numpy as np
import pytest
import torch

from pipeline.train import train
from serve.detections import Detections
from train.data.dataset import Sample
from train.fit.run import TrainingRun
from train.fit.selection import list_alphas, select_candidate
from train.fit.state import RunState, load_state_file, save_state_file
from train.model.checkpoint import load_checkpoint
from train.sample import write_sample_dataset
from train.scoring.matches import match_detections
from train.scoring.significance import BootstrapScores

XYXY = np.float32([[0, 0, 8, 8]])


def score_recall(recall, image_count):
    """Return the bootstrap scores of a model that detects the one object in a fraction `recall` of the images."""
    samples = [Sample(None, (8, 8), XYXY, np.zeros(1, int), np.zeros(1, bool))] * image_count
    hit = Detections(XYXY, np.ones(1), np.zeros(1, int), ["car"])
    detections = [hit if index < recall * image_count else hit[:0] for index in range(image_count)]
    return BootstrapScores(match_detections(samples, detections), np.arange(image_count))


@pytest.mark.parametrize(
    ("recalls", "image_count", "expected_alpha"),
    [
        pytest.param({0: 0.4, 0.3: 0.5, 1: 0.6}, 10, 0.3, id="too few images to leave the prior"),
        pytest.param({0: 0.4, 0.3: 0.5, 1: 0.6}, 200, 1, id="the same gain on many images"),
        pytest.param({0: 0.4, 0.3: 0.5, 0.6: 0.9, 1: 0.7}, 200, 0.6, id="the best significant gain"),
        pytest.param({0: 0.2, 0.3: 0.3, 0.6: 0.8, 1: 0.85}, 20, 0.6, id="no further than is significant"),
        pytest.param({0: 0.9, 0.3: 0.2, 1: 0.1}, 10, 0, id="got worse"),
    ],
)
def test_the_prior_ships_unless_another_alpha_is_significantly_better(recalls, image_count, expected_alpha):
    candidates = {alpha: score_recall(recall, image_count) for alpha, recall in recalls.items()}
    assert select_candidate(candidates, 0.3) == expected_alpha


def test_min_alpha_excludes_low_alphas_but_not_the_initial_weights():
    assert list_alphas(prior_alpha=0.9, min_alpha=0.6, is_validation_seen=False) == [0, 0.6, 0.9, 1]


def test_initial_weights_that_saw_the_validation_images_cannot_discard_a_new_class():
    assert list_alphas(prior_alpha=1, min_alpha=0.6, is_validation_seen=True) == [0.6, 1]


@pytest.mark.parametrize(("least_share", "expected_prior"), [(0.15, 0.15), (1.0, 0.8)])
def test_a_state_of_the_earlier_policy_resumes_with_its_lowest_alpha_as_the_prior(
    tmp_path, least_share, expected_prior
):
    RunState("digest", [], [], {}, {"tuned_share": 0.8}, "", None, least_share=least_share).save(tmp_path)
    (path,) = tmp_path.iterdir()
    save_state_file(load_state_file(path) | {"given": {}, "seen_by_given": [], "earlier_epochs": 0}, path)
    assert RunState.load(tmp_path).settings["tuned_share"] == expected_prior


@pytest.fixture(scope="module")
def mislabelled_data(tmp_path_factory):
    """Training labels with shifted classes, and correct validation labels."""
    data = tmp_path_factory.mktemp("mislabelled") / "data"
    write_sample_dataset(data, train_images=16, val_images=12)
    for label_file in (data / "labels/train").iterdir():
        rows = [row.split(maxsplit=1) for row in label_file.read_text().splitlines()]
        label_file.write_text("\n".join(f"{(int(class_id) + 1) % 3} {box}" for class_id, box in rows))
    return data


@pytest.mark.parametrize("tuned_share", ["auto", 0.9])
def test_wrong_labels_are_reported_and_only_an_explicit_alpha_ships_their_harm(
    mislabelled_data, published_weights, tmp_path, tuned_share
):
    (config_file := tmp_path / "config.yaml").write_text(f"tuned_share: {tuned_share}\noptimiser: {{lr: 0.003}}")
    run = train(mislabelled_data, tmp_path / "run", weights=published_weights, epochs=3, imgsz=160, config=config_file)
    assert "Check the labels" in run.metrics["verdict"]
    if tuned_share == "auto":
        assert run.map50 > 0.9 * run.untuned_map50
    else:
        assert run.metrics["tuned_share"] == tuned_share and not run.metrics["got_worse"]
        assert run.map50 < 0.9 * run.untuned_map50 and "because tuned_share is set" in run.metrics["verdict"]


def test_a_resumed_run_ships_the_alpha_that_it_reports(tmp_path, published_weights, tiny_dataset, monkeypatch):
    save_run = TrainingRun._save_state
    tuned_weights = {}

    def save_and_interrupt(run):
        save_run(run)
        tuned_weights.update(run.trainer.ema_model.state_dict())
        if len(run.history.epochs) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(TrainingRun, "_save_state", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(tiny_dataset, tmp_path / "run", weights=published_weights, epochs=2, imgsz=160)
    result = train(out=tmp_path / "run", resume=True)

    alpha = result.metrics["tuned_share"]
    assert 0 < alpha < 1 and f"α = {alpha}" in result.report.read_text(encoding="utf-8")
    name = "model.9.cv1.conv.weight"
    initial = load_checkpoint(published_weights).model.state_dict()[name]
    shipped = load_checkpoint(result.weights).model.state_dict()[name]
    torch.testing.assert_close(shipped, initial.lerp(tuned_weights[name], alpha))
