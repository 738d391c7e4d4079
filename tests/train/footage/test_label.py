import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from commands import read_json
from PIL import Image

from pipeline.check import check
from pipeline.label import label
from pipeline.models import load_model
from pipeline.train import train
from serve import LowsightError
from train.data.dataset import Sample
from train.data.inspection import inspect
from train.data.model_labels import CVAT_TAG
from train.data.reading import read_dataset
from train.data.splits import require_trainable, split_for_training
from train.footage import self_training
from train.footage.selection import select_frames
from train.footage.student import Student
from train.scoring.precision_set import _select_test_samples


@pytest.fixture(scope="module")
def prelabelled(tiny_dataset, quickstart, tmp_path_factory):
    out = tmp_path_factory.mktemp("label") / "out"
    return label(tiny_dataset / "images/train", out, model=quickstart[0] / "model", frames=6)


def group_boxes_by_image(dataset):
    return {s.path.name: ([dataset.names[i] for i in s.class_ids], s.xyxy) for s in dataset.samples}


def assert_same_boxes(first, second):
    first = group_boxes_by_image(first)
    second = group_boxes_by_image(second)
    assert first.keys() == second.keys()
    for name, (labels, xyxy) in first.items():
        assert labels == second[name][0] and np.allclose(xyxy, second[name][1], atol=0.05)


def test_the_directory_is_a_dataset_marked_as_model_labelled(prelabelled, tmp_path):
    result = check(prelabelled, tmp_path / "checked")
    assert result.images == len(prelabelled.images) == 6 and result.boxes == sum(prelabelled.boxes.values()) > 6
    kinds = {problem.kind for problem in read_dataset(prelabelled.folder).problems}
    assert kinds == {"model_labelled"}


def test_training_on_uncorrected_labels_claims_no_score(prelabelled, trained_weights, tmp_path, monkeypatch):
    monkeypatch.setattr(self_training, "ROUND_STEP_FRACTIONS", (1.0,))
    monkeypatch.setattr(Student, "train_round", lambda self, *_: self.copy_model())
    assert train(prelabelled, tmp_path / "run", weights=trained_weights, imgsz=128, epochs=1).map50 is None


def test_only_corrected_files_can_be_held_out(prelabelled, tmp_path):
    data = shutil.copytree(prelabelled.folder, tmp_path / "data")
    corrected = [image.stem for image in prelabelled.images[:3]]
    for stem in corrected:
        (data / "labels" / f"{stem}.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    samples = split_for_training(inspect([data])).samples
    assert [sample.path.stem for sample in samples if not sample.model_labelled] == corrected
    assert set() < {sample.path.stem for sample in samples if sample.split == "val"} <= set(corrected)


def test_export_is_not_scored_on_a_models_labels():
    def make_sample(name, split, **marks):
        return Sample(
            Path(name), (9, 9), np.ones((1, 4)), np.zeros(1, int), np.zeros(1, bool), split, digest=name, **marks
        )

    samples = [
        make_sample("a", "train"),
        make_sample("b", "train"),
        make_sample("c", "train", model_labelled=True),
        make_sample("d", "val"),
    ]
    assert _select_test_samples(samples, set(), {"a", "b"}) == samples[3:]


def test_cvats_file_holds_the_same_boxes(prelabelled, tmp_path):
    shutil.copytree(prelabelled.folder / "images", tmp_path / "images")
    shutil.copyfile(prelabelled.folder / "tools/cvat.xml", tmp_path / "annotations.xml")
    assert_same_boxes(read_dataset(tmp_path), read_dataset(prelabelled.folder))
    assert [entry["name"] for entry in read_json(prelabelled.folder / "tools/cvat-labels.json")][
        :-1
    ] == prelabelled.names


def test_frames_that_come_back_from_cvat_untouched_are_still_model_labelled(prelabelled, tmp_path):
    shutil.copytree(prelabelled.folder / "images", tmp_path / "images")
    export = ElementTree.parse(prelabelled.folder / "tools/cvat.xml")
    ElementTree.SubElement(ElementTree.SubElement(export.find("meta/task/labels"), "label"), "name").text = CVAT_TAG
    for image in export.iter("image"):
        image[:] = image[::-1]
        for shape in image:
            shape.set("source", "file")
    export.write(tmp_path / "annotations.xml")
    assert read_dataset(tmp_path).names == prelabelled.names
    with pytest.raises(LowsightError, match="in CVAT delete the label model-labelled"):
        require_trainable(split_for_training(inspect([tmp_path])))

    moved, renamed, thinned, checked = edited = export.findall("image[box]")[:4]
    moved.find("box").set("xbr", f"{float(moved.find('box').get('xbr')) - 1:.2f}")
    renamed.find("box").set("label", "bus")
    thinned.remove(thinned.find("box"))
    checked.remove(checked.find("tag"))
    export.write(tmp_path / "annotations.xml")
    dataset = read_dataset(tmp_path)
    assert [s.path.name for s in dataset.samples if not s.model_labelled] == [image.get("name") for image in edited]
    (problem,) = dataset.problems
    assert problem.kind == "model_labelled" and "2" in problem.message.split()


def test_a_pretrained_models_directory_labels_only_the_classes_that_it_sees(blob_model, tmp_path):
    rgb = np.zeros((96, 128, 3), np.uint8)
    rgb[30:60, 40:70] = 255
    Image.fromarray(rgb).save(tmp_path / "frame.png")
    model = shutil.copytree(blob_model, tmp_path / "model")
    load_model(model).card.model_copy(update={"names": ["lamp", "giraffe"]}).save(model)
    assert label(tmp_path / "frame.png", tmp_path / "out", model=model, frames=1).boxes == {"lamp": 1}


def test_label_studios_export_replaces_the_models_labels(prelabelled, tmp_path):
    data = shutil.copytree(prelabelled.folder, tmp_path / "data")
    tasks = read_json(data / "tools/label-studio.json")
    interface = ElementTree.parse(data / "tools/label-studio.xml")
    region = next(region for task in tasks for region in task["predictions"][0]["result"])
    assert interface.find("RectangleLabels").attrib == {"name": region["from_name"], "toName": region["to_name"]}
    for task in tasks:
        task["annotations"] = [{"result": task["predictions"][0]["result"]}]
    (data / "project-1.json").write_text(json.dumps(tasks))
    dataset = read_dataset(data)
    assert dataset.format == "labelstudio" and not any(sample.model_labelled for sample in dataset.samples)
    assert_same_boxes(dataset, read_dataset(prelabelled.folder))


def test_frame_selection_covers_all_times_and_prefers_rare_classes():
    def make_sample(*class_ids):
        count = len(class_ids)
        return Sample(None, (9, 9), np.zeros((count, 4)), np.array(class_ids), np.zeros(count, bool))

    frames = [make_sample(0, 0) for _ in range(30)]
    frames[17] = make_sample(1)
    prelabelled = select_frames(frames, np.eye(30), 2, 3)
    assert [index // 10 for index in prelabelled] == [0, 1, 2] and prelabelled[1] == 17


@pytest.mark.parametrize(("mistake", "message"), [({"frames": 0}, "--frames"), ({"classes": "dog"}, "no class 'dog'")])
def test_invalid_input_raises_and_leaves_no_output(tiny_dataset, quickstart, tmp_path, mistake, message):
    with pytest.raises(LowsightError, match=message):
        label(tiny_dataset / "images/val", tmp_path / "out", model=quickstart[0] / "model", **mistake)
    assert not list(tmp_path.iterdir())
