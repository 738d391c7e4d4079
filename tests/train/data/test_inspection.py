import hashlib
import re
import shutil

import numpy as np
import pytest
from commands import read_json, run_lowsight
from datasets import CAR_ROW, write_tree
from media import create_scene
from PIL import Image, ImageDraw

from serve import LowsightError
from train.data.inspection import inspect
from train.data.splits import require_trainable, split_for_training
from train.reports.dataset_report import summarise_dataset


def write_dataset(root, images):
    for name, image in images.items():
        write_tree(root, {f"{name}.txt": CAR_ROW, "classes.txt": "car"})
        image.save(root / f"{name}.jpg")
    return root


def list_validation_stems(root):
    return sorted(sample.path.stem for sample in split_for_training(inspect([root])).get_split("val"))


def render_fixed_camera(frame):
    image = create_scene(0)
    ImageDraw.Draw(image).rectangle((3 * frame, 30, 3 * frame + 30, 60), "white")
    return image


def test_automatic_split_is_20_percent_deterministic_and_grouped(tmp_path):
    images = {f"photo{i}": create_scene(i) for i in range(20)} | {
        f"resized{i}": create_scene(i).resize((140, 70)) for i in range(20)
    }
    images |= {f"clip{i}_mp4-{frame}": create_scene(100 + 10 * i + frame) for i in range(10) for frame in range(2)}
    names = list_validation_stems(write_dataset(tmp_path, images))
    assert len(names) == 12 and names == list_validation_stems(tmp_path)
    origins = [re.sub(r"photo|resized|-\d", "", name) for name in names]
    assert all(origins.count(origin) == 2 for origin in origins)


def test_fixed_camera_is_split_by_time(tmp_path):
    assert list_validation_stems(write_dataset(tmp_path, {str(i): render_fixed_camera(i) for i in range(50)})) == [
        str(i) for i in range(40, 50)
    ]


@pytest.mark.parametrize(("is_held_out", "verdict"), [(lambda i: i >= 40, "sound"), (lambda i: i % 5 == 0, "leaks")])
def test_fixed_camera_leaks_only_if_it_was_shuffled(tmp_path, is_held_out, verdict):
    write_dataset(tmp_path, {f"{'val' if is_held_out(i) else 'train'}/{i}": render_fixed_camera(i) for i in range(50)})
    assert summarise_dataset(inspect([tmp_path]))["split_verdict"] == verdict


@pytest.mark.parametrize("spread", [0, 3])
def test_unrelated_dark_frames_under_one_clock_are_not_duplicates(tmp_path, spread):
    images = {str(i): create_scene(i, level=5, spread=spread) for i in range(30)}
    for name, image in images.items():
        ImageDraw.Draw(image).text((2, 2), f"CAM 1 22:26:{name}", "white")
    assert len(inspect([write_dataset(tmp_path, images)]).groups) == 30


def test_exact_copy_across_the_split_is_reported_and_not_trained_on(tmp_path):
    write_dataset(tmp_path, {"train/a": create_scene(0), "train/b": create_scene(1), "val/c": create_scene(1)})
    inspection = inspect([tmp_path])
    assert [problem.kind for problem in inspection.dataset.problems] == ["exact_copy", "leak"]
    assert [(s.path.stem, s.split) for s in split_for_training(inspection).samples] == [("a", "train"), ("c", "val")]


def test_truncated_image_is_reported(tmp_path):
    write_dataset(tmp_path, {"a": create_scene(0), "b": create_scene(1)})
    (tmp_path / "b.jpg").write_bytes((tmp_path / "b.jpg").read_bytes()[:1500])
    dataset = inspect([tmp_path]).dataset
    assert len(dataset.samples) == 1 and "b.jpg" in str(dataset.problems[0])
    with pytest.raises(LowsightError, match="validation split has 0 images"):
        require_trainable(split_for_training(inspect([tmp_path])))


def test_report_escapes_names(tmp_path):
    write_dataset(tmp_path / "data", {"<b>a": create_scene(0)})
    (tmp_path / "data/classes.txt").write_text("<script>$x^{$</script>")
    run_lowsight("check", tmp_path / "data", "--out", tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page and "<script>" not in page and "<b>a" not in page
    assert read_json(tmp_path / "out/summary.json")["classes"] == {"<script>$x^{$</script>": 1}


def test_report_table_matches_the_summary_and_its_totals(tmp_path):
    data = write_dataset(tmp_path / "data", {str(index): create_scene(index % 11) for index in range(12)})
    write_tree(data, {"classes.txt": "car\nDontCare", "3.txt": f"{CAR_ROW}1 0.1 0.1 0.1 0.1"})
    run_lowsight("check", data, "--out", tmp_path / "out")
    summary = read_json(tmp_path / "out/summary.json")
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    header, *rows = page[page.index("<table>") : page.index("</table>")].split("<tr>")[1:]
    image_counts = [int(count) for count in re.findall(r"(\d+) image", header)]
    assert image_counts == [*summary["splits"].values(), summary["exact_copies"]] == [9, 2, 1]
    table = np.array([re.findall(r"<td>(\d+)", row) for row in rows], int)
    assert (
        table[:, 0].tolist() == [summary["classes"]["car"], summary["ignore_regions"], summary["boxes"]] == [12, 1, 13]
    )
    assert (table[:, 1:].sum(axis=1) == table[:, 0]).all() and (table[:-1].sum(axis=0) == table[-1]).all()
    assert "<b>1</b>exact copy<" in page and f"<b>{len(summary['problems'])}</b>problems" in page


def test_training_does_not_modify_dataset_files(tiny_dataset, trained_weights, tmp_path):
    data = shutil.copytree(tiny_dataset, tmp_path / "data")
    with (data / "images/train/scene-0000.jpg").open("ab") as file:
        file.write(b"bytes after the end marker, which make ultralytics rewrite the file")
    thermal = np.asarray(Image.open(data / "images/train/scene-0001.jpg").convert("L")).astype(np.uint16) + 8000
    Image.fromarray(thermal).save(data / "images/train/background.png")
    (data / "images/train/empty.jpg").touch()
    other = write_dataset(tmp_path / "other", {str(i): create_scene(i) for i in range(5)})

    def hash_files():
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in data.rglob("*") if path.is_file()}

    before = hash_files()
    options = "--weights", trained_weights, "--epochs", 1, "--imgsz", 128
    run_lowsight("train", "--data", data, "--data", other, *options, "--out", tmp_path / "run")
    assert hash_files() == before
    assert read_json(tmp_path / "run/metrics.json")["images"] == {"train": 21, "val": 7, "test": 0}


@pytest.mark.parametrize(
    ("name", "pattern", "marker", "expected"),
    [
        ("highway-night", "*.txt", r"(?m)^\d", {"split_verdict": "sound"}),
        ("highway-day", "*.txt", r"(?m)^\d", {"split_verdict": "sound"}),
        ("aquarium", "*.txt", r"(?m)^\d", {"split_verdict": "leaks"}),
        ("dawn-fog", "*.xml", "<object>", {"exact_copies": 11}),
        ("hit-uav-night", "*.xml", "<object>", {"exact_copies": 0}),
        ("coco-clear", "*.json", '"bbox"', {"related_sets": []}),
    ],
)
def test_real_datasets_match_an_independent_count(real_data_directory, name, pattern, marker, expected):
    root = real_data_directory / "data" / name
    summary = summarise_dataset(inspect([root]))
    assert summary["images"] == len(list(root.rglob("*.jpg")))
    assert summary["boxes"] == sum(len(re.findall(marker, path.read_text())) for path in root.rglob(pattern))
    assert {key: summary[key] for key in expected} == expected


@pytest.mark.parametrize("name", ["3 (1).png", "3 (1).jpg"])
def test_reencoded_copy_of_a_labelled_image_is_not_a_negative(tmp_path, name):
    write_dataset(tmp_path, {str(index): render_fixed_camera(index) for index in range(20)})
    Image.open(tmp_path / "3.jpg").save(tmp_path / name, quality=60)
    create_scene(0).save(tmp_path / "9 empty road.jpg")
    dataset = inspect([tmp_path]).dataset
    assert [sample.path.name for sample in dataset.samples if not len(sample.xyxy)] == ["9 empty road.jpg"]
    assert f"{name}: has no label file, and is a copy of 3.jpg" in str(dataset.problems[-1])


@pytest.mark.parametrize(("width", "height", "contrast"), [(8, 16, 40), (16, 32, 15)])
def test_fixed_camera_negative_is_not_a_copy_of_a_frame_with_a_small_object(tmp_path, width, height, contrast):
    background = np.asarray(create_scene(0, (1280, 720), level=100, spread=30))
    Image.fromarray(background).save(tmp_path / "1.jpg", quality=90)
    for index, left in ((0, 76), (2, 636)):
        frame = background.copy()
        frame[105 : 105 + height, left : left + width] += contrast
        Image.fromarray(frame).save(tmp_path / f"{index}.jpg", quality=90)
        row = f"0 {(left + width / 2) / 1280} {(105 + height / 2) / 720} {width / 1280} {height / 720}"
        write_tree(tmp_path, {f"{index}.txt": row, "classes.txt": "person"})
    assert [len(sample.xyxy) for sample in inspect([tmp_path]).dataset.samples] == [1, 0, 1]
