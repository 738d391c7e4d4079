import numpy as np
import pytest
from datasets import CAR, CAR_ROW, get_annotations, write_tree
from hypothesis import given
from hypothesis import strategies as st

from serve import LowsightError
from train.data.builder import MAX_BOXES_PER_IMAGE
from train.data.formats.yolo_rows import parse_row
from train.data.reading import read_dataset

BY_KIND = {
    "images/train/a.jpg": None,
    "labels/train/a.txt": CAR_ROW,
    "images/val/b.jpg": None,
    "labels/val/b.txt": CAR_ROW,
}
BY_SPLIT = {
    "train/images/a.jpg": None,
    "train/labels/a.txt": CAR_ROW,
    "valid/images/b.jpg": None,
    "valid/labels/b.txt": CAR_ROW,
}
FLAT = {"all/a.jpg": None, "all/a.txt": CAR_ROW, "all/b.jpg": None, "all/b.txt": CAR_ROW}


@pytest.mark.parametrize(
    "files",
    [
        BY_KIND | {"data.yaml": "train: images/train\nval: images/val\nnames: {0: car}"},
        BY_KIND
        | {
            "set.YML": "\ufeffpath: ../datasets/gone\r\ntrain: [images/train]\r\nval: images/val\r\n"
            "test:\r\nnames:\r\n\t0: car"
        },
        BY_KIND | {"data.yaml": "names: [car]"},
        FLAT | {"data.yaml": "{train: t.txt, val: v.txt, names: [car]}", "t.txt": "all/a.jpg", "v.txt": "all/b.jpg"},
        BY_KIND | {"data.yaml": '  "names": [car]', "tools.yaml": "training: {names: many}"},
        BY_KIND | {"classes.txt": "0: car"},
        BY_KIND
        | {"classes.txt": "\ufeffcar\r\n\r\n", "images/train/._a.jpg": "metadata", "__MACOSX/images/c.jpg": "metadata"},
        BY_SPLIT | {"data.yaml": "train: ../train/images\nval: ../valid/images\nnc: 1\nnames: ['car']"},
        BY_SPLIT | {"data.yaml": "train: /Users/x/set/train/images\nval: /Users/x/set/valid/images\nnames: [car]"},
        BY_SPLIT | {"data.yaml": "train: C:\\set\\train\\images\nval: valid\\images\nnames: [car]"},
        BY_SPLIT | {"data.yaml": "train: train\nvalid: valid\nnames: [car]"},
        FLAT
        | {"data.yaml": "train: t.txt\nval: v.txt\nnames: [car]", "t.txt": "./all/a.jpg\n", "v.txt": "/gone/all/b.jpg"},
        FLAT | {"obj.names": "car", "train.txt": "data/all/a.jpg\r\n\r\n", "val.txt": "all\\b.jpg"},
    ],
)
def test_layouts(tmp_path, files):
    dataset = read_dataset(write_tree(tmp_path / "ночь [2] (copy)", files))
    assert get_annotations(dataset) == {"a.jpg": ("train", CAR), "b.jpg": ("val", CAR)}
    assert dataset.problems == []


def read_single_image(tmp_path, labels, names="car\nbus"):
    return read_dataset(write_tree(tmp_path, {"a.b.JPG": None, "a.b.TXT": labels, "classes.txt": names}))


@pytest.mark.parametrize(
    "labels",
    [
        "\ufeff0 0.5 0.5 0.5 0.5\r\n",
        "\n  \n0\t0.5\t0.5  0.5 0.5 \n\n",
        "0 0,5 0,5 0,5 0,5",
        "0;0,5;0,5;0,5;0,5",
        "0,0.5,0.5,0.5,0.5",
        "0, 0.5, 0.5, 0.5, 0.5",
        "0.0 .5 5e-1 0.50 +0.5",
        "0 0.5 0.5 0.5 0.5 0.93",
        "0 0.25 0.25 0.75 0.3 0.5 0.75",
        "# exported\n0 0.5 0.5 0.5 0.5",
    ],
)
def test_row_formatting_variants(tmp_path, labels):
    dataset = read_single_image(tmp_path, labels)
    assert (get_annotations(dataset), dataset.problems) == ({"a.b.JPG": (None, CAR)}, [])


def test_box_slightly_out_of_bounds_is_clipped(tmp_path):
    assert get_annotations(read_single_image(tmp_path, "1.0 0.5 0.99 1.02 0.1"))["a.b.JPG"][1] == [
        ("bus", [0, 94, 200, 100])
    ]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("2 0.5 0.5 0.1 0.1", "class 2"),
        ("0.5 0.5 0.5 0.1 0.1", "class 0.5"),
        ("0 0.5 0.5 0.1", "found 4"),
        ("0 nan 0.5 0.1 0.1", "'nan' is not a number"),
        ("0 100 50 20 20", "not pixels"),
        ("0 0.5 0.5 0 0.1", "no width"),
        ("0 1.5 0.5 0.1 0.1", "outside"),
    ],
)
def test_invalid_row_is_reported_with_its_line_and_others_are_kept(tmp_path, row, reason):
    dataset = read_single_image(tmp_path, f"{CAR_ROW}\n{row}\n")
    (problem,) = dataset.problems
    assert str(problem).startswith(f"{tmp_path / 'a.b.TXT'}:3: ") and reason in problem.message
    assert get_annotations(dataset)["a.b.JPG"][1] == CAR


def test_every_skipped_file_is_reported(tmp_path):
    files = BY_KIND | {"classes.txt": "car", "images/train/empty.jpg": None, "labels/train/empty.txt": ""}
    files |= {"images/train/bare.jpg": None, "labels/train/orphan.txt": CAR_ROW, "images/train/broken.jpg": "no"}
    files |= {
        "labels/train/broken.txt": "",
        "images/val/wide.jpg": None,
        "labels/val/wide.txt": CAR_ROW.encode("utf-16"),
    }
    dataset = read_dataset(write_tree(tmp_path, files))
    assert {name: len(boxes) for name, (_, boxes) in get_annotations(dataset).items()} == {
        "a.jpg": 1,
        "b.jpg": 1,
        "bare.jpg": 0,
        "empty.jpg": 0,
    }
    assert {problem.kind: problem.file.rpartition("/")[2] for problem in dataset.problems} == {
        "no_label_file": "bare.jpg",
        "missing_image": "orphan.txt",
        "unreadable_image": "broken.jpg",
        "unreadable_label": "wide.txt",
    }


def test_yaml_names_stay_strings_and_download_is_not_executed(tmp_path):
    yaml_text = f"train: all\nnames: [no, 007, 車]\ndownload: |\n  open({str(tmp_path / 'ran')!r}, 'w')"
    assert read_dataset(write_tree(tmp_path, FLAT | {"data.yaml": yaml_text}) / "data.yaml").names == [
        "no",
        "007",
        "車",
    ]
    assert not (tmp_path / "ran").exists()


def test_classes_without_names_keep_their_numbers_in_order(tmp_path):
    dataset = read_dataset(write_tree(tmp_path, {"a.jpg": None, "a.txt": "10 .5 .5 .5 .5\n2 .5 .5 .1 .1"}))
    assert dataset.names == ["2", "10"] and dataset.samples[0].class_ids.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jpg": None}, "1 image and no COCO, Pascal VOC"),
        (FLAT | {"data.yaml": "train: gone\nnames: [car]"}, "gone, which does not exist"),
        (FLAT | {"data.yaml": "train: all\nnc: 2\nnames: [car]"}, "nc: 2"),
        (FLAT | {"data.yaml": "train: all\nnames: {1: car}"}, "numbers 0 to 0"),
        (FLAT | {"data.yaml": "names: [car"}, "not valid YAML"),
        (FLAT | {"a.yaml": "names: [car]", "b.yaml": "names: [bus]"}, "Pass the one"),
        ({"a.jpg": None, "a.txt": CAR_ROW * (MAX_BOXES_PER_IMAGE + 1)}, "the limit is 10000"),
    ],
)
def test_unreadable_dataset_raises_with_the_cause(tmp_path, files, message):
    with pytest.raises(LowsightError, match=message):
        read_dataset(write_tree(tmp_path, files))


fractions = st.integers(1, 999).map(lambda thousandths: thousandths / 1000)


@given(
    st.integers(0, 2),
    st.tuples(*[fractions] * 4),
    st.sampled_from([" ", "\t", "   ", ";"]),
    st.sampled_from(".,"),
    st.booleans(),
)
def test_row_is_parsed_with_any_separator_and_decimal_mark(class_id, xywh, separator, decimal_mark, float_class):
    row = separator.join(
        str(value).replace(".", decimal_mark) for value in (float(class_id) if float_class else class_id, *xywh)
    )
    box = parse_row(row, "abc")
    x, y, w, h = xywh
    assert (box.label, box.xyxy) == ("abc"[class_id], pytest.approx((x - w / 2, y - h / 2, x + w / 2, y + h / 2)))


@given(st.lists(st.sampled_from(["0", "1", "0.5", "-1", "1e400", "nan", "0,2", ",", "x", "\n", "\0", "-1e300"])))
def test_any_text_gives_boxes_inside_the_image_or_problems(tmp_path_factory, tokens):
    (sample,) = read_single_image(tmp_path_factory.mktemp("any"), CAR_ROW + " ".join(tokens)).samples
    assert (sample.xyxy[:, 2:] > sample.xyxy[:, :2]).all() and (sample.xyxy >= 0).all()
    assert (sample.xyxy <= np.tile(sample.size_wh, 2)).all()
