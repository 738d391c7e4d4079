import json

import numpy as np
import pytest
from datasets import CAR, CAR_ROW, CAR_XYXY, get_annotations, make_coco_json, make_voc_xml, write_tree
from hypothesis import given
from hypothesis import strategies as st
from media import BOX, create_image
from PIL import ExifTags, Image

from serve import LowsightError
from serve.media.images import read_image
from train.data.reading import read_dataset

EXDARK = "% bbGt version=3\r\ncar 50 25 100 50 0 0 0 0 0 0 0\r\n"
VOC = {
    "JPEGImages/a.jpg": None,
    "JPEGImages/b.jpg": None,
    "Annotations/a.xml": make_voc_xml(),
    "Annotations/b.XML": "\ufeff" + make_voc_xml(),
}
ROBOFLOW_CLASSES = [
    {"id": 0, "name": "things", "supercategory": "none"},
    {"id": 3, "name": "car", "supercategory": "things"},
]


@pytest.mark.parametrize(
    "files",
    [
        VOC
        | {
            "ImageSets/Main/trainval.txt": "a\nb",
            "ImageSets/Main/val.txt": "b\r\n",
            "ImageSets/Main/car_val.txt": "a 1",
        },
        {
            "train/a.jpg": None,
            "train/a.xml": make_voc_xml(),
            "valid/b.jpg": None,
            "valid/other.xml": make_voc_xml(filename="b.jpg"),
        },
        {
            "train2017/a.jpg": None,
            "val2017/b.jpg": None,
            "annotations/instances_train2017.json": make_coco_json(["a.jpg"]),
            "annotations/instances_val2017.json": "\ufeff" + make_coco_json(["C:\\shots\\b.jpg"]),
            "annotations/captions_val2017.json": '{"images": [], "annotations": []}',
        },
        {
            "train/a.jpg": None,
            "valid/b.jpg": None,
            "train/_annotations.coco.json": make_coco_json(["a.jpg"], categories=ROBOFLOW_CLASSES),
            "valid/_annotations.coco.json": make_coco_json(["b.jpg"], categories=ROBOFLOW_CLASSES),
        },
        {
            "ExDark/Car/a.jpg": None,
            "ExDark/Car/b.jpg": None,
            "ExDark_Annno/Car/a.jpg.txt": EXDARK,
            "ExDark_Annno/Car/b.JPG.txt": EXDARK,
            "imageclasslist.txt": "Name | Class | Light | In/Out | Train/Val/Test\na.jpg 5 2 1 1\nb.jpg 5 2 1 2\n",
        },
    ],
    ids=["voc", "voc-directories", "coco", "coco-roboflow", "exdark"],
)
def test_layouts(tmp_path, files):
    dataset = read_dataset(write_tree(tmp_path, files))
    assert get_annotations(dataset) == {"a.jpg": ("train", CAR), "b.jpg": ("val", CAR)}
    assert (dataset.names, dataset.problems) == (["car"], [])


def test_json_file_finds_sibling_images_by_split(tmp_path):
    write_tree(tmp_path, {"train/a.jpg": None, "val/a.jpg": None, "annotations/val.json": make_coco_json(["a.jpg"])})
    assert [sample.path for sample in read_dataset(tmp_path / "annotations/val.json").samples] == [
        tmp_path / "val/a.jpg"
    ]


def test_difficult_dontcare_and_crowds_are_ignored(tmp_path):
    objects = [("car", CAR_XYXY, 0), ("car", [0, 0, 9, 9], 1), ("DontCare", [0, 0, 20, 20], 0)]
    dataset = read_dataset(write_tree(tmp_path / "voc", {"a.jpg": None, "a.xml": make_voc_xml(objects)}))
    assert (dataset.names, dataset.samples[0].ignored.tolist()) == (["car"], [False, True, True])
    crowd = [{"image_id": 0, "category_id": 3, "bbox": [0, 0, 9, 9], "iscrowd": 1}]
    dataset = read_dataset(write_tree(tmp_path / "coco", {"a.jpg": None, "x.json": make_coco_json(["a.jpg"], crowd)}))
    assert dataset.samples[0].ignored.tolist() == [True]


@pytest.mark.parametrize(
    ("size_wh", "box", "problems"),
    [
        ((0, 0), CAR_XYXY, 0),
        ((100, 200), CAR_XYXY, 1),
        ((400, 200), [100, 50, 300, 150], 1),
        ((200, 100), ["150,0", 75, "50.0", 25], 0),
    ],
)
def test_wrong_declared_size_and_swapped_corners(tmp_path, size_wh, box, problems):
    dataset = read_dataset(write_tree(tmp_path, {"a.jpg": None, "a.xml": make_voc_xml([("car", box, 0)], size_wh)}))
    assert (get_annotations(dataset)["a.jpg"][1], len(dataset.problems)) == (CAR, problems)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_from_a_tool_that_ignored_exif_are_rotated(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(create_image()).save(tmp_path / "a.jpg", exif=exif)
    (sample,) = read_dataset(write_tree(tmp_path, {"a.xml": make_voc_xml([("car", BOX, 0)], (320, 180))})).samples
    rows, columns = np.nonzero(read_image(sample.path)[..., 0] > 128)
    assert sample.xyxy.tolist() == [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]


def test_invalid_xml_is_reported_with_its_line_and_its_image_is_skipped(tmp_path):
    dataset = read_dataset(write_tree(tmp_path, VOC | {"Annotations/a.xml": make_voc_xml()[:-30]}))
    assert list(get_annotations(dataset)) == ["b.jpg"]
    assert "a.xml:2: is not valid XML" in str(dataset.problems[0])


def test_conflicting_formats_require_label_format(tmp_path):
    write_tree(tmp_path, VOC | {"labels/a.txt": CAR_ROW, "labels/b.txt": CAR_ROW, "classes.txt": "car"})
    assert read_dataset(tmp_path).format == "voc"
    write_tree(tmp_path, {"labels/b.txt": "0 0.2 0.2 0.1 0.1"})
    with pytest.raises(LowsightError, match=r"disagree about b\.jpg.*--labels voc or --labels yolo"):
        read_dataset(tmp_path)
    assert get_annotations(read_dataset(tmp_path, "yolo"))["b.jpg"][1] == [("car", [30, 15, 50, 25])]


def test_conflicting_coco_files_raise(tmp_path):
    other = make_coco_json(["a.jpg"], [{"image_id": 0, "category_id": 3, "bbox": [1, 1, 9, 9]}])
    with pytest.raises(LowsightError, match="Pass the JSON file"):
        read_dataset(write_tree(tmp_path, {"a.jpg": None, "new.json": make_coco_json(["a.jpg"]), "old.json": other}))
    assert get_annotations(read_dataset(tmp_path / "new.json"))["a.jpg"][1] == CAR


objects = st.lists(
    st.tuples(
        st.sampled_from(["car", "車", "Ünï"]),
        st.integers(0, 99),
        st.integers(0, 49),
        st.integers(1, 99),
        st.integers(1, 49),
    ),
    min_size=1,
    unique=True,
)


@given(objects, st.sampled_from(["voc", "coco", "exdark"]), st.integers(0, 90))
def test_boxes_round_trip_through_each_format(tmp_path_factory, objects, label_format, first_id):
    boxes = [(name, [x, y, x + w, y + h]) for name, x, y, w, h in objects]
    ids = {name: first_id + 7 * i for i, name in enumerate(dict(boxes))}
    annotations = [{"image_id": 0, "category_id": ids[name], "bbox": xywh} for name, *xywh in objects]
    labels = {
        "voc": {"a.xml": make_voc_xml([(name, box, 0) for name, box in boxes])},
        "coco": {
            "x.json": make_coco_json(["a.jpg"], annotations, [{"id": i, "name": name} for name, i in ids.items()])
        },
        "exdark": {"a.jpg.txt": "% bbGt version=3\n" + "\n".join(" ".join(map(str, row)) for row in objects)},
    }
    dataset = read_dataset(write_tree(tmp_path_factory.mktemp("any"), {"a.jpg": None} | labels[label_format]))
    assert get_annotations(dataset) == {"a.jpg": (None, boxes)}


json_values = st.recursive(
    st.none() | st.integers(-5, 5) | st.floats() | st.text(max_size=3), lambda inner: st.lists(inner, max_size=5)
)


@given(st.sampled_from(["image_id", "category_id", "bbox", "iscrowd"]), json_values)
def test_invalid_coco_field_is_read_or_reported(tmp_path_factory, field, value):
    document = json.loads(make_coco_json(["a.jpg"]))
    document["annotations"].append(document["annotations"][0] | {"bbox": [1, 1, 9, 9]} | {field: value})
    dataset = read_dataset(
        write_tree(tmp_path_factory.mktemp("invalid"), {"a.jpg": None, "x.json": json.dumps(document)})
    )
    assert len(dataset.samples[0].xyxy) == 2 or dataset.problems
    assert get_annotations(dataset)["a.jpg"][1][:1] == CAR


def test_formats_that_label_different_images_raise_with_that_cause(tmp_path):
    write_tree(tmp_path, {"a.jpg": None, "a.txt": CAR_ROW, "b.jpg": None, "b.xml": make_voc_xml()})
    with pytest.raises(LowsightError, match=r"cover different images: only the yolo labels have boxes for a\.jpg"):
        read_dataset(tmp_path)
