import html
import shutil
from dataclasses import replace

import numpy as np
import pytest
from commands import read_json

from pipeline.config import find_training_data
from pipeline.evaluate import evaluate
from pipeline.train import train
from serve import LowsightError
from serve.base.files import compute_sha256
from train.data.image_statistics import DIGEST_LENGTH
from train.data.reading import read_dataset
from train.fit.trainer import Trainer
from train.footage import self_training, teacher
from train.footage.frames import SampledFrames
from train.footage.self_training import SelfTraining
from train.footage.student import Student
from train.footage.summary import _list_class_warnings
from train.model.checkpoint import load_checkpoint


@pytest.fixture(scope="module")
def footage(quickstart, tmp_path_factory):
    """Frames without their labels, in a subfolder for each camera."""
    directory = tmp_path_factory.mktemp("footage")
    for index, image in enumerate(sorted((quickstart[0] / "data/images/train").iterdir())[-8:]):
        (camera := directory / f"camera-{index % 2}").mkdir(exist_ok=True)
        # The added byte makes it a file that the starting weights have not trained on.
        (camera / f"{index // 2}{image.suffix}").write_bytes(image.read_bytes() + b"\0")
    return directory


@pytest.fixture
def options(footage, trained_weights, tmp_path, monkeypatch):
    monkeypatch.setattr(teacher, "TUNED_SCALES", (1.0,))
    (tmp_path / "gentle.yaml").write_text("optimiser: {lr: 0.00001, norm_momentum: 0}\nadaptation: {steps: 1}")
    weights = shutil.copyfile(trained_weights, tmp_path / "start.pt")  # In its run, it would bring that run's data.
    return {"footage": footage, "weights": weights, "imgsz": 160, "config": tmp_path / "gentle.yaml"}


def have_equal_weights(first, second):
    first, second = (load_checkpoint(path).model.state_dict() for path in (first, second))
    return all(tensor.equal(second[name]) for name, tensor in first.items())


def test_a_run_without_labels_resumes_claims_no_score_and_is_a_run_like_any_other(
    options, footage, tmp_path, monkeypatch
):
    monkeypatch.setattr(self_training, "ROUND_STEP_FRACTIONS", (0.5, 0.5))
    out = tmp_path / "run"
    train_epoch = Trainer.train_epoch
    calls = []

    def interrupt_second_epoch(self, epoch):
        calls.append(epoch)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return train_epoch(self, epoch)

    monkeypatch.setattr(Trainer, "train_epoch", interrupt_second_epoch)
    with pytest.raises(KeyboardInterrupt):
        train(out=out, classes=["person,car"], **options)
    run = train(out=out, resume=True)
    assert len(calls) == 3, "the first round must not be trained again"
    assert run.names == ["person", "car"] and run.map50 is None and run.untuned_map50 is None
    assert [one["accepted"] for one in run.metrics["footage"]["rounds"]] == [True] * 2
    assert "gives no score" in run.report.read_text() and read_json(out / "split.json")["val"] == []
    assert not list(out.rglob("*.state"))

    learned = {compute_sha256(image)[:DIGEST_LENGTH] for image in footage.glob("*/*")}
    assert learned <= set(load_checkpoint(run.weights).tuning.adapted_on)
    assert find_training_data(out) == [out / "footage/images"]
    stored = read_dataset(out / "footage").samples
    assert len(stored) == 8 and all(sample.model_labelled for sample in stored)
    with pytest.raises(LowsightError, match="A model made these labels"):
        evaluate(run, data=out / "footage", out=tmp_path / "circular")
    (out / "footage/labels/model-labelled.json").unlink()
    with pytest.raises(LowsightError, match="has trained on every image"):
        evaluate(run, data=out / "footage", out=tmp_path / "learned")


def test_a_collapse_keeps_the_initial_weights(options, trained_weights, tmp_path, monkeypatch):
    def return_collapsed_model(self, *_):
        model = self.copy_model()
        for parameter in model.model[-1].cv3.parameters():
            parameter.data.zero_()
        return model

    monkeypatch.setattr(Student, "train_round", return_collapsed_model)
    # As with a new class, the untuned model sets no bar of its own.
    monkeypatch.setattr(SelfTraining, "initial_agreement", property(lambda _: 0.0, lambda *_: None), raising=False)
    run = train(out=tmp_path / "run", **options)
    assert run.metrics["best"] == "the starting weights"
    assert [one["agreement"] for one in run.metrics["footage"]["rounds"]] == [0]
    assert have_equal_weights(run.weights, trained_weights)


def test_only_ground_truth_labels_are_scored(options, footage, tiny_dataset, tmp_path, monkeypatch):
    monkeypatch.delattr(SelfTraining, "run_rounds")
    rounds = []

    def record_round(self, config, steps, ground_truth, extra, extra_ratio):
        rounds.append(({sample.split for sample in ground_truth}, [sample.model_labelled for sample in extra]))
        return self.copy_model()

    monkeypatch.setattr(Student, "train_round", record_round)
    run = train(
        tiny_dataset, tmp_path / "run", epochs=1, **options | {"footage": [footage, tiny_dataset / "images/val"]}
    )
    split = read_json(run.folder / "split.json")
    assert run.map50 > 0.3 and all(path.startswith(str(tiny_dataset)) for path in split["train"] + split["val"])
    assert rounds == [({"train"}, []), ({"train"}, [True] * 8)]
    # The validation frames were in the footage too, and were left out of it.
    assert run.metrics["model_labelled_photos"] == 8 and np.isfinite(run.untuned_map50)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"footage": "nowhere.mp4"}, "no footage at"),
        ({"footage": "rtsp://admin:secret@127.0.0.1/live"}, "not from an address"),
        ({"footage": None, "data": ".", "classes": "car"}, "pass --footage too"),
        ({"weights": "yolov10n-scratch"}, "--class NAME"),
    ],
)
def test_invalid_input_raises_and_leaves_no_output(options, tmp_path, mistake, message):
    with pytest.raises(LowsightError, match=message):
        train(out=tmp_path / "run", **options | mistake)
    assert not (tmp_path / "run").exists()


def test_the_report_tells_what_was_trained_on_and_its_commands_can_be_pasted(options, tmp_path, monkeypatch):
    def ignore_people(self, candidates):
        samples = labelled(self, candidates)
        return [replace(sample, ignored=sample.ignored | (sample.class_ids == 0)) for sample in samples]

    labelled = SampledFrames.build_samples
    monkeypatch.setattr(SampledFrames, "build_samples", ignore_people)
    monkeypatch.setattr(self_training, "ROUND_STEP_FRACTIONS", (1.0,))
    monkeypatch.setattr(SelfTraining, "get_training_mask", lambda *_: np.arange(8) < 6)
    monkeypatch.setattr(Student, "train_round", lambda self, *_: self.copy_model())
    run = train(out=tmp_path / "my run", classes=["person", "car"], **options)
    page = html.unescape(run.report.read_text())
    assert "adapted to 6 model-labelled frames" in page and "No person was found" in page and "No car" not in page
    assert f"evaluate '{run.folder}' --data" in page


def test_in_domain_footage_keeps_the_initial_weights(options, trained_weights, tmp_path, monkeypatch):
    monkeypatch.setattr(self_training, "IN_DOMAIN_THRESHOLD", 0.0)
    monkeypatch.setattr(SelfTraining, "compute_agreement", lambda *_: 0.95)
    monkeypatch.delattr(Student, "train_round")
    run = train(out=tmp_path / "run", **options)
    assert "already finds" in run.metrics["verdict"] and have_equal_weights(run.weights, trained_weights)
    assert "already finds" in (run.folder / "report.html").read_text(encoding="utf-8")


def test_a_class_whose_labels_vanish_after_the_first_round_is_reported():
    (warning,) = _list_class_warnings([{"car": 8, "traffic light": 13}, {"car": 8, "traffic light": 0}])
    assert "traffic light" in warning and "--imgsz" in warning
