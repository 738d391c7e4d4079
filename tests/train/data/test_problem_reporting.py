"""Skipped files are reported, and ambiguous labels are rejected."""

import json

import pytest
from datasets import (
    CAR,
    CAR_ROW,
    get_annotations,
    get_problem_kinds_by_file,
    make_coco_json,
    make_cvat_image,
    make_cvat_xml,
    make_labelme_json,
    make_studio_task,
    make_voc_xml,
    write_tree,
)
from hypothesis import given
from hypothesis import strategies as st

from serve import LowsightError
from train.data.formats.yolo_rows import parse_row
from train.data.reading import read_dataset

LABEL_BY_SUFFIX = {".txt": CAR_ROW, ".xml": make_voc_xml(), ".json": make_labelme_json("")}
LABELS_BY_FORMAT = {
    "yolo": {"labels/a.txt": CAR_ROW, "data.yaml": "train: images\nnames: [car]"},
    "voc": {"Annotations/a.xml": make_voc_xml()},
    "coco": {"x.json": make_coco_json(["a.jpg"])},
    "exdark": {"notes/a.jpg.txt": "% bbGt version=3\ncar 50 25 100 50"},
    "labelme": {"images/a.json": make_labelme_json()},
    "cvat": {"x.xml": make_cvat_xml(make_cvat_image("a.jpg"))},
    "labelstudio": {"x.json": json.dumps([make_studio_task("a.jpg")])},
}


@pytest.mark.parametrize("label_format", LABELS_BY_FORMAT)
def test_every_image_and_label_file_is_read_or_reported(tmp_path, label_format):
    unused_files = {"images/c.dng": "raw", "extra/d.jpg": None, "boxes.csv": "file,xmin,ymin\n", "old/e.txt": CAR_ROW}
    files = {"images/a.jpg": None, "README.txt": "Filmed in 2026."} | LABELS_BY_FORMAT[label_format] | unused_files
    dataset = read_dataset(write_tree(tmp_path, files))
    assert (dataset.format, get_annotations(dataset)["a.jpg"][1], len(dataset.samples)) == (label_format, CAR, 1)
    assert set(get_problem_kinds_by_file(dataset)) == {"c.dng", "d.jpg", "boxes.csv", "e.txt"}


@pytest.mark.parametrize("suffix", LABEL_BY_SUFFIX)
@pytest.mark.parametrize(
    ("unlabelled", "are_background"),
    [(range(15, 30), False), (range(1, 30, 2), False), (range(27, 30), False), ((4, 11, 20), True)],
    ids=["half", "alternate", "last-few", "scattered-few"],
)
def test_unlabelled_images_are_not_used_as_negatives(tmp_path, suffix, unlabelled, are_background):
    files = {f"{n}.jpg": None for n in range(30)} | {"background/road.jpg": None, "classes.txt": "car"}
    files |= {f"{n}{suffix}": LABEL_BY_SUFFIX[suffix] for n in range(30) if n not in unlabelled}
    dataset = read_dataset(write_tree(tmp_path, files))
    without_labels = {f"{n}.jpg" for n in unlabelled}
    backgrounds = {name for name, (_, boxes) in get_annotations(dataset).items() if not boxes}
    assert backgrounds == {"road.jpg"} | (without_labels if are_background else set())
    assert set(get_problem_kinds_by_file(dataset)) == {"road.jpg"} | without_labels


@pytest.mark.parametrize(
    ("without_labels", "are_background"),
    [
        ([f"frame{n}" for n in range(1, 30, 3)], True),
        ([f"road{n}" for n in range(12)], True),
        ([f"frame{n}" for n in range(20, 30)], False),
        ([f"frame{n}" for n in range(5, 25)], False),
    ],
    ids=["a-third", "from-elsewhere", "end-of-the-series", "most"],
)
def test_split_yolo_dataset_needs_no_label_file_for_negatives(tmp_path, without_labels, are_background):
    labelled = {f"frame{n}" for n in range(30)}.difference(without_labels)
    files = {"data.yaml": "names: [car]", "images/val/v.jpg": None, "labels/val/v.txt": CAR_ROW}
    files |= {f"images/train/{name}.jpg": None for name in labelled.union(without_labels)}
    dataset = read_dataset(write_tree(tmp_path, files | {f"labels/train/{name}.txt": CAR_ROW for name in labelled}))
    names = {f"{name}.jpg" for name in without_labels}
    assert {name for name, (_, boxes) in get_annotations(dataset).items() if not boxes} == (
        names if are_background else set()
    )
    assert set(get_problem_kinds_by_file(dataset)) == names


def test_cvat_masks_are_objects_despite_iscrowd(tmp_path):
    mask = {"image_id": 0, "category_id": 3, "bbox": [50, 25, 100, 50], "iscrowd": 1, "attributes": {"occluded": False}}
    difficult = mask | {"bbox": [0, 0, 20, 20], "attributes": {"occluded": False, "difficult": True}}
    dataset = read_dataset(
        write_tree(tmp_path, {"a.jpg": None, "x.json": make_coco_json(["a.jpg"], [mask, difficult])})
    )
    assert dataset.samples[0].ignored.tolist() == [False, True] and get_problem_kinds_by_file(dataset) == {
        "x.json": "cvat_masks"
    }


@pytest.mark.parametrize("label_format", ["cvat", "coco"])
def test_unlabelled_tail_of_a_cvat_job_is_skipped(tmp_path, label_format):
    names = [f"{n}.jpg" for n in range(15)]
    labelled = (0, 2)
    box = {"category_id": 3, "bbox": [50, 25, 100, 50], "attributes": {"occluded": False}}
    labels = {
        "cvat": {
            "x.xml": make_cvat_xml("".join(make_cvat_image(f"{n}.jpg", *[""] * (n not in labelled)) for n in range(15)))
        },
        "coco": {"x.json": make_coco_json(names, [box | {"image_id": n} for n in labelled])},
    }
    dataset = read_dataset(write_tree(tmp_path, dict.fromkeys(names) | labels[label_format]))
    assert (list(get_annotations(dataset)), list(get_problem_kinds_by_file(dataset))) == (names[:3], names[3:])

    (tmp_path / "background").mkdir()
    for name in names[3:]:
        (tmp_path / name).rename(tmp_path / "background" / name)
    assert list(get_annotations(read_dataset(tmp_path))) == names


def test_image_with_an_unread_label_file_is_not_a_negative(tmp_path):
    files = {
        "a.jpg": None,
        "a.json": make_labelme_json(),
        "b.jpg": None,
        "b.json": make_labelme_json("b.jpg")[:30],
    }
    dataset = read_dataset(write_tree(tmp_path, files))
    assert (list(get_annotations(dataset)), set(get_problem_kinds_by_file(dataset))) == (["a.jpg"], {"b.jpg", "b.json"})
    assert "is not valid JSON" in dataset.problems[-1].message


@pytest.mark.parametrize(
    "files",
    [
        {
            "day/b.jpg": None,
            "night/b.jpg": None,
            "day/a.jpg": None,
            "xml/a.xml": make_voc_xml(),
            "xml/b.xml": make_voc_xml(),
        },
        {"day/b.jpg": None, "night/b.jpg": None, "day/a.jpg": None, "x.json": make_coco_json(["a.jpg", "b.jpg"])},
        {"b.jpg": None, "b.png": None, "a.jpg": None, "a.txt": CAR_ROW, "b.txt": CAR_ROW, "classes.txt": "car"},
    ],
)
def test_label_that_matches_two_images_is_skipped(tmp_path, files):
    dataset = read_dataset(write_tree(tmp_path, files))
    assert list(get_annotations(dataset)) == ["a.jpg"]
    assert "ambiguous_image" in get_problem_kinds_by_file(dataset).values()


def test_equal_names_in_two_directories_keep_their_labels_and_splits(tmp_path):
    files = {f"JPEGImages/{camera}/1.jpg": None for camera in ("north", "south")}
    files |= {f"Annotations/{camera}/1.xml": make_voc_xml([(camera, [0, 0, 9, 9], 0)]) for camera in ("north", "south")}
    files |= {"ImageSets/Main/train.txt": "north/1", "ImageSets/Main/val.txt": "south/1"}
    dataset = read_dataset(write_tree(tmp_path, files))
    actual = [(s.path.parent.name, dataset.names[s.class_ids[0]], s.split) for s in dataset.samples]
    assert actual == [("north", "north", "train"), ("south", "south", "val")]


def test_copied_dataset_is_read_although_its_yaml_points_to_the_original(tmp_path):
    files = {"images/a.jpg": None, "labels/a.txt": CAR_ROW}
    write_tree(tmp_path / "original", files)
    copy = write_tree(
        tmp_path / "copy", files | {"data.yaml": f"path: {tmp_path}/original\ntrain: images\nnames: [car]"}
    )
    dataset = read_dataset(copy)
    assert (dataset.samples[0].path, get_problem_kinds_by_file(dataset)) == (
        copy / "images/a.jpg",
        {"data.yaml": "ambiguous_path"},
    )


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("0 0.5 0.5 0.2 0.2 0.93 1", "track id"),
        ("0 0.97 0.5 0.5 0.2 0.2", "comes before it"),
        ("0 0.5 0.5 0.2 0.2 0.45 0.45 1 0.55 0.55 1", "kpt_shape"),
    ],
)
def test_ambiguous_row_is_rejected(row, reason):
    with pytest.raises(ValueError, match=reason):
        parse_row(row, None)


def test_keypoints_are_not_parsed_as_a_polygon():
    assert parse_row("0 0.5 0.5 0.5 0.5 0.4 0.4 2 0 0 0", None).xyxy == (0.25, 0.25, 0.75, 0.75)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"a.txt": "".join(f"0 0.1{n} 0.1 0.6 0.7\n" for n in range(6))}, "left, top, right, bottom"),
        (
            {
                "x.json": make_coco_json(
                    ["a.jpg"], [{"image_id": 0, "category_id": 3, "bbox": [90 + n, 30, 150, 80]} for n in range(6)]
                )
            },
            "left, top, right, bottom",
        ),
        ({"a.xml": make_voc_xml([("car", [0.25, 0.25, 0.75, 0.75], 0)])}, "should be in pixels"),
        (
            {"x.json": make_coco_json(["a.jpg"], categories=[{"id": 3, "name": "car"}, {"id": 3, "name": "bus"}])},
            "same id, 3",
        ),
        ({"a.txt": CAR_ROW, "labels/a.txt": "0 0.1 0.1 0.1 0.1"}, "give different labels for a.jpg"),
        ({"boxes.csv": "file,xmin,ymin\n"}, "boxes.csv is in another format"),
    ],
)
def test_malformed_labels_raise_with_the_cause(tmp_path, labels, message):
    with pytest.raises(LowsightError, match=message):
        read_dataset(write_tree(tmp_path, {"a.jpg": None} | labels))


def walk_json(value):
    """Yield every (container, key) in a JSON value."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from walk_json(item)


@pytest.mark.parametrize("label_format", ["coco", "labelme", "labelstudio"])
@given(st.integers(0, 40), st.sampled_from([None, "", "x", -1, 1e308, True, [], {}, [[]], [1, "x"], {"x": 1}, "\0"]))
def test_invalid_json_value_gives_a_dataset_or_a_user_error(tmp_path_factory, label_format, index, invalid_value):
    ((name, text),) = LABELS_BY_FORMAT[label_format].items()
    document = json.loads(text)
    entries = list(walk_json(document))
    container, key = entries[index % len(entries)]
    container[key] = invalid_value
    directory = write_tree(tmp_path_factory.mktemp("invalid"), {"images/a.jpg": None, name: json.dumps(document)})
    try:
        (sample,) = read_dataset(directory).samples
    except LowsightError as error:
        assert str(directory) in str(error)
    else:
        assert (sample.xyxy[:, 2:] > sample.xyxy[:, :2]).all()


def write_yolo_with_gap(root, files):
    """Write a YOLO dataset in which only images/5.jpg has no label file."""
    files |= {f"images/{n}.jpg": None for n in range(10)} | {f"labels/{n}.txt": CAR_ROW for n in range(10) if n != 5}
    return write_tree(root, files | {"data.yaml": "train: images\nnames: [car]"}) / "data.yaml"


@pytest.mark.parametrize(
    ("name", "text", "is_negative"),
    [
        ("labels/5.txt.txt", CAR_ROW, False),
        ("labels/ab12cd01-5.txt", CAR_ROW, False),
        ("labels/5 - Copy.txt", CAR_ROW, False),
        ("labels/gt_5.txt", CAR_ROW, False),
        ("batch2.txt", "images/5.jpg 50,25,150,75,0", False),
        ("batch3.json", make_coco_json(["C:\\donn\u00e9es\\5.jpg"]), False),
        ("batch4.json", make_coco_json(["images/15.jpg"]), True),
        ("labels/99.txt", "5 0.5 0.5 0.5 0.5", True),
        ("camera.json", '{"id":5,"distortion":[5, 0.2, 0.0, 0.0, 5]}', True),
        ("README.txt", "Recorded by cameras 2, 3, 4, 5 in May.", True),
        ("batch2.json", make_coco_json(["images/5.jpg"]), False),
        ("batch2.csv", "5.jpg,50,25,150,75", False),
        ("runs/results.csv", "epoch,box_loss\n1,0.5,0.4,0.3", True),
        ("voc/4.xml", make_voc_xml(), True),
        ("README.txt", "Filmed in 2026.", True),
    ],
    ids=lambda value: str(value)[:24],
)
def test_negatives_are_not_inferred_while_their_labels_may_be_unread(tmp_path, name, text, is_negative):
    dataset = read_dataset(write_yolo_with_gap(tmp_path, {name: text, "images/background.jpg": None}))
    negatives = {sample.path.name for sample in dataset.samples if not len(sample.xyxy)}
    assert negatives == ({"background.jpg", "5.jpg"} if is_negative else {"background.jpg"})
    (message,) = (problem.message for problem in dataset.problems if problem.file.endswith("5.jpg"))
    assert is_negative or name in message


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be"])
@pytest.mark.parametrize("label_format", ["coco", "labelme", "labelstudio"])
def test_utf16_json_is_read(tmp_path, label_format, encoding):
    labels = {name: text.encode(encoding) for name, text in LABELS_BY_FORMAT[label_format].items()}
    dataset = read_dataset(write_tree(tmp_path, {"images/a.jpg": None} | labels))
    assert (get_annotations(dataset), dataset.problems) == ({"a.jpg": (None, CAR)}, [])
