import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import build_command, read_json

from pipeline.train import train as train_command
from serve import LowsightError
from serve.model.card import HeadResult, Thresholds
from train.fit import periodic_task
from train.fit.run import run_training
from train.model.checkpoint import load_checkpoint, save_checkpoint
from train.recipes import resolve_config


@pytest.fixture(scope="module")
def settings(tiny_dataset, trained_weights, tmp_path_factory):
    # Inside its run, the checkpoint would bring that run's settings to the command.
    weights = shutil.copyfile(trained_weights, tmp_path_factory.mktemp("start") / "start.pt")
    return {"data": tiny_dataset, "weights": str(weights), "imgsz": 128, "epochs": 6, "batch": 4}


def format_arguments(settings):
    return [text for key, value in settings.items() for text in (f"--{key}", value)]


@pytest.fixture(scope="module")
def uninterrupted_run(settings, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    run_training(resolve_config(settings), out)
    return out


def read_measurements(run):
    metrics = read_json(run / "metrics.json")
    return [epoch["training"] for epoch in metrics["epochs"]], metrics["heads"]


def interrupt_after_first_epoch(settings, out, signal_number):
    with subprocess.Popen(
        build_command("train", *format_arguments(settings), "--out", out), stderr=subprocess.PIPE
    ) as process:
        assert any(b"Epoch 1/6 " in line for line in process.stderr)
        process.send_signal(signal_number)
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode != 0 and not (out / "metrics.json").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_a_resumed_run_equals_an_uninterrupted_one(settings, uninterrupted_run, tmp_path, signal_number, info_log):
    interrupt_after_first_epoch(settings, tmp_path, signal_number)
    with pytest.raises(LowsightError, match="differ: imgsz"):
        train_command(out=tmp_path, imgsz=160, resume=True)
    labels = settings["data"] / "labels/train/scene-0000.txt"
    labels.rename(aside := labels.with_suffix(".aside"))
    with pytest.raises(LowsightError, match="have changed"):
        train_command(out=tmp_path, resume=True)
    aside.rename(labels)
    train_command(out=tmp_path, resume=True)
    assert "Resuming after epoch" in info_log.text
    assert read_measurements(tmp_path) == read_measurements(uninterrupted_run)
    weights, expected = (load_checkpoint(run / "best.pt").model.state_dict() for run in (tmp_path, uninterrupted_run))
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_how_often_a_run_scores_and_saves_changes_nothing_that_it_ships(settings, tmp_path, monkeypatch, info_log):
    monkeypatch.setattr(periodic_task, "INTERVAL_PER_TASK_SECOND", 1e9)
    for wait, scored in [(0, [1, 2, 3]), (1e9, [1, 3])]:
        monkeypatch.setattr(periodic_task, "MAX_INTERVAL_SECONDS", wait)
        info_log.clear()
        epochs = run_training(resolve_config(settings, {"epochs": 3}), tmp_path / str(wait)).metrics["epochs"]
        assert [epoch["number"] for epoch in epochs if epoch["validation"]] == scored
        assert [index for index in (1, 2, 3) if f"Epoch {index}/3 " in info_log.text] == scored
    often, seldom = (load_checkpoint(run / "best.pt") for run in tmp_path.iterdir())
    torch.testing.assert_close(often.model.state_dict(), seldom.model.state_dict(), rtol=0, atol=0)
    assert often.tuning == seldom.tuning


def test_each_models_nms_head_starts_from_its_own_default_threshold(settings, tmp_path, monkeypatch):
    monkeypatch.setattr("train.scoring.thresholds.FULL_WEIGHT_BOX_COUNT", 10**6)
    source = load_checkpoint(Path(settings["weights"]))
    source.tuning.heads["nms"] = HeadResult(thresholds=Thresholds(conf=0.45))
    save_checkpoint(source, weights := tmp_path / "start.pt")
    config = resolve_config(settings, {"weights": str(weights), "epochs": 1, "usual_conf": 0.37})
    metrics = run_training(config, tmp_path / "run").metrics
    results = [metrics[model][head] for model in ("heads", "untuned") for head in ("nms", "nms-free")]
    assert [result["thresholds"]["conf"] for result in results] == [0.37, 0.25, 0.45, 0.25]


def test_a_finished_run_is_never_overwritten(settings, uninterrupted_run):
    before = (uninterrupted_run / "best.pt").stat().st_mtime_ns
    with pytest.raises(LowsightError, match=r"--weights .* --out"):
        run_training(resolve_config(settings), uninterrupted_run)
    run_training(resolve_config(settings), uninterrupted_run, resume=True)
    assert (uninterrupted_run / "best.pt").stat().st_mtime_ns == before


@pytest.mark.parametrize("lr", [1e4, 1e30])
def test_a_diverged_run_stops_and_says_so(settings, tmp_path, lr):
    with pytest.raises(LowsightError, match="diverged"):
        run_training(resolve_config(settings, {"optimiser": {"lr": lr}}), tmp_path)
    assert not (tmp_path / "metrics.json").exists()


def test_stock_ultralytics_opens_the_checkpoint_without_our_package(quickstart, trained_weights, tmp_path):
    program = (
        "import os, sys; os.environ.update(YOLO_OFFLINE='1', YOLO_CONFIG_DIR='.', ULTRALYTICS_SAFE_LOAD='0');"
        "sys.modules.update(dict.fromkeys(['train', 'serve', 'export', 'pipeline']));"
        "from ultralytics import YOLO; result = YOLO(sys.argv[1])(sys.argv[2])[0]; print(result.names, len(result) > 1)"
    )
    image = next((quickstart[0] / "data/images/val").iterdir())
    printed = subprocess.check_output([sys.executable, "-c", program, trained_weights, image], cwd=tmp_path, text=True)
    assert printed.strip().endswith("{0: 'car', 1: 'person', 2: 'fish'} True")


def test_two_processes_agree_on_weights_and_loss_state(settings, tmp_path):
    (script := tmp_path / "ranks.py").write_text(
        "import os, sys, torch, pipeline.__main__ as cli\n"
        "from train.fit.trainer import Trainer\n"
        "train_epoch = Trainer.train_epoch\n"
        "def recording(self, epoch):\n"
        "    record = train_epoch(self, epoch)\n"
        "    state = self.criterion.state_dict() | dict(self.model.named_parameters())\n"
        "    torch.save(state, f'rank{os.environ[\"RANK\"]}.state')\n"
        "    return record\n"
        "Trainer.train_epoch = recording\n"
        "cli.main()\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    arguments = map(str, format_arguments(settings | {"epochs": 2, "device": "cpu"}))
    subprocess.run([*torchrun, script, "train", *arguments, "--out", "run"], cwd=tmp_path, check=True, timeout=300)
    first, second = (torch.load(tmp_path / f"rank{rank}.state") for rank in (0, 1))
    counts = [key for key in first if key.endswith("r_counts")]
    assert all(not torch.equal(first.pop(key), second.pop(key)) for key in counts)  # They saw different images.
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["stateful.0.knee"] < 0.25 and first["stateful.0.mean_alpha"] > 0 and first["stateful.2.p_hat"] != 0.5
    assert read_json(tmp_path / "run/metrics.json")["map50"] > 0.2


def test_tuning_on_wrong_labels_keeps_the_initial_weights_and_says_so(settings, tmp_path, info_log):
    data = shutil.copytree(settings["data"], tmp_path / "data")
    for labels in data.glob("labels/train/*.txt"):
        labels.write_text("0 0.5 0.1 0.9 0.1")
    run_training(resolve_config(settings, {"data": data, "epochs": 2, "optimiser": {"lr": 0.02}}), tmp_path / "run")
    metrics = read_json(tmp_path / "run/metrics.json")
    assert metrics["got_worse"] and "keeps the initial weights" in info_log.text
    assert metrics["map50"] == pytest.approx(metrics["untuned"][metrics["head"]]["map50"])
    kept, start = (
        load_checkpoint(Path(path)).model.state_dict() for path in (tmp_path / "run/best.pt", settings["weights"])
    )
    assert torch.equal(kept["model.0.conv.weight"], start["model.0.conv.weight"])


def test_a_run_ships_its_last_epoch_with_the_nms_head(uninterrupted_run):
    metrics = read_json(uninterrupted_run / "metrics.json")
    tuning = load_checkpoint(uninterrupted_run / "best.pt").tuning
    assert (metrics["best"], metrics["head"], tuning.head) == ("epoch 6", "nms", "nms")
    assert set(tuning.get_head_result("nms").thresholds.by_class) == {"car", "person", "fish"}
    # The user made this validation split, so it is never trained on.
    assert not tuning.validated_on and not (uninterrupted_run / "validated.pt").exists()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")
def test_training_on_cuda_learns(settings, tmp_path):
    result = run_training(resolve_config(settings, {"device": "cuda"}), tmp_path)
    assert "CPU" not in result.metrics["hardware"] and result.map50 > 0.5
