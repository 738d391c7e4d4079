"""The runs and models of the first release still open. That release's code writes them here."""

import os
import subprocess
import sys

import pytest
from commands import read_jsonl
from installs import PROJECT

import lowsight

RELEASE = "eec8f0d"
WRITE_AS_RELEASED = """
from pathlib import Path
from pipeline.detect import detect
from pipeline.export import export
from pipeline.train import train
from train.sample import write_sample_dataset
import serve.model_card  # Only the release has this module.

write_sample_dataset(Path("data"), train_images=16, val_images=6)
train(Path("run"), [Path("data")], "start.pt", 1, 192)
export("run", Path("model"))
for name in ("run", "model"):
    detect(Path(name), ["run/parity-frames/0.png"], Path(f"found-by-{name}"), video=False)

from train.fit.trainer import Trainer
train_epoch = Trainer.train_epoch
Trainer.train_epoch = lambda self, epoch: train_epoch(self, epoch) if epoch == 0 else exit()
write_sample_dataset(Path("unsplit"), train_images=20, val_images=0)
train(Path("stopped"), [Path("unsplit")], "start.pt", 2, 192)
"""


@pytest.fixture(scope="module")
def release_directory(published_weights, tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=PROJECT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy lacks the history that holds {RELEASE}")
    code_directory = tmp_path_factory.mktemp("release")
    directory = tmp_path_factory.mktemp("stored")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=code_directory, check=True)
    (directory / "start.pt").write_bytes(published_weights.read_bytes())
    environment = os.environ | {"PYTHONPATH": str(code_directory)}
    subprocess.run([sys.executable, "-c", WRITE_AS_RELEASED], cwd=directory, env=environment, check=True)
    return directory


@pytest.mark.parametrize("name", ["run", "model"])
def test_released_model_gives_the_same_boxes(release_directory, name):
    expected = read_jsonl(release_directory / f"found-by-{name}/detections.jsonl")[0]["detections"]
    actual = lowsight.Detector(release_directory / name)(release_directory / "run/parity-frames/0.png")
    assert expected and actual.labels == [detection["label"] for detection in expected]
    assert actual.xyxy.ravel() == pytest.approx([x for detection in expected for x in detection["xyxy"]], abs=0.1)
    assert actual.scores == pytest.approx([detection["score"] for detection in expected], abs=0.002)


def test_released_config_and_reference_frames_load(release_directory, tmp_path):
    from export.verification import verify_model
    from pipeline.config import find_training_data
    from serve.model.card import ModelCard

    assert find_training_data(release_directory / "run") == [release_directory / "data"]
    assert verify_model(
        release_directory / "model", ModelCard.load(release_directory / "model"), ["openvino"]
    ).to_json()["parity"]["passed"]
    lowsight.evaluate(
        release_directory / "model", data=release_directory / "data", degraded=False, out=tmp_path / "scores"
    )


def test_unfinished_released_run_resumes_with_its_split(release_directory, info_log):
    from train.model.checkpoint import load_checkpoint

    training_images = load_checkpoint(release_directory / "stopped/best.pt").tuning.trained_on
    run = lowsight.train(out=release_directory / "stopped", resume=True)
    assert "Resuming after epoch 1" in info_log.text and run.map50 > 0.5
    assert load_checkpoint(run.folder / "validated.pt").tuning.trained_on == training_images
