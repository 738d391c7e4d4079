"""Pre-labels from `label` stay model-labelled until a person changes or confirms them."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from datasets import get_annotations, make_coco_json, make_labelme_json, make_voc_xml, write_tree

from serve import LowsightError
from train.data.dataset import Sample
from train.data.inspection import inspect
from train.data.model_labels import write_model_labels
from train.data.reading import read_dataset
from train.data.splits import require_trainable, split_for_training
from train.footage.tool_files import write_tool_files

NAMES = ["car", "bus"]
PRELABELS = {
    "a": [("car", [50.6, 25.9, 150.4, 75.5]), ("bus", [3.7, 4.2, 12.9, 13.1])],
    "b": [("car", [20.9, 10.9, 60.9, 50.9])],
    "crowded": [],
}


@pytest.fixture
def root(tmp_path):
    """The output directory of `label`."""
    root = write_tree(tmp_path / "to-label", {f"images/{stem}.jpg": None for stem in PRELABELS})
    samples = []
    for stem, boxes in PRELABELS.items():
        xyxy = np.array([xyxy for _, xyxy in boxes], np.float32).reshape(-1, 4)
        class_ids = np.array([NAMES.index(name) for name, _ in boxes], np.int64)
        samples.append(Sample(root / f"images/{stem}.jpg", (200, 100), xyxy, class_ids, np.zeros(len(boxes), bool)))
    write_model_labels(root, samples, NAMES, "test")
    write_tool_files(root, samples, NAMES, "test")
    return root


def save_as_editor(root, label_format, labels):
    """Save `labels` as desktop editors do: truncated to whole pixels, with rows and classes in another order."""
    labels = {stem: [(name, list(map(int, xyxy))) for name, xyxy in boxes[::-1]] for stem, boxes in labels.items()}
    names = NAMES[::-1]
    files = {}
    annotations = []
    for image_id, (stem, boxes) in enumerate(labels.items()):
        rows = []
        for name, (left, top, right, bottom) in boxes:
            width = right - left
            height = bottom - top
            values = (left + right) / 400, (top + bottom) / 200, width / 200, height / 100
            rows.append(" ".join([str(names.index(name)), *(f"{value:.4f}" for value in values)]))
            annotations.append({"image_id": image_id, "category_id": name, "bbox": [left, top, width, height]})
        shapes = [{"label": name, "points": [xyxy[:2], xyxy[2:]]} for name, xyxy in boxes]
        files |= {
            "yolo": {f"labels/{stem}.txt": "\r\n".join(rows), "classes.txt": "\n".join(names)},
            "voc": {f"images/{stem}.xml": make_voc_xml([(*box, 0) for box in boxes])},
            "labelme": {f"images/{stem}.json": make_labelme_json(f"{stem}.jpg", shapes)},
        }.get(label_format, {})
    if label_format == "coco":
        categories = [{"id": name, "name": name} for name in names]
        files["export.json"] = make_coco_json([f"{stem}.jpg" for stem in labels], annotations, categories)
    write_tree(root, files)


def list_corrected(path):
    samples = read_dataset(path).samples
    assert len(samples) == len(PRELABELS)
    return [sample.path.stem for sample in samples if not sample.model_labelled]


@pytest.mark.parametrize("label_format", ["yolo", "voc", "labelme", "coco"])
@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ({}, []),
        ({"b": [("car", [25, 10, 60, 50])]}, ["b"]),
        ({"b": [("bus", PRELABELS["b"][0][1])]}, ["b"]),
        ({"a": PRELABELS["a"][:1]}, ["a"]),
        ({"crowded": PRELABELS["b"]}, ["crowded"]),
    ],
    ids=["unchanged", "moved", "reclassified", "deleted", "added"],
)
def test_only_edited_frames_count_as_corrected(root, label_format, edits, expected):
    save_as_editor(root, label_format, PRELABELS | edits)
    assert list_corrected(root) == expected


def test_record_without_class_names_is_read(root):
    path = root / "labels/model-labelled.json"
    path.write_text(json.dumps({"files": json.loads(path.read_text())["files"]}))
    save_as_editor(root, "yolo", PRELABELS)
    assert list_corrected(root) == []


def test_renaming_a_class_or_saving_some_frames_corrects_nothing(root):
    save_as_editor(root, "labelme", {"b": PRELABELS["b"]})
    (root / "classes.txt").write_text("vehicle\nbus")
    assert list_corrected(root) == []


def test_invalid_prelabel_is_not_a_correction(root):
    xyxy = np.array([[10, 10, 50, 50], [60, 60, 60, 90]], np.float32)
    sample = Sample(root / "images/a.jpg", (200, 100), xyxy, np.zeros(2, np.int64), np.zeros(2, bool))
    write_model_labels(root, [sample], NAMES, "test")
    assert "a" not in list_corrected(root)


def test_deleting_the_record_confirms_every_frame(root):
    (root / "labels/model-labelled.json").unlink()
    assert list_corrected(root) == list(PRELABELS)


@pytest.mark.parametrize("is_deleted", [False, True])
def test_empty_prelabel_is_not_trained_as_background(root, is_deleted):
    from train.footage.warm_start import describe_label_origins

    save_as_editor(root, "yolo", PRELABELS | {"b": [("bus", [0, 0, 99, 99])]})
    if is_deleted:
        (root / "labels/crowded.txt").unlink()
    samples = split_for_training(inspect([root])).samples
    assert [sample.unlabelled_classes for sample in samples] == [(), (), (0, 1)]
    assert describe_label_origins(samples) == "1 frame with your labels, and 2 model-labelled"


@pytest.mark.parametrize("argument", ["", "annotations.xml"])
def test_cvat_export_without_images_replaces_the_prelabels(root, argument):
    path = shutil.copyfile(root / "tools/cvat.xml", root / "annotations.xml")
    assert list_corrected(root / argument) == []
    with pytest.raises(LowsightError, match="in CVAT delete the label model-labelled"):
        require_trainable(split_for_training(inspect([root / argument])))

    export = ElementTree.parse(path)
    confirmed, edited, _ = export.findall("image")
    confirmed.remove(confirmed.find("tag"))
    edited.find("box").set("xbr", "90")
    export.write(path)
    dataset = read_dataset(root / argument)
    assert list_corrected(root / argument) == ["a", "b"]
    assert get_annotations(dataset)["b.jpg"][1] == [("car", [21, 11, 90, 51])]
    assert (dataset.names, [problem.kind for problem in dataset.problems]) == (NAMES, ["model_labelled"])
