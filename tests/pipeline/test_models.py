import shutil
from pathlib import Path

import pytest

from pipeline.models import find_checkpoint, find_model, load_model
from serve import LowsightError
from train.scoring.models import open_model


def test_every_form_of_model_resolves(quickstart, trained_weights, tmp_path, monkeypatch):
    monkeypatch.setenv("LOWSIGHT_CACHE", str(tmp_path))
    (tmp_path / "weights").mkdir()
    cached = shutil.copy(trained_weights, tmp_path / "weights/yolov10n.pt")
    assert find_model(quickstart[0] / "model") == quickstart[0] / "model"
    assert find_model(str(quickstart[0] / "run")) == find_model(trained_weights) == trained_weights
    assert find_model("yolov10n") == find_model(Path("YOLOv10n.pt")) == cached
    assert load_model("yolov10n").card.names == ["car", "person", "fish"]


def test_ultralytics_run_directory_resolves_to_its_best_checkpoint(trained_weights, tmp_path):
    (tmp_path / "weights").mkdir()
    checkpoint = shutil.copy(trained_weights, tmp_path / "weights/best.pt")
    assert find_model(tmp_path) == find_checkpoint(tmp_path) == checkpoint


@pytest.mark.parametrize("form", [str, Path])
@pytest.mark.parametrize("address", ["rtsp://user:secret@127.0.0.1/x", "user:secret@127.0.0.1/x"])
def test_stream_url_as_model_is_not_echoed(form, address):
    with pytest.raises(LowsightError, match="detect MODEL FOOTAGE") as error:
        find_model(form(address))
    assert "secret" not in str(error.value)


def test_invalid_model_path_is_explained(blob_model, tmp_path):
    for name in ("night.mp4", "config.yaml"):
        (tmp_path / name).touch()
    for path, advice in {
        tmp_path / "night.mp4": "detect MODEL FOOTAGE",
        tmp_path / "missing": "yolov10n",
        tmp_path: "--resume",
        blob_model / "model.onnx": "Pass the directory",
    }.items():
        with pytest.raises(LowsightError, match=advice):
            find_model(path)


def test_model_directory_has_no_checkpoint_and_a_fixed_size(blob_model, quickstart):
    with pytest.raises(LowsightError, match="Pass the run"):
        find_checkpoint(blob_model)
    with pytest.raises(LowsightError, match="which cannot change"):
        open_model(quickstart[0] / "model").with_settings(None, 1280)
