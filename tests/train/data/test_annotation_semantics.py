"""Orientation, missing images, groups, masks, flags and image-level labels, in every format that has them."""

import json

import numpy as np
import pytest
from datasets import (
    CAR,
    CAR_ROW,
    CAR_XYXY,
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
)
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from media import create_scene
from PIL import ExifTags, Image

from train.data.formats.coco_masks import get_segmentation_box
from train.data.reading import read_dataset

BBGT_HEADER = "% bbGt version=3\n"
COCO_CAR = {"image_id": 0, "category_id": 3, "bbox": [50, 25, 100, 50]}


def read_files(root, files):
    return read_dataset(write_tree(root, {"a.jpg": None} | files))


def list_problem_kinds(dataset):
    return [problem.kind for problem in dataset.problems]


def write_portrait_photo(root):
    """Write an image that is stored as 200×100, and displayed as 100×200."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    create_scene(0).save(root / "a.jpg", exif=exif)


def test_label_studio_coco_boxes_are_in_the_displayed_image(tmp_path):
    write_portrait_photo(tmp_path)
    rectangle = COCO_CAR | {"bbox": [10, 20, 30, 60], "segmentation": []}
    polygon = COCO_CAR | {"bbox": [20, 10, 80, 40], "segmentation": [[20, 10, 100, 10, 100, 50]]}
    document = json.loads(make_coco_json(["a.jpg"], [rectangle, polygon])) | {"info": {"contributor": "Label Studio"}}
    dataset = read_dataset(write_tree(tmp_path, {"result.json": json.dumps(document)}))
    assert (dataset.samples[0].xyxy.tolist(), dataset.problems) == ([[10, 20, 40, 80], [10, 20, 50, 100]], [])


@pytest.mark.parametrize("label_format", ["voc", "coco", "labelme", "cvat"])
@pytest.mark.parametrize(
    ("xyxy", "expected", "message"),
    [
        ([10, 20, 140, 80], [20, 10, 80, 140], None),
        ([10, 20, 40, 180], [10, 20, 40, 180], "fit only the rotated image"),
        ([10, 20, 40, 80], [20, 10, 80, 40], "fit either orientation"),
    ],
)
def test_stored_size_of_a_rotated_photo(tmp_path, label_format, xyxy, expected, message):
    write_portrait_photo(tmp_path)
    left, top, right, bottom = xyxy
    shape = f'<box label="car" xtl="{left}" ytl="{top}" xbr="{right}" ybr="{bottom}"/>'
    labels = {
        "voc": {"a.xml": make_voc_xml([("car", xyxy, 0)])},
        "coco": {"x.json": make_coco_json(["a.jpg"], [COCO_CAR | {"bbox": [left, top, right - left, bottom - top]}])},
        "labelme": {"a.json": make_labelme_json(shapes=[{"points": [xyxy[:2], xyxy[2:]]}])},
        "cvat": {"x.xml": make_cvat_xml(make_cvat_image("a.jpg", shape))},
    }
    dataset = read_dataset(write_tree(tmp_path, labels[label_format]))
    assert dataset.samples[0].xyxy.tolist() == [expected]
    assert [message in problem.message for problem in dataset.problems] == [True] * bool(message)


@pytest.mark.parametrize(
    ("orientation", "flipped"), [(2, [160, 20, 190, 50]), (3, [160, 50, 190, 80]), (4, [10, 50, 40, 80])]
)
@pytest.mark.parametrize(
    ("portrait_xyxy", "is_flipped", "message"),
    [
        ([10, 20, 140, 80], True, "transformed with the image"),
        ([10, 20, 40, 180], False, None),
        ([10, 20, 40, 80], False, "If the labelling tool ignored EXIF"),
    ],
    ids=["exif-ignored", "exif-applied", "unknown"],
)
def test_flipped_photo_follows_the_portrait_photos(tmp_path, orientation, flipped, portrait_xyxy, is_flipped, message):
    write_portrait_photo(tmp_path)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    create_scene(1).save(tmp_path / "b.jpg", exif=exif)
    xyxy = [10, 20, 40, 50]
    labels = {"a.xml": make_voc_xml([("car", portrait_xyxy, 0)]), "b.xml": make_voc_xml([("car", xyxy, 0)])}
    dataset = read_dataset(write_tree(tmp_path, labels))
    assert dataset.samples[1].xyxy.tolist() == [flipped if is_flipped else xyxy]
    messages = [problem.message for problem in dataset.problems if problem.kind == "exif_orientation"]
    assert [message in text for text in messages] == [True] * bool(message)


def test_missing_image_of_an_existing_directory_does_not_match_another_directory(tmp_path):
    files = dict.fromkeys(["north/1.jpg", "south/2.jpg", "east/3.jpg"])
    dataset = read_dataset(write_tree(tmp_path, files | make_site_labels("coco", ["south/1", "east/3"])))
    assert list(get_annotations(dataset)) == ["3.jpg"]
    assert "missing_image" in list_problem_kinds(dataset)


def make_site_labels(label_format, stems):
    """Label each of `stems`, such as north/1, with a class named after its directory."""
    sites = sorted({stem.split("/")[0] for stem in stems})
    entries = [(stem, stem.split("/")[0]) for stem in stems]
    categories = [{"id": site, "name": site} for site in sites]

    def make_coco(entries, names):
        annotations = [COCO_CAR | {"image_id": index, "category_id": site} for index, (_, site) in enumerate(entries)]
        return make_coco_json(names, annotations, categories)

    if label_format == "coco":
        return {"x.json": make_coco(entries, [f"D:\\traps\\{stem}.jpg" for stem in stems])}
    if label_format == "coco-per-site":
        by_site = {site: [entry for entry in entries if entry[1] == site] for site in sites}
        return {
            f"{site}.json": make_coco(rows, [f"{stem[-1]}.jpg" for stem, _ in rows]) for site, rows in by_site.items()
        }
    if label_format == "cvat":
        shape = '<box label="{}" xtl="1" ytl="1" xbr="9" ybr="9"/>'
        return {
            "x.xml": make_cvat_xml(
                "".join(make_cvat_image(f"{stem}.jpg", shape.format(site)) for stem, site in entries)
            )
        }
    if label_format == "labelstudio":
        box = {"x": 1, "y": 1, "width": 9, "height": 9}
        tasks = [
            make_studio_task(f"s3://x/{stem}.jpg", [make_studio_result(**box, labels=[site])]) for stem, site in entries
        ]
        return {"x.json": json.dumps(tasks)}
    files = {"classes.txt": "\n".join(sites)} if label_format == "yolo" else {}
    for stem, site in entries:
        suffix, text = {
            "voc": (".xml", make_voc_xml([(site, CAR_XYXY, 0)])),
            "labelme": (".json", make_labelme_json(f"{stem[-1]}.jpg", [{"label": site}])),
            "bbgt": (".txt", f"{BBGT_HEADER}{site} 1 1 9 9"),
            "yolo": (".txt", f"{sites.index(site)} .5 .5 .5 .5"),
        }[label_format]
        files[f"export/{stem}{suffix}"] = text
    return files


@pytest.mark.parametrize(
    "label_format", ["coco", "coco-per-site", "cvat", "labelstudio", "voc", "labelme", "bbgt", "yolo"]
)
@pytest.mark.parametrize(
    ("on_disk", "listed"),
    [
        ("north/1 north/2 south/1", "north/1 south/1 south/2"),
        ("north/1 north/2", "north/1 north/2 south/1 south/2"),
        ("north/1 east/1 south/2", "north/1 east/1 south/1 south/2"),
    ],
    ids=["one-missing", "site-missing", "two-matches"],
)
def test_missing_image_does_not_label_another_site(tmp_path, label_format, on_disk, listed):
    images = {f"{stem}.jpg": None for stem in on_disk.split()}
    dataset = read_dataset(write_tree(tmp_path, images | make_site_labels(label_format, listed.split())))
    labels = {
        f"{sample.path.parent.name}/{sample.path.stem}": dataset.names[sample.class_ids[0]]
        for sample in dataset.samples
        if len(sample.xyxy)
    }
    assert labels == {stem: stem.split("/")[0] for stem in listed.split() if stem in on_disk}
    assert "missing_image" in list_problem_kinds(dataset)


@pytest.mark.parametrize("label_format", ["coco", "cvat", "labelstudio", "voc", "labelme", "bbgt", "yolo"])
def test_match_in_a_differently_named_directory_is_reported_once(tmp_path, label_format):
    files = dict.fromkeys(["north/1.jpg", "north/2.jpg"]) | make_site_labels(label_format, ["south/1", "south/2"])
    dataset = read_dataset(write_tree(tmp_path, files))
    (problem,) = dataset.problems
    assert (problem.kind, problem.file, len(dataset.samples)) == ("ambiguous_directory", str(tmp_path / "north"), 2)
    assert "'south'" in problem.message


def test_image_list_that_names_another_directory_is_reported(tmp_path):
    files = {"north/1.jpg": None, "north/1.txt": CAR_ROW, "classes.txt": "car", "train.txt": "south/1.jpg"}
    assert get_problem_kinds_by_file(read_dataset(write_tree(tmp_path, files))) == {"north": "ambiguous_directory"}


@pytest.mark.parametrize(
    "labels",
    [
        {"export/x.json": make_coco_json(["1.jpg"])},
        {"voc_annotations/1.xml": make_voc_xml()},
        {"x.json": make_coco_json(["D:/traps/North/1.jpg"])},
        {"x.json": json.dumps([make_studio_task("/data/upload/7/3f2a9c1d-1.jpg")])},
    ],
)
def test_labels_that_name_no_other_directory_are_not_reported(tmp_path, labels):
    dataset = read_dataset(write_tree(tmp_path, {"north/1.jpg": None} | labels))
    assert (get_annotations(dataset), dataset.problems) == ({"1.jpg": (None, CAR)}, [])


@pytest.mark.parametrize(
    "files",
    [
        {
            "frames/1.jpg": None,
            "frames/2.jpg": None,
            "x.json": make_coco_json(["/old/north/1.jpg", "/old/south/2.jpg"]),
        },
        {"train/1.jpg": None, "test/2.jpg": None, "train.json": make_coco_json(["1.jpg", "2.jpg"])},
    ],
    ids=["flattened", "new-split"],
)
def test_moved_images_with_unique_names_are_found(tmp_path, files):
    dataset = read_dataset(write_tree(tmp_path, files))
    assert (len(dataset.samples), dataset.problems) == (2, [])


def test_split_list_without_directories_finds_images_that_have_masks(tmp_path):
    files = {"frames/1.jpg": None, "frames/1.xml": make_voc_xml(), "masks/1.png": None, "val.txt": "1"}
    assert get_annotations(read_dataset(write_tree(tmp_path, files))) == {"1.jpg": ("val", CAR)}


LEFT_PART = '<polygon label="car" points="50,25;70,25;70,75" {}/>'
RIGHT_PART = '<mask label="car" rle="0, 400" left="130" top="30" width="20" height="20" {}/>'


@pytest.mark.parametrize(
    "files",
    [
        {"x.xml": make_cvat_xml(make_cvat_image("a.jpg", (LEFT_PART + RIGHT_PART).replace("{}", 'group_id="1"')))},
        {
            "frame_000000.png": None,
            "x.xml": make_cvat_xml(
                "".join(
                    f'<track label="car" group_id="4">{part.replace("{}", "frame=" + repr("0"))}</track>'
                    for part in (LEFT_PART, RIGHT_PART)
                )
            ),
        },
        {
            "a.json": make_labelme_json(
                shapes=[
                    {"shape_type": "polygon", "group_id": 0, "points": [[50, 25], [70, 25], [70, 75]]},
                    {"shape_type": "mask", "group_id": 0, "points": [[130, 30], [150, 50]]},
                ]
            )
        },
    ],
    ids=["cvat", "cvat-video", "labelme"],
)
def test_grouped_segments_are_one_box(tmp_path, files):
    assert [sample.xyxy.tolist() for sample in read_files(tmp_path, files).samples] == [[CAR_XYXY]]


@pytest.mark.parametrize(("group", "problems"), [("0", []), ("1", ["ambiguous_group"])])
def test_grouped_rectangles_stay_separate(tmp_path, group, problems):
    shapes = "".join(f'<box label="car" xtl="{x}" ytl="1" xbr="99" ybr="9" group_id="{group}"/>' for x in (1, 50))
    dataset = read_files(tmp_path, {"x.xml": make_cvat_xml(make_cvat_image("a.jpg", shapes))})
    assert (len(dataset.samples[0].xyxy), list_problem_kinds(dataset)) == (2, problems)


def make_voc_with(element):
    return make_voc_xml().replace("</object>", f"{element}</object>")


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": f"{BBGT_HEADER}car 50 25 100 50 0 0 0 0 0 1 0"},
        {"a.txt": f"{BBGT_HEADER}ignore 50 25 100 50"},
        {"a.xml": make_voc_with("<ignore>1</ignore>")},
        {
            "a.xml": make_voc_with(
                "<attributes><attribute><name>iscrowd</name><value>True</value></attribute></attributes>"
            )
        },
        {"a.json": make_labelme_json(shapes=[{"flags": {"ignore": True}}])},
        {"a.json": make_labelme_json(shapes=[{"attributes": {"iscrowd": "true"}}])},
        {"x.json": make_coco_json(["a.jpg"], [COCO_CAR | {"attributes": {"occluded": False, "is_crowd": True}}])},
    ],
)
def test_ignore_flags(tmp_path, files):
    assert read_files(tmp_path, files).samples[0].ignored.tolist() == [True]


def test_bbgt_occlusion_is_not_an_ignore_flag_and_a_header_alone_is_background(tmp_path):
    files = {"a.txt": f"{BBGT_HEADER}car 50 25 100 50 1 1 1 1 1 0 0", "b.jpg": None, "b.txt": BBGT_HEADER}
    dataset = read_files(tmp_path, files)
    assert ([sample.ignored.tolist() for sample in dataset.samples], dataset.problems) == ([[False], []], [])


def make_image_level_labels(label_format, tag):
    """Label a.jpg with a car box, and b.jpg with only the image-level `tag`."""
    categories = [{"id": 3, "name": "car"}, {"id": 0, "name": "empty"}]
    annotations = [COCO_CAR, {"image_id": 1, "category_id": 3 * (tag == "car")}]
    images = make_cvat_image("a.jpg") + make_cvat_image("b.jpg", f'<tag label="{tag}"/>')
    tasks = [make_studio_task("a.jpg"), make_studio_task("b.jpg", [make_studio_result(choices=[tag])])]
    boxless = f"<annotation><object><name>{tag}</name></object></annotation>"
    return {
        "coco": {"x.json": make_coco_json(["a.jpg", "b.jpg"], annotations, categories)},
        "cvat": {"x.xml": make_cvat_xml(images, labels=("car", "empty"))},
        "labelstudio": {"x.json": json.dumps(tasks)},
        "labelme": {"a.json": make_labelme_json(), "b.json": make_labelme_json("b.jpg", [], flags={tag: True})},
        "voc": {"a.xml": make_voc_xml(), "b.xml": boxless},
    }[label_format]


@pytest.mark.parametrize("label_format", ["coco", "cvat", "labelstudio", "labelme", "voc"])
def test_image_level_labels(tmp_path, label_format):
    dataset = read_files(tmp_path, {"b.jpg": None} | make_image_level_labels(label_format, "empty"))
    assert get_annotations(dataset) == {"a.jpg": (None, CAR), "b.jpg": (None, [])}
    assert (dataset.names, dataset.problems) == (["car"], [])

    dataset = read_files(tmp_path, make_image_level_labels(label_format, "car"))
    assert list(get_annotations(dataset)) == ["a.jpg"] and "b.jpg" in str(dataset.problems)


def test_empty_is_a_class_if_it_has_boxes(tmp_path):
    files = {"x.json": make_coco_json(["a.jpg"], categories=[{"id": 3, "name": "empty"}])}
    assert get_annotations(read_files(tmp_path, files))["a.jpg"][1] == [("empty", CAR_XYXY)]


@pytest.mark.parametrize("bbox", [{}, {"bbox": None}, {"bbox": []}, {"bbox": [0, 0, 0, 0]}])
@pytest.mark.parametrize(
    "segmentation",
    [
        [[50, 25, 70, 25, 70, 75], [130, 30, 150, 30, 150, 50]],
        [50, 25, 150, 25, 150, 75],
        {"size": [100, 200], "counts": [5025, *[50] * 199, 5025]},
    ],
    ids=["polygons", "flat-polygon", "rle"],
)
def test_coco_segmentation_without_bbox(tmp_path, bbox, segmentation):
    annotation = {"image_id": 0, "category_id": 3, "segmentation": segmentation} | bbox
    dataset = read_files(tmp_path, {"x.json": make_coco_json(["a.jpg"], [annotation])})
    assert (get_annotations(dataset)["a.jpg"][1], dataset.problems) == (CAR, [])


@given(arrays(bool, st.tuples(st.integers(1, 60), st.integers(1, 60))).filter(np.any))
def test_compressed_rle_from_the_coco_library_gives_the_masks_box(mask):
    from faster_coco_eval.core.mask import encode

    rle = encode(np.asfortranarray(mask, np.uint8))
    rows, columns = np.nonzero(mask)
    xyxy = get_segmentation_box({"size": list(rle["size"]), "counts": rle["counts"].decode()}, mask.shape[::-1])
    assert xyxy == (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)


@pytest.mark.parametrize(
    ("segmentation", "reason"),
    [
        ({"size": [200, 100], "counts": [1, 19999]}, "height, width"),
        ({"size": [100, 200], "counts": [1, 2]}, "add up to 200×100"),
        ({"size": [100, 200], "counts": [20000]}, "is empty"),
        ({"size": [100, 200], "counts": "~ ~"}, "compressed encoding"),
        ([[1, 2, 3]], "3 pairs"),
    ],
)
def test_malformed_segmentation_is_reported(tmp_path, segmentation, reason):
    annotations = [COCO_CAR, COCO_CAR | {"bbox": [], "segmentation": segmentation}]
    (problem,) = read_files(tmp_path, {"x.json": make_coco_json(["a.jpg"], annotations)}).problems
    assert reason in problem.message


@pytest.mark.parametrize(
    "points",
    [
        "<x1>50</x1><y1>25</y1><x2>150</x2><y2>30</y2><x3>60</x3><y3>75</y3>",
        "<pt><x>50</x><y>25</y></pt><pt><x>150</x><y>30</y></pt><pt><x>60</x><y>75</y></pt>",
    ],
)
def test_voc_polygon_without_bndbox(tmp_path, points):
    text = f"<annotation><object><name>car</name><polygon>{points}</polygon></object></annotation>"
    assert get_annotations(read_files(tmp_path, {"a.xml": text}))["a.jpg"][1] == CAR


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": CAR_ROW, "data.yaml": "# set\rnc: 1\rnames:\r  0: car\r"},
        {"a.xml": make_voc_xml(), "ImageSets/Main/car_val.txt": "a -1\rb 1\r"},
    ],
)
def test_carriage_return_line_endings(tmp_path, files):
    dataset = read_files(tmp_path, files)
    assert (get_annotations(dataset), get_problem_kinds_by_file(dataset)) == ({"a.jpg": (None, CAR)}, {})


@pytest.mark.parametrize(
    ("other_xyxy", "expected"), [([10, 20, 40, 180], [10, 20, 40, 80]), ([10, 20, 140, 80], [20, 10, 80, 40])]
)
def test_boxes_that_fit_either_orientation_follow_the_other_images(tmp_path, other_xyxy, expected):
    write_portrait_photo(tmp_path)
    files = {"a.xml": make_voc_xml([("car", [10, 20, 40, 80], 0)]), "b.xml": make_voc_xml([("car", other_xyxy, 0)])}
    dataset = read_dataset(write_tree(tmp_path, files | {"b.jpg": (tmp_path / "a.jpg").read_bytes()}))
    assert dataset.samples[0].xyxy.tolist() == [expected]
