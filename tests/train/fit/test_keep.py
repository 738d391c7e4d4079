import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from commands import read_json
from PIL import Image

from pipeline.detector import Detector
from pipeline.train import train
from serve import LowsightError
from serve.detections import pairwise_iou
from train.fit.plan import load_initial_model, plan_run
from train.fit.rehearsal import prepare_rehearsal
from train.recipes import resolve_config

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def cars_only(tiny_dataset, tmp_path_factory):
    """The sample with its people left unlabelled, as a user who tunes on vehicles leaves them."""
    data = shutil.copytree(tiny_dataset, tmp_path_factory.mktemp("cars") / "data")
    for labels in data.glob("labels/*/*.txt"):
        labels.write_text("".join(row for row in labels.read_text().splitlines(True) if row[0] == "0"))
    (data / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [car]")
    return data


def test_a_kept_class_is_still_detected_after_tuning(cars_only, quickstart, trained_weights, tmp_path, info_log):
    photos = tmp_path / "photos"
    photos.mkdir()
    for image in sorted((quickstart[0] / "data/images/train").iterdir())[-8:]:
        shutil.copy(image, photos)
    (photos / "broken.jpg").write_bytes(b"not a picture")
    run = train(cars_only, tmp_path / "run", weights=trained_weights, keep="people", rehearse=photos, epochs=3)
    assert run.names == ["car", "person"] and run.metrics["model_labelled_photos"] == 8
    assert "know only car and person. It forgets fish" in info_log.text and "broken.jpg" in info_log.text
    # The model's own labels are not truth, so they enter no score and no split.
    assert list(run.metrics["by_class"]) == ["car"] and len(read_json(run.folder / "split.json")["train"]) == 16

    frames = sorted((quickstart[0] / "data/images/val").iterdir())[-12:]
    before = Detector(trained_weights, conf=0.5, classes=["person"])(frames)
    after = Detector(run, classes=["person"])(frames)
    kept = np.concatenate([(pairwise_iou(a.xyxy, b.xyxy) > 0.5).any(1) for a, b in zip(before, after, strict=True)])
    assert len(kept) > 8 and kept.mean() >= 0.9


def test_public_photos_are_downloaded_once_if_the_frames_show_too_few(
    cars_only, trained_weights, weights_server_directory
):
    source = load_initial_model(str(trained_weights))
    dataset = plan_run(resolve_config({"data": cars_only, "keep": "person", "imgsz": 192}), source, CPU).dataset
    with pytest.raises(LowsightError, match="--rehearse"):
        prepare_rehearsal(dataset, ["person"], None, source, CPU)
    with zipfile.ZipFile(weights_server_directory / "coco128.zip", "w") as archive:
        archive.writestr("coco128/images/train2017/9.jpg", dataset.samples[0].path.read_bytes() + b"\0")
    for _ in range(2):
        rehearsal = prepare_rehearsal(dataset, ["person"], None, source, CPU)
        (weights_server_directory / "coco128.zip").unlink(missing_ok=True)
        assert len(rehearsal.photos) == 1
    assert any(1 in sample.class_ids for sample in rehearsal.frames.values())


def test_rehearsal_photos_neither_leak_nor_train_new_classes_as_background(cars_only, trained_weights, tmp_path):
    source = load_initial_model(str(trained_weights))
    dataset = plan_run(resolve_config({"data": cars_only, "keep": "person", "imgsz": 192}), source, CPU).dataset
    shutil.copy(dataset.get_split("val")[0].path, tmp_path / "scored.jpg")
    Image.open(dataset.samples[0].path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(tmp_path / "other.jpg")
    dataset = replace(dataset, names=[*dataset.names, "van"])
    (photo,) = prepare_rehearsal(dataset, ["person"], tmp_path, source, CPU).photos
    assert photo.path.name == "other.jpg"
    assert photo.xyxy[photo.ignored & (photo.class_ids == 2)].tolist() == [[0, 0, *photo.size_wh]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "dog"}, "no class 'dog'"),
        ({"keep": "person", "weights": "yolov10n-scratch"}, "needs pretrained weights"),
        ({"rehearse": "."}, "--keep person"),
        ({"keep": "person", "rehearse": "nowhere"}, "directory of photos"),
    ],
)
def test_invalid_input_raises_and_leaves_no_output(cars_only, trained_weights, tmp_path, options, message):
    with pytest.raises(LowsightError, match=message):
        train(cars_only, tmp_path / "run", **{"weights": trained_weights} | options)
    assert not (tmp_path / "run").exists()
