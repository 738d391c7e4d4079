import errno
import os
import shutil
import zipfile

import pytest
import torch

from serve import LowsightError
from train.model.checkpoint import Checkpoint, load_checkpoint
from train.model.network import build_model, get_class_layers
from train.model.ultralytics_api import DetectionModel


def save_model(model, path):
    torch.save({"model": model}, path)
    return path


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    """Random weights whose class names are digits, as in the YOLOv10 authors' checkpoints."""
    model = DetectionModel("yolov10n.yaml", verbose=False)
    return load_checkpoint(save_model(model, tmp_path_factory.mktemp("coco") / "bob's weights.PTH"))


def test_digit_class_names_map_to_coco_names(coco):
    assert (coco.names[0], coco.names[2], coco.names[79]) == ("person", "car", "toothbrush")


def test_known_classes_inherit_their_rows_in_both_heads(coco):
    model = build_model(coco, ["Motorbike", "puffin", "People"])
    for layer, pretrained in zip(get_class_layers(model), get_class_layers(coco.model), strict=True):
        assert torch.equal(layer.weight[[0, 2]], pretrained.weight[[3, 0]])
    assert torch.equal(model.model[0].conv.weight, coco.model.model[0].conv.weight)


def test_a_new_class_never_inherits_a_row_by_its_position(coco):
    model = build_model(coco, [f"fish {number}" for number in range(80)])
    for layer, pretrained in zip(get_class_layers(model), get_class_layers(coco.model), strict=True):
        assert not torch.isclose(layer.weight, pretrained.weight).all(1).any() and (layer.bias < -4).all()


@pytest.mark.parametrize("size", "nsmblx")
def test_every_size_is_recognised_by_its_layers(size, tmp_path):
    model = DetectionModel(f"yolov10{size}.yaml", nc=2, verbose=False).half()
    assert load_checkpoint(save_model(model, tmp_path / "a.pt")).architecture == f"yolov10{size}"


def test_fused_weights_are_refused_and_not_left_random(coco):
    fused = DetectionModel("yolov10n.yaml", verbose=False).fuse(verbose=False)
    with pytest.raises(LowsightError, match="fused"):
        build_model(Checkpoint(fused, "yolov10n", coco.names, coco.tuning), ["car"])


def test_another_architecture_is_refused(tmp_path):
    with pytest.raises(LowsightError, match="not a YOLOv10"):
        load_checkpoint(save_model(DetectionModel("yolov8n.yaml", verbose=False), tmp_path / "a.pt"))


def test_a_checkpoint_cannot_run_code(tmp_path):
    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(LowsightError, match="could run code"):
        load_checkpoint(save_model(MkdirPayload(), tmp_path / "a.pt"))
    assert not (tmp_path / "ran").exists()


def test_full_temporary_directory_is_reported_as_disk_error(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    zipfile.ZipFile(tmp_path / "a.pt", "w").close()
    monkeypatch.setattr(shutil, "copyfile", raise_disk_full)
    with pytest.raises(LowsightError, match=r"No space left.*disk is full.*TMPDIR"):
        load_checkpoint(tmp_path / "a.pt")
