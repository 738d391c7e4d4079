"""Run every Python example in the docs, in a directory that holds the files that the examples refer to."""

import ast
import json
import re
import shutil
from importlib import import_module
from pathlib import Path

import pytest
from commands import read_json
from installs import PROJECT
from media import BOX, create_image, write_video
from PIL import Image

import lowsight
from serve import runtimes, sinks, stages
from serve.apps.detect.job import run_detection
from train.data import reading

ARCHITECTURE_PAGE = PROJECT / "docs/architecture.md"


def extract_examples(page):
    return re.findall(r"^```(?:python|py)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


PAGES = [page for page in sorted([*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md")]) if extract_examples(page)]


@pytest.mark.parametrize("page", [page for page in PAGES if page != ARCHITECTURE_PAGE], ids=lambda page: page.name)
def test_page_examples_run_in_order(page, quickstart, published_weights, tiny_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOWSIGHT_CACHE", str(tmp_path / "cache"))
    Path("cache/weights").mkdir(parents=True)
    shutil.copy(published_weights, "cache/weights/yolov10n.pt")
    shutil.copytree(quickstart[0] / "model", "models/gate")
    for name in ("frames", "my-frames"):
        shutil.copytree(tiny_dataset, name)
    for name in ("gate.mp4", "night.mp4"):
        shutil.copy(quickstart[0] / "videos/night.mp4", name)
    for name in ("frame.jpg", "night.jpg"):
        Image.open(quickstart[0] / "run/parity-frames/0.png").save(name)
    shutil.copy(published_weights, "yolov10n.pt")

    # Both trainers run, but for one epoch at a small input size.
    train = lowsight.train
    overrides = {"epochs": 1, "imgsz": 192}
    monkeypatch.setattr(lowsight, "train", lambda *data, **options: train(*data, **options | overrides))
    stock_overrides = {"epochs": 1, "imgsz": 64, "amp": False, "plots": False, "project": str(tmp_path)}
    stock_train = import_module("ultralytics").YOLO.train
    monkeypatch.setattr(
        "ultralytics.YOLO.train", lambda model, **options: stock_train(model, **options | stock_overrides)
    )

    namespace = {}
    for example_number, code in enumerate(extract_examples(page), 1):
        exec(compile(code, f"{page.name}, example {example_number}", "exec"), namespace)


def test_architecture_extension_examples_work_together(blob_model, tmp_path, add_module, monkeypatch):
    for code in extract_examples(ARCHITECTURE_PAGE):
        # The first line of each example is a comment with its module's path.
        path = Path(code.partition("\n")[0].removeprefix("# "))
        add_module(import_module(".".join(path.parent.parts)), path.stem, code)
    # The page's table gives the entry that each registry needs.
    table_cells = re.findall(r"\| `(\".*?)` in `(\w+)`", ARCHITECTURE_PAGE.read_text("utf-8"))
    entries = {registry: entry for entry, registry in table_cells}
    format_name = ast.literal_eval(entries["LabelFormat"])
    runtime_entry = eval("{" + entries["RUNTIMES"] + "}", vars(runtimes))
    stage_entry = ast.literal_eval("{" + entries["STAGES"] + "}")
    monkeypatch.setitem(reading.READERS, format_name, import_module(f"train.data.formats.{format_name}"))
    monkeypatch.setitem(runtimes.RUNTIMES, *runtime_entry.popitem())
    monkeypatch.setitem(stages.STAGES, *stage_entry.popitem())
    monkeypatch.setattr(sinks, "SINKS", [*sinks.SINKS, ast.literal_eval(entries["SINKS"])])

    dataset_directory = tmp_path / "data"
    dataset_directory.mkdir()
    Image.fromarray(create_image()).save(dataset_directory / "a.png")
    (dataset_directory / "a.boxes").write_text(json.dumps([["lamp", BOX]]))
    assert reading.read_dataset(dataset_directory).samples[0].xyxy.tolist() == [list(BOX)]

    detector = lowsight.Detector(blob_model, runtime="reference")
    clip = write_video(tmp_path / "a.mp4", count=2)
    for min_height, expected_counts in ((10, {"lamp": 2}), (170, {})):
        output_directory = tmp_path / str(min_height)
        run_detection(detector, [str(clip)], output_directory, min_height=min_height)
        assert read_json(output_directory / "counts.json") == expected_counts
