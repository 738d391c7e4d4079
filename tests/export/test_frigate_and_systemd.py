import subprocess

import numpy as np
import pytest
import yaml
from blob_model import write_blob_model

from pipeline.deploy import deploy
from pipeline.watch import read_watch_config
from serve.base.errors import LowsightError
from serve.inference.detector import Detector
from serve.media.images import read_image
from serve.model.letterbox import to_float_nchw


def test_frigate_gets_the_layout_that_its_model_type_reads(model_directories, tiny_dataset, tmp_path):
    from serve.runtimes.onnx_runtime import ort

    for head, directory in model_directories.items():
        deploy(directory, "frigate", output_directory := tmp_path / head)
        settings = yaml.safe_load((output_directory / "config.yml").read_text())["model"]
        assert (output_directory / "labels.txt").read_text() == "0 car\n1 person\n2 fish\n"
        session = ort.InferenceSession(output_directory / "model.onnx")
        side = settings["width"]
        assert session.get_inputs()[0].shape == [1, 3, settings["height"], side]
        photo = read_image(min(tiny_dataset.rglob("*.jpg")))[:side, :side]
        crop = np.zeros((side, side, 3), np.uint8)
        crop[: photo.shape[0], : photo.shape[1]] = photo
        (output,) = session.run(None, {"images": to_float_nchw(crop[None])})
        if settings["model_type"] == "yolonas":
            assert output.shape == (20, 7) and (np.diff(output[:, 5]) <= 0).all()
            _, *xyxy, score, class_id = output[0]
        else:
            anchor = output[0, :, output[0, 4:].max(axis=0).argmax()]
            xyxy = [*anchor[:2] - anchor[2:4] / 2, *anchor[:2] + anchor[2:4] / 2]
            score = anchor[4:].max()
            class_id = anchor[4:].argmax()
        best = Detector(directory, conf=0.001, runtime="onnxruntime")(crop)
        assert [*np.clip(xyxy, 0, side), score, class_id] == pytest.approx(
            [*best.xyxy[0], best.scores[0], best.class_ids[0]], abs=0.02
        )


def test_frigate_alerts_on_every_class_and_keeps_its_false_positive_test(tmp_path):
    deploy(write_blob_model(tmp_path), "frigate", output_directory := tmp_path / "out")
    config = yaml.safe_load((output_directory / "config.yml").read_text())
    assert config["review"]["alerts"]["labels"] == config["objects"]["track"] == list(config["objects"]["filters"])
    assert all(0.4 <= scores["min_score"] < scores["threshold"] for scores in config["objects"]["filters"].values())
    assert yaml.safe_load((output_directory / "config-0.19.yml").read_text()) == {
        "models": [{"devices": ["onnx"]} | config["model"]],
        "objects": config["objects"],
        "review": config["review"],
    }


def test_systemd_accepts_the_unit_and_watch_the_settings(tmp_path, require_executable, monkeypatch):
    deploy(write_blob_model(tmp_path), "systemd", output_directory := tmp_path / "my 100% $site")
    command = [require_executable("systemd-analyze"), "verify", "--man=no", output_directory / "lowsight-watch.service"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "lowsight-watch" not in result.stderr, result.stderr
    assert (output_directory / "passwords.env").stat().st_mode & 0o077 == 0
    with pytest.raises(LowsightError, match="GATE_PASSWORD"):
        read_watch_config(output_directory / "cameras.yaml")
    monkeypatch.setenv("GATE_PASSWORD", "secret")
    assert read_watch_config(output_directory / "cameras.yaml").model == str(tmp_path)
