"""`export --imgsz auto`."""

import shutil
from copy import copy
from dataclasses import replace

import numpy as np
import pytest

from export import model_directory
from pipeline.export import export
from serve import LowsightError
from train.data.inspection import inspect
from train.model.checkpoint import load_checkpoint, save_checkpoint
from train.scoring.input_size import AccuracyDrop, choose_input_size
from train.scoring.significance import BootstrapScores


def save_with_tuning(weights, path, **tuning):
    checkpoint = load_checkpoint(weights)
    save_checkpoint(replace(checkpoint, tuning=checkpoint.tuning.model_copy(update=tuning)), path)
    return path


@pytest.fixture(scope="module")
def data(quickstart):
    return quickstart[0] / "data"


def test_oversized_input_is_reduced_and_recorded_in_the_card(trained_weights, data, tmp_path, monkeypatch):
    monkeypatch.setattr(model_directory, "write_model_directory", lambda request, _: request)
    weights = save_with_tuning(trained_weights, tmp_path / "a.pt", imgsz=320)
    request = export(weights, tmp_path / "model", precision="fp32", imgsz="auto", data=data)
    choice = request.choices["imgsz"]
    size = request.card.input.size
    assert size == choice["size"] < 320 and choice["frames"] == 48
    assert request.card.provenance.map50 == choice["tried"][str(size)]["map50"] >= choice["map50_as_trained"] - 0.01


def test_validated_weights_are_scored_if_best_trained_on_every_frame(trained_weights, data, tmp_path):
    everything = [sample.digest for sample in inspect([data]).dataset.samples]
    best = save_with_tuning(trained_weights, tmp_path / "best.pt", trained_on=everything)
    head = load_checkpoint(best).tuning.head
    alone = choose_input_size(best, head, [data])
    assert alone.size == 192 and "got 0 frames" in alone.summary and not alone.measurements["tried"]
    shutil.copy(trained_weights, tmp_path / "validated.pt")
    figures = choose_input_size(best, head, [data]).measurements
    assert (figures["weights"], figures["frames"]) == ("validated.pt", 48) and "160" in figures["tried"]


@pytest.mark.parametrize(
    ("weighted_drop", "unweighted_drop", "noise", "is_acceptable"),
    [(0.004, 0.004, 0.002, True), (0, 0, 0.02, False), (0.012, 0.012, 0, False), (0, 0.05, 0.001, False)],
)
def test_drop_is_acceptable_only_if_its_upper_bound_is_small(weighted_drop, unweighted_drop, noise, is_acceptable):
    reference = BootstrapScores.__new__(BootstrapScores)
    reference.unweighted = [0.7]
    reference.weighted = np.full(401, 0.7)
    reference.blocks = np.arange(12)
    smaller = copy(reference)
    smaller.unweighted = [0.7 - unweighted_drop]
    smaller.weighted = 0.7 - weighted_drop - np.append(0, np.random.default_rng(0).normal(0, noise, 400))
    assert AccuracyDrop.from_scores(reference, smaller).is_acceptable == is_acceptable


def test_auto_size_requires_labels(quickstart, trained_weights, tmp_path):
    with pytest.raises(LowsightError, match="needs labels"):
        export(trained_weights, tmp_path / "model", imgsz="auto", data=quickstart[0] / "videos/fog.mp4")
    assert not (tmp_path / "model").exists()
