"""Visible and infrared images of one instant."""

import json

import numpy as np
import pytest
from datasets import (
    CAR,
    CAR_ROW,
    get_annotations,
    make_coco_json,
    make_cvat_image,
    make_cvat_xml,
    make_studio_task,
    make_voc_xml,
    write_tree,
)
from media import create_scene
from PIL import ImageDraw

from serve import LowsightError
from train.data.inspection import inspect
from train.data.reading import read_dataset
from train.data.splits import split_for_training

FRAME_COUNT = 40
SHARED_LABELS = {
    "yolo": {"labels/01.txt": CAR_ROW, "classes.txt": "car"},
    "voc": {"Annotations/01.xml": make_voc_xml(filename="01.jpg")},
    "coco": {"boxes.json": make_coco_json(["01.jpg"])},
    "bbgt": {"annotations/01.txt": "% bbGt version=3\ncar 50 25 100 50"},
    "cvat": {"annotations.xml": make_cvat_xml(make_cvat_image("01.jpg"))},
    "labelstudio": {"tasks.json": json.dumps([make_studio_task("01.jpg")])},
}


@pytest.mark.parametrize("label_format", SHARED_LABELS)
@pytest.mark.parametrize(
    "images",
    [
        ("visible/01.jpg", "infrared/01.jpg"),
        ("Vis/01.jpg", "Ir/01.png"),
        ("images/01.jpg", "images_ir/01.jpg"),
        ("images/01_rgb.jpg", "images/01_thermal.jpg"),
    ],
    ids=lambda images: images[1],
)
def test_one_label_file_labels_both_modalities(tmp_path, label_format, images):
    dataset = read_dataset(write_tree(tmp_path, dict.fromkeys(images) | SHARED_LABELS[label_format]))
    boxes = {sample.path: sample.xyxy.tolist() for sample in dataset.samples}
    assert (boxes, dataset.problems) == ({tmp_path / image: [CAR[0][1]] for image in images}, [])


def test_shared_split_list_applies_to_both_modalities(tmp_path):
    files = {"visible/01.jpg": None, "infrared/01.png": None, "ImageSets/Main/val.txt": "01"}
    dataset = read_dataset(write_tree(tmp_path, files | SHARED_LABELS["voc"]))
    assert get_annotations(dataset) == {"01.jpg": ("val", CAR), "01.png": ("val", CAR)}


@pytest.mark.parametrize(
    "labels",
    [
        {"visible/01.xml": make_voc_xml()},
        {"boxes.json": make_coco_json(["visible/01.jpg"])},
        {"boxes_visible.json": make_coco_json(["01.jpg"])},
        {"labels/01.txt": CAR_ROW, "data.yaml": "train: visible\nnames: [car]"},
    ],
)
def test_labels_of_one_modality_are_not_shared(tmp_path, labels):
    dataset = read_dataset(write_tree(tmp_path, {"visible/01.jpg": None, "infrared/01.jpg": None} | labels))
    assert [sample.path.parent.name for sample in dataset.samples] == ["visible"]


@pytest.mark.parametrize(
    "labels", [*SHARED_LABELS.values(), {"01.txt": CAR_ROW, "classes.txt": "car"}, {"01.xml": make_voc_xml()}]
)
def test_labels_are_not_shared_with_a_modality_subdirectory(tmp_path, labels):
    dataset = read_dataset(write_tree(tmp_path, {"01.jpg": None, "thermal/01.jpg": None} | labels))
    assert [sample.path for sample in dataset.samples] == [tmp_path / "01.jpg"]
    assert [problem.file for problem in dataset.problems] == [str(tmp_path / "thermal/01.jpg")]


def test_shared_boxes_are_scaled_only_between_equal_aspect_ratios(tmp_path):
    write_tree(tmp_path, {"visible/01.jpg": None, "infrared/01.jpg": None} | SHARED_LABELS["yolo"])
    create_scene(1, (400, 200)).save(tmp_path / "visible/01.jpg")
    assert [sample.xyxy.tolist() for sample in read_dataset(tmp_path).samples] == [[CAR[0][1]], [[100, 50, 300, 150]]]
    create_scene(1, (400, 100)).save(tmp_path / "visible/01.jpg")
    with pytest.raises(LowsightError, match=r"400×100\), whose sizes do not match"):
        read_dataset(tmp_path)


def write_camera(root, template, seed, label_seed=0, offset=0.0, is_sequence=True):
    """Write frames whose width is 200 plus the frame index, so that a test can identify them."""
    for index in range(FRAME_COUNT):
        x, y = np.random.default_rng([label_seed, index]).uniform(0.2, 0.8, 2)
        stem = template.format(index=index, reverse=900 - index, split="val" if index >= 30 else "train")
        write_tree(root, {f"{stem}.txt": f"0 {x + offset:.4f} {y:.4f} 0.2 0.2", "classes.txt": "car"})
        image = create_scene(seed if is_sequence else 1000 * seed + index, (200 + index, 100))
        ImageDraw.Draw(image).rectangle((3 * index, 30, 3 * index + 30, 60), "white")
        image.save(root / f"{stem}.jpg")
    return root


def get_validation_frames(dataset, source):
    return {sample.size_wh[0] - 200 for sample in dataset.get_split("val") if sample.source == source}


@pytest.mark.parametrize("is_sequence", [False, True])
@pytest.mark.parametrize(
    ("directories", "templates", "options"),
    [
        (("visible", "infrared"), ("{index:03}", "{index:03}"), {"label_seed": 1}),
        (("a", "b"), ("DJI_{index:04}_W", "DJI_{index:04}_T"), {"offset": 0.02}),
        (("a", "b"), ("IMG_{index}", "DSC_{reverse}"), {}),
        (("a", "b"), ("{split}/{index}", "{index}"), {}),
    ],
    ids=["modality-names", "equal-numbers", "equal-labels", "one-user-split"],
)
def test_pairs_share_a_split(tmp_path, directories, templates, options, is_sequence):
    first = write_camera(tmp_path / directories[0], templates[0], 1, is_sequence=is_sequence)
    second = write_camera(tmp_path / directories[1], templates[1], 2, is_sequence=is_sequence, **options)
    inspection = inspect([first, second])
    dataset = split_for_training(inspection)
    frames = get_validation_frames(dataset, 0)
    assert len(inspection.pairs) == FRAME_COUNT and dataset.problems == []
    assert frames == get_validation_frames(dataset, 1) and 8 <= len(frames) <= 10
    assert not is_sequence or max(frames) - min(frames) == len(frames) - 1


def test_pair_is_not_held_out_if_one_modality_was_trained_on(tmp_path):
    roots = [write_camera(tmp_path / name, "{index}", len(name), is_sequence=False) for name in ("rgb", "ir")]
    inspection = inspect(roots)
    digests = [sample.digest for sample in inspection.dataset.samples if sample.source and sample.size_wh[0] < 225]
    assert min(get_validation_frames(split_for_training(inspection, digests), 0)) >= 25


def test_user_split_that_separates_a_pair_leaks(tmp_path):
    visible = write_camera(tmp_path / "visible", "{split}/{index}", 1, is_sequence=False)
    infrared = write_camera(tmp_path / "infrared", "train/{index}", 2, is_sequence=False)
    assert [problem.kind for problem in inspect([visible, infrared]).dataset.problems] == ["leak"] * 10


def test_unrelated_cameras_with_equal_names_are_not_paired(tmp_path):
    roots = [write_camera(tmp_path / name, "{index}", seed, seed) for seed, name in enumerate(("north", "south"))]
    assert inspect(roots).pairs == []
