"""Runs on data with no split of its own: held-out frames, honest scores afterwards, and continuing."""

import shutil

import pytest
import torch
import yaml
from commands import read_json

from pipeline.ablate import ablate
from pipeline.config import find_training_data
from pipeline.evaluate import evaluate
from pipeline.train import train
from serve import LowsightError
from serve.base.files import compute_sha256
from train.config import read_run_settings
from train.fit.plan import load_initial_model, plan_run
from train.fit.state import RunState
from train.model.checkpoint import load_checkpoint, save_checkpoint
from train.recipes import resolve_config
from train.sample import write_sample_dataset


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    """Two datasets with no split."""
    root = tmp_path_factory.mktemp("unsplit")
    write_sample_dataset(root / "sample", train_images=0, val_images=30)
    for index, image in enumerate(sorted((root / "sample/images/val").iterdir())):
        (directory := root / ("old" if index < 20 else "new")).mkdir(exist_ok=True)
        shutil.copy(image, directory)
        shutil.copy(root / "sample/labels/val" / f"{image.stem}.txt", directory)
        (directory / "classes.txt").write_text("car\nperson\nfish")
    return root / "old", root / "new"


@pytest.fixture(scope="module")
def run(directories, trained_weights, tmp_path_factory):
    source = load_checkpoint(trained_weights)
    source.tuning.trained_on.clear()
    save_checkpoint(source, weights := tmp_path_factory.mktemp("start") / "start.pt")
    return train(directories[0], tmp_path_factory.mktemp("run"), weights=weights, epochs=2, imgsz=160)


def list_trained_images(checkpoint, directory):
    trained_on = load_checkpoint(checkpoint).tuning.trained_on
    return {str(path) for path in directory.glob("*.jpg") if compute_sha256(path)[:16] in trained_on}


def test_the_model_is_scored_on_held_out_frames_and_then_refitted(run, directories):
    split = read_json(run.folder / "split.json")
    assert (len(split["train"]), len(split["val"])) == (16, 4)
    assert list_trained_images(run.folder / "validated.pt", directories[0]) == set(split["train"])
    assert list_trained_images(run.weights, directories[0]) == {*split["train"], *split["val"]}
    assert [bool(epoch["validation"]) for epoch in run.metrics["epochs"]] == [True, False]
    page = run.report.read_text(encoding="utf-8")
    assert "after epoch 1. It then trained on them too" in page
    assert page.index("Before and after") < page.index("By class") < page.index("What to label next")


def test_evaluate_never_scores_a_model_on_frames_that_it_was_trained_on(run, directories, tmp_path):
    result = evaluate(run, directories[0], tmp_path / "run", degraded=False)
    assert result.metrics["images"] == 4 and result.map50 == pytest.approx(run.map50, abs=0.002)
    with pytest.raises(LowsightError, match="trained on every image here"):
        evaluate(shutil.copy(run.weights, tmp_path), directories[0], tmp_path / "copy")


def test_a_finished_run_continues_with_more_frames_and_is_validated_on_unseen_ones(run, directories, tmp_path):
    with pytest.raises(LowsightError, match=f"--weights {run.folder}"):
        train(out=run, epochs=5, resume=True)
    continued = train(list(directories), tmp_path, weights=run, epochs=1)
    before, after = (set(read_json(one.folder / "split.json")["val"]) for one in (run, continued))
    assert after and before.isdisjoint(after) and "had not trained on" in continued.metrics["scored_on"]
    assert list_trained_images(continued.folder / "validated.pt", directories[0]) == list_trained_images(
        run.weights, directories[0]
    )
    assert list_trained_images(continued.folder / "validated.pt", directories[1]).isdisjoint(after)
    assert load_checkpoint(continued.weights).tuning.imgsz == 160


def compute_weight_distance(first, second):
    pairs = zip(*(load_checkpoint(path).model.parameters() for path in (first, second)), strict=True)
    return float(torch.cat([(a - b).detach().flatten() for a, b in pairs]).norm())


def test_a_continued_run_starts_from_the_shipped_weights_and_reports_biased_scores(run, tmp_path):
    (config_file := tmp_path / "frozen.yaml").write_text("tuned_share: 1\noptimiser: {lr: 1.0e-12}")
    continued = train(out=tmp_path / "continued", weights=run, epochs=2, config=config_file)
    assert (
        compute_weight_distance(continued.weights, run.weights)
        < 1e-6
        < compute_weight_distance(run.weights, run.folder / "validated.pt")
    )
    page = continued.report.read_text(encoding="utf-8")
    assert "had trained on 4 of the 4" in page and "made the model" not in page
    # No weights of this run are free of the validation images.
    assert not (continued.folder / "validated.pt").exists()


def test_a_harmful_continuation_ships_the_initial_weights(run, directories, tmp_path):
    (config_file := tmp_path / "harmful.yaml").write_text("optimiser: {lr: 0.02}")
    continued = train(out=tmp_path / "continued", weights=run, epochs=2, config=config_file)
    assert continued.metrics["got_worse"] and "keeps the initial weights" in continued.metrics["verdict"]
    assert (
        compute_weight_distance(continued.weights, run.weights) == 0
        and len(list_trained_images(continued.weights, directories[0])) == 20
    )


def test_an_older_state_of_a_continued_run_resumes_from_the_weights_that_it_was_given(tmp_path):
    RunState("", [], ["a"], {"weight": torch.zeros(1)}, {}, "", None).save(tmp_path)
    older_keys = {"given": {"weight": torch.ones(1)}, "seen_by_given": ["a", "b"], "earlier_epochs": 80}
    torch.save(torch.load(tmp_path / "resume.state") | older_keys, tmp_path / "resume.state")
    state = RunState.load(tmp_path)
    assert state.start["weight"] == 1 and state.seen_before == ["a", "b"]


def test_starting_from_an_unfinished_run_names_resume(run, directories, tmp_path, info_log):
    (shutil.copytree(run.folder, tmp_path / "run") / "metrics.json").rename(tmp_path / "run/resume.state")
    plan_run(
        resolve_config({"data": directories[0], "imgsz": 160}),
        load_initial_model(str(tmp_path / "run")),
        torch.device("cpu"),
    )
    assert "is unfinished" in info_log.text and "--resume" in info_log.text


def test_ablate_without_a_test_split_scores_each_recipe_when_it_has_finished(run, directories, tmp_path):
    ablate(directories[1], tmp_path, "default", 1, weights=str(run.weights), epochs=1, imgsz=128)
    metrics = read_json(tmp_path / "runs/default-seed0/metrics.json")
    assert metrics["scored_after_epoch"] == len(metrics["epochs"]) == 1


def test_version_1_keys_are_translated_in_a_stored_run_only(directories, tmp_path):
    settings = {"data": [str(directories[0])], "recipe": "no-imprint", "imprint": False, "blend": False}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings | {"optimiser": {"one_scene_boost": 2}}))
    assert (
        find_training_data(tmp_path) == [directories[0]]
        and resolve_config(read_run_settings(tmp_path)).tuned_share == 1
    )
    with pytest.raises(LowsightError, match="imprint"):
        resolve_config({"data": ".", "imprint": True})
