import hashlib
import shutil
from itertools import pairwise

import numpy as np
import pytest
from datasets import CAR_ROW, write_tree
from media import create_scene
from PIL import ImageDraw

from train.data.dataset import count_boxes
from train.data.inspection import inspect
from train.data.splits import split_for_training

BUS_ROW = "1 0.3 0.3 0.2 0.2\n"


def render_traffic(frame):
    """Render a fixed-camera frame. A new moving object appears every third frame."""
    image = create_scene(0)
    for start in range(frame - frame % 3 - 9, frame + 1, 3):
        left, top = np.random.default_rng(start + 9).uniform((0, 0), (140, 85))
        left += 4 * (frame - start)
        ImageDraw.Draw(image).rectangle((left, top, left + 24, top + 14), "white")
    return image


def write_dataset(root, frames):
    """Write a YOLO dataset. `frames` maps each name to its image and label rows."""
    for name, (image, rows) in frames.items():
        write_tree(root, {f"{name}.txt": rows, "classes.txt": "car\nbus"})
        image.save(root / f"{name}.jpg")
    return root


def hash_frame_number(frame, length):
    return hashlib.sha256(str(frame).encode()).hexdigest()[:length]


NAMING_SCHEMES = {
    "label studio": lambda frame: f"{hash_frame_number(frame, 8)}-night-{frame:04}",
    "hash only": lambda frame: hash_frame_number(frame, 32),
    "dated": lambda frame: f"20260826_{120000 + frame}",
}


def count_boundaries(splits):
    return sum(a != b for a, b in pairwise(splits))


@pytest.mark.parametrize("format_name", NAMING_SCHEMES.values(), ids=NAMING_SCHEMES)
def test_sequence_is_split_by_time_for_any_naming_scheme(tmp_path, format_name):
    write_dataset(tmp_path, {format_name(frame): (render_traffic(frame), CAR_ROW) for frame in range(120)})
    split_by_stem = {sample.path.stem: sample.split for sample in split_for_training(inspect([tmp_path])).samples}
    ordered_splits = [split_by_stem[format_name(frame)] for frame in range(120)]
    assert ordered_splits.count("val") == 24 and count_boundaries(ordered_splits) <= 2


@pytest.mark.parametrize(("is_val", "leaks"), [(lambda frame: frame >= 96, False), (None, True)])
def test_leak_check_orders_hashed_names_by_similarity(tmp_path, is_val, leaks):
    format_name = NAMING_SCHEMES["hash only"]
    is_val = is_val or (lambda frame: format_name(frame) > "d")  # The last names, which are scattered in time.
    write_dataset(
        tmp_path,
        {f"{'val' if is_val(i) else 'train'}/{format_name(i)}": (render_traffic(i), CAR_ROW) for i in range(120)},
    )
    assert bool(inspect([tmp_path]).leaks) == leaks


def test_real_frames_with_scrambled_names_are_split_by_time(real_data_directory, tmp_path):
    images = sorted((real_data_directory / "data/highway-night/images/train").iterdir())[:120]
    for frame, image in enumerate(images):
        write_tree(tmp_path, {f"{hash_frame_number(frame, 32)}.txt": CAR_ROW})
        shutil.copyfile(image, tmp_path / f"{hash_frame_number(frame, 32)}.jpg")
    split_by_stem = {sample.path.stem: sample.split for sample in split_for_training(inspect([tmp_path])).samples}
    assert count_boundaries([split_by_stem[hash_frame_number(frame, 32)] for frame in range(120)]) <= 4


@pytest.mark.parametrize("directories", [("old", "new"), ("all", "all")])
@pytest.mark.parametrize("same_camera", [True, False])
def test_class_that_only_new_frames_contain_is_stratified(tmp_path, directories, same_camera):
    old, new = (tmp_path / directory for directory in directories)
    write_dataset(old, {f"frame{i}": (render_traffic(i), CAR_ROW) for i in range(100)})
    render_frame = render_traffic if same_camera else lambda frame: render_traffic(frame).rotate(180)
    write_dataset(new, {f"frame{i}": (render_frame(i), CAR_ROW + BUS_ROW) for i in range(100, 130)})
    dataset = split_for_training(inspect(list(dict.fromkeys([old, new]))))
    assert 5 <= count_boxes(dataset.get_split("val"), dataset.names)["bus"] <= 8
    assert len(dataset.get_split("val")) == 26 and not dataset.problems


def test_rare_class_among_unrelated_images_is_stratified(tmp_path):
    write_dataset(tmp_path, {str(i): (create_scene(i), CAR_ROW + BUS_ROW * (i < 10)) for i in range(100)})
    dataset = split_for_training(inspect([tmp_path]))
    assert count_boxes(dataset.get_split("val"), dataset.names) == {"car": 20, "bus": 2}


@pytest.mark.parametrize(
    ("bus_split", "kind"), [("val", "class_not_learnable"), ("train", "class_not_scorable"), ("", None)]
)
def test_class_missing_from_one_split_is_reported(tmp_path, bus_split, kind):
    names = [f"{split}/{i}" for split in ("train", "val") for i in range(6)]
    write_dataset(
        tmp_path, {n: (create_scene(i), CAR_ROW + BUS_ROW * n.startswith(bus_split)) for i, n in enumerate(names)}
    )
    problems = split_for_training(inspect([tmp_path])).problems
    assert [(problem.kind, problem.file) for problem in problems] == [(kind, "bus")] * bool(kind)


def test_previously_trained_frames_are_not_held_out(tmp_path):
    inspection = inspect([write_dataset(tmp_path, {f"{i:02}": (create_scene(i), CAR_ROW) for i in range(40)})])
    digests = [sample.digest for sample in inspection.dataset.samples]
    held_out = [s.digest for s in split_for_training(inspection, digests[:24], digests[24:30]).get_split("val")]
    assert held_out[:6] == digests[24:30] and len(held_out) == 8


def test_continuing_a_run_that_recorded_no_validation_frames_still_holds_out_enough(tmp_path):
    inspection = inspect([write_dataset(tmp_path, {f"{i:02}": (create_scene(i), CAR_ROW) for i in range(50)})])
    digests = [sample.digest for sample in inspection.dataset.samples]
    held_out = {sample.digest for sample in split_for_training(inspection, digests[:40]).get_split("val")}
    assert len(held_out) == 5 and held_out <= set(digests[40:])


def test_neighbours_of_trained_frames_are_not_held_out(tmp_path):
    frames = {f"frame{i}": (render_traffic(i), CAR_ROW) for i in range(60)}
    inspection = inspect(
        [write_dataset(tmp_path, frames | {f"photo{i}": (create_scene(i + 1), CAR_ROW) for i in range(10)})]
    )
    trained_digests = [s.digest for s in inspection.dataset.samples if s.path.stem in list(frames)[::2]]
    held_out = [sample.path.stem for sample in split_for_training(inspection, trained_digests).get_split("val")]
    assert held_out and all(name.startswith("photo") for name in held_out)


def test_merged_dataset_that_lacks_a_class_is_reported(tmp_path):
    old = write_dataset(tmp_path / "old", {str(i): (create_scene(i), CAR_ROW) for i in range(3)})
    (old / "classes.txt").write_text("Car")
    new = write_dataset(tmp_path / "new", {str(i): (create_scene(i), CAR_ROW + BUS_ROW) for i in range(3, 6)})
    relabelled = write_dataset(
        tmp_path / "relabelled", {str(i): (create_scene(i), CAR_ROW + BUS_ROW) for i in range(3)}
    )

    def find_missing_classes(*paths, **renames):
        return [p for p in inspect(paths, None, renames).dataset.problems if p.kind == "class_not_labelled"]

    (problem,) = find_missing_classes(old, new)
    assert problem.file == str(old) and "has no class bus," in problem.message
    assert not (
        find_missing_classes(old, relabelled)
        or find_missing_classes(old, new, bus="car")
        or find_missing_classes(old, new, bus=None)
    )
