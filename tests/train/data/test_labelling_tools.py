"""Exports of LabelMe, X-AnyLabeling, CVAT and Label Studio. The layouts follow each tool's exporter."""

import base64
import json

import pytest
from datasets import (
    CAR,
    CAR_ROW,
    CAR_XYXY,
    CVAT_CAR,
    get_annotations,
    get_problem_kinds_by_file,
    make_coco_json,
    make_cvat_image,
    make_cvat_xml,
    make_labelme_json,
    make_studio_result,
    make_studio_task,
    make_voc_xml,
    write_tree,
    zip_directory,
)

from serve import LowsightError
from train.data.reading import read_dataset

TWO_IMAGES = {"images/a.jpg": None, "images/b.jpg": None}
BY_SUBSET = {"images/Train/a.jpg": None, "images/Validation/b.jpg": None}
JSON_MIN_CAR = [make_studio_result()["value"] | {"original_width": 200, "original_height": 100}]
WITH_SPLIT = {
    "cvat-project": BY_SUBSET
    | {
        "annotations.xml": make_cvat_xml(
            make_cvat_image("a.jpg", extra='subset="Train"') + make_cvat_image("b.jpg", extra='subset="Validation"'),
            kind="project",
        )
    },
    "cvat-voc": {
        "JPEGImages/a.jpg": None,
        "JPEGImages/gate 2/b.jpg": None,
        "Annotations/a.xml": make_voc_xml(),
        "Annotations/gate 2/b.xml": make_voc_xml(),
        "ImageSets/Main/Train.txt": "a\n",
        "ImageSets/Main/Validation.txt": "gate 2/b\n",
        "labelmap.txt": "# label:color_rgb:parts:actions\ncar:1,2,3::\n",
    },
    "cvat-voc-custom-subsets": TWO_IMAGES
    | {
        "Annotations/a.xml": make_voc_xml(),
        "Annotations/b.xml": make_voc_xml(),
        "ImageSets/Main/train_night.txt": "a\n",
        "ImageSets/Main/val_night.txt": "b\n",
    },
    "cvat-coco": BY_SUBSET
    | {
        "annotations/instances_Train.json": make_coco_json(["a.jpg"]),
        "annotations/instances_Validation.json": make_coco_json(["b.jpg"]),
    },
    "cvat-darknet": {
        "obj_Train_data/a.jpg": None,
        "obj_Train_data/a.txt": CAR_ROW,
        "obj_Validation_data/b.jpg": None,
        "obj_Validation_data/b.txt": CAR_ROW,
        "obj.names": "car\n",
        "Train.txt": "data/obj_Train_data/a.jpg\n",
        "Validation.txt": "data/obj_Validation_data/b.jpg\n",
    },
    "cvat-ultralytics": BY_SUBSET
    | {
        "labels/Train/a.txt": CAR_ROW,
        "labels/Validation/b.txt": CAR_ROW,
        "Train.txt": "data/images/Train/a.jpg",
        "Validation.txt": "data/images/Validation/b.jpg",
        "data.yaml": "Train: Train.txt\nValidation: Validation.txt\nnames:\n  0: car\npath: .\n",
    },
}
WITHOUT_SPLIT = {
    "labelme": TWO_IMAGES | {"images/a.json": make_labelme_json(), "images/b.json": make_labelme_json("renamed.jpg")},
    "labelme-output-directory": TWO_IMAGES
    | {f"json/{n}.json": make_labelme_json(f"..\\images\\{n}.jpg") for n in "ab"},
    "anylabeling-yolo": {
        "frames/a.jpg": None,
        "frames/b.jpg": None,
        "labels/a.txt": CAR_ROW,
        "labels/b.txt": CAR_ROW,
        "classes.txt": "car",
    },
    "anylabeling-json-and-yolo": {
        "frames/a.jpg": None,
        "frames/b.jpg": None,
        "labels/a.txt": CAR_ROW,
        "labels/b.txt": CAR_ROW,
        "frames/a.json": make_labelme_json(),
        "frames/b.json": make_labelme_json("b.jpg"),
    },
    "cvat-task": TWO_IMAGES | {"annotations.xml": make_cvat_xml(make_cvat_image("a.jpg") + make_cvat_image("b.jpg"))},
    "studio-json": TWO_IMAGES
    | {
        "project-1.json": json.dumps(
            [
                make_studio_task("/data/upload/1/3f2a9c1d-a.jpg"),
                make_studio_task("/data/local-files/?d=my%20set/images/b.jpg"),
            ]
        )
    },
    "studio-json-min": TWO_IMAGES
    | {
        "project-1.json": json.dumps(
            [
                {"image": "s3://bucket/a.jpg", "id": 1, "label": JSON_MIN_CAR, "annotation_id": 1},
                {"image": "https://host/b.jpg?signature=x/y", "id": 2, "label": JSON_MIN_CAR, "annotation_id": 2},
            ]
        )
    },
    "studio-coco": TWO_IMAGES
    | {"result.json": make_coco_json(["../../media/upload/1/3f2a9c1d-a.jpg", "images\\0c1d2e3f__b.jpg"])},
    "studio-yolo": TWO_IMAGES
    | {
        "labels/3f2a9c1d-a.txt": CAR_ROW,
        "labels/0c1d2e3f__b.txt": CAR_ROW,
        "classes.txt": "car\n",
        "notes.json": '{"categories": [{"id": 0, "name": "car"}]}',
    },
}


@pytest.mark.parametrize("is_zipped", [False, True], ids=["directory", "zip"])
@pytest.mark.parametrize("name", [*WITH_SPLIT, *WITHOUT_SPLIT])
def test_tool_exports_read_without_problems(tmp_path, name, is_zipped):
    directory = write_tree(tmp_path / "set", (WITH_SPLIT | WITHOUT_SPLIT)[name])
    dataset = read_dataset(zip_directory(directory, tmp_path / "test run.zip") if is_zipped else directory)
    first, second = ("train", "val") if name in WITH_SPLIT else (None, None)
    assert get_annotations(dataset) == {"a.jpg": (first, CAR), "b.jpg": (second, CAR)}
    assert (dataset.names, dataset.problems) == (["car"], [])


@pytest.mark.parametrize(
    "labels",
    [
        {"labels/a.txt": CAR_ROW, "classes.txt": "car"},
        {"labels/a.txt": CAR_ROW, "labels/classes.txt": "car"},
        {"Annotations/a.xml": make_voc_xml()},
        {"annotations/coco_detection.json": make_coco_json(["a.jpg"])},
    ],
)
def test_image_directory_finds_sibling_anylabeling_export(tmp_path, labels):
    write_tree(tmp_path, {"frames/a.jpg": None} | labels)
    assert get_annotations(read_dataset(tmp_path / "frames")) == {"a.jpg": (None, CAR)}


def test_directory_does_not_use_the_labels_of_a_sibling(tmp_path):
    write_tree(tmp_path, {"images/a.jpg": None, "labels/a.txt": CAR_ROW, "new/a.jpg": None})
    with pytest.raises(LowsightError, match="1 image and no"):
        read_dataset(tmp_path / "new")


def test_labelme_voc_export_excludes_visualisations(tmp_path):
    files = {"AnnotationsVisualization/a.jpg": None, "JPEGImages/a.jpg": None, "SegmentationClass/a.png": None}
    dataset = read_dataset(write_tree(tmp_path, files | {"Annotations/a.xml": make_voc_xml(filename="a.jpg")}))
    assert [sample.path for sample in dataset.samples] == [tmp_path / "JPEGImages/a.jpg"]
    assert get_problem_kinds_by_file(dataset) == {"a.jpg": "unused_image", "a.png": "unused_image"}


@pytest.mark.parametrize(
    "labels",
    [
        {
            "x.json": make_coco_json(
                ["a.jpg"],
                [{"image_id": 0, "category_id": 3, "bbox": [40, 50, 80, 20], "attributes": {"rotation": 90.0}}],
            )
        },
        {
            "a.xml": make_voc_xml([("car", [40, 50, 120, 70], 0)]).replace(
                "</object>",
                "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes></object>",
            )
        },
        {
            "x.xml": make_cvat_xml(
                make_cvat_image("a.jpg", '<box label="car" xtl="40" ytl="50" xbr="120" ybr="70" rotation="90"/>')
            )
        },
        # Label Studio rotates a box about its first corner.
        {
            "x.json": json.dumps(
                [
                    make_studio_task(
                        "a.jpg",
                        [make_studio_result(x=45, y=20, width=40, height=20, rotation=90, rectanglelabels=["car"])],
                    )
                ]
            )
        },
    ],
    ids=["coco", "voc", "cvat", "studio"],
)
def test_rotated_box_becomes_its_bounding_box(tmp_path, labels):
    dataset = read_dataset(write_tree(tmp_path, {"a.jpg": None} | labels))
    assert get_annotations(dataset)["a.jpg"][1] == [("car", [70, 20, 90, 100])]


def test_labelme_shapes(tmp_path):
    shapes = [
        {"points": [[150, 25], [50, 25], [50, 75], [150, 75]], "difficult": True},
        {"label": "ball", "shape_type": "circle", "points": [[20, 20], [26, 28]]},
        {"label": "bus", "shape_type": "polygon", "group_id": 1, "points": [[0, 0], [9, 0], [0, 9]]},
        {"label": "bus", "shape_type": "polygon", "group_id": 1, "points": [[30, 5], [40, 5], [40, 20]]},
        {"label": "__ignore__", "points": [[0, 80], [20, 100]]},
        {"label": "nose", "shape_type": "point", "points": [[5, 5]]},
    ]
    dataset = read_dataset(write_tree(tmp_path, {"a.jpg": None, "a.json": make_labelme_json(shapes=shapes)}))
    expected = [*CAR, ("ball", [10, 10, 30, 30]), ("bus", [0, 0, 40, 20]), ("DontCare", [0, 80, 20, 100])]
    assert get_annotations(dataset)["a.jpg"][1] == expected
    assert dataset.samples[0].ignored.tolist() == [True, False, False, True]
    assert [problem.message for problem in dataset.problems] == [
        "shape 6: a point does not outline an object; box skipped"
    ]


def test_labelme_uses_the_embedded_image_if_the_file_is_missing(tmp_path):
    image_bytes = (write_tree(tmp_path, {"a.jpg": None}) / "a.jpg").read_bytes()
    directory = write_tree(
        tmp_path / "set", {"a.json": make_labelme_json(imageData=base64.b64encode(image_bytes).decode())}
    )
    (sample,) = read_dataset(directory).samples
    assert (sample.path.read_bytes(), sample.xyxy.tolist()) == (image_bytes, [CAR_XYXY])
    assert [path.name for path in directory.iterdir()] == ["a.json"]


def test_cvat_shapes(tmp_path):
    shapes = (
        '<polygon label="car" points="50,25;150,30;60,75"/><tag label="night"/>'
        '<ellipse label="car" cx="30" cy="30" rx="20" ry="10" rotation="90"/>'
        '<mask label="car" rle="1, 2" left="1" top="2" width="3" height="4">'
        '<attribute name="iscrowd">true</attribute></mask>'
        '<polyline label="car" points="0,0;9,9"/>'
    )
    write_tree(
        tmp_path,
        TWO_IMAGES
        | {"x/annotations.xml": make_cvat_xml(make_cvat_image("a.jpg", shapes) + make_cvat_image("b.jpg", ""))},
    )
    dataset = read_dataset(tmp_path / "x/annotations.xml")
    expected = [*CAR, ("car", [20, 10, 40, 50]), ("car", [1, 2, 4, 6])]
    assert get_annotations(dataset) == {"a.jpg": (None, expected), "b.jpg": (None, [])}
    assert dataset.samples[0].ignored.tolist() == [False, False, True]
    assert get_problem_kinds_by_file(dataset) == {"annotations.xml": "not_a_box"}


def test_cvat_tracks(tmp_path):
    track = (
        f'<track id="0" label="car"><box frame="2" outside="0" {CVAT_CAR}/>'
        '<box frame="6" outside="0" xtl="70" ytl="25" xbr="170" ybr="75"/>'
        f'<box frame="8" outside="1" {CVAT_CAR}/></track>'
    )
    metadata = "<start_frame>0</start_frame><stop_frame>8</stop_frame><frame_filter>step=2</frame_filter>"
    write_tree(tmp_path, {"annotations.xml": make_cvat_xml(track, metadata)})
    with pytest.raises(LowsightError, match=r'no images called frame_000000\.png.*"Save images"'):
        read_dataset(tmp_path)
    dataset = read_dataset(write_tree(tmp_path, {f"images/frame_{n:06d}.PNG": None for n in (0, 2, 3, 4, 6, 8, 10)}))
    lefts = {int(name[6:12]): [box[0] for _, box in boxes] for name, (_, boxes) in get_annotations(dataset).items()}
    assert lefts == {0: [], 2: [50], 4: [60], 6: [70], 8: []}
    assert get_problem_kinds_by_file(dataset) == {
        "frame_000003.PNG": "unused_image",
        "frame_000010.PNG": "unused_image",
    }


def test_label_studio_shapes(tmp_path):
    box = {"x": 25, "y": 25, "width": 50, "height": 50}
    results = [
        make_studio_result("1", **box),
        make_studio_result("1", **box, labels=["car"]),
        make_studio_result("2", points=[[0, 0], [10, 0], [10, 10]], polygonlabels=["bus"]),
        make_studio_result("3", x=50, y=50, radiusX=10, radiusY=10, rotation=90, ellipselabels=["ball"]),
        make_studio_result("4", choices=["night"]),
        make_studio_result("5", **box, rectanglelabels=["van", "red"]),
        make_studio_result("6", x=5, y=5, width=0.3, keypointlabels=["nose"]),
    ]
    files = {
        "my shot (1).jpg": None,
        "x.json": json.dumps([make_studio_task("/data/upload/1/3f2a9c1d-my_shot_1.jpg", results)]),
    }
    dataset = read_dataset(write_tree(tmp_path, files))
    assert get_annotations(dataset)["my shot (1).jpg"][1] == [
        *CAR,
        ("bus", [0, 0, 20, 10]),
        ("ball", [90, 30, 110, 70]),
    ]
    several, point = (problem.message for problem in dataset.problems)
    assert "several labels (van, red)" in several and "not points" in point


def test_label_studio_uses_only_submitted_annotations(tmp_path):
    car = [make_studio_result()]
    tasks = [
        make_studio_task(
            "redone.jpg",
            annotations=[{"created_at": "2026-02", "result": car}, {"created_at": "2026-01", "result": []}],
        ),
        make_studio_task("empty.jpg", []),
        make_studio_task("skipped.jpg", annotations=[{"was_cancelled": True, "result": []}]),
        make_studio_task("new.jpg", annotations=[], predictions=[{"result": car}]),
    ]
    files = {task["data"]["image"]: None for task in tasks} | {"x.json": json.dumps(tasks)}
    dataset = read_dataset(write_tree(tmp_path, files))
    assert get_annotations(dataset) == {"redone.jpg": (None, CAR), "empty.jpg": (None, [])}
    assert get_problem_kinds_by_file(dataset) == {
        "x.json": "several_annotations",
        "skipped.jpg": "not_labelled",
        "new.jpg": "not_labelled",
    }
