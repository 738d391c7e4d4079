import pytest
from datasets import CAR_ROW, write_tree

from serve.base.files import walk_files
from serve.media.sources import find_sources
from train.data.reading import read_dataset
from train.footage.sampling import find_footage

EVENT_FILES = ["snapshots/1.jpg", "clips/1.mp4"]
# The layouts of the first release.
OUTPUTS = {
    "search": [".lowsight-search/job.json", *EVENT_FILES],
    "watch": [".lowsight-watch", "events.db", "check/gate.jpg", "footage/gate/1.jpg", *EVENT_FILES],
    "copy-without-hidden-files": ["events.csv", "events.html", *EVENT_FILES],
    "detect": ["detections.jsonl", "gate.mp4", "images/1.jpg"],
    "interrupted-detect": ["detections.partial.jsonl", "gate.partial.mp4"],
    "train": ["config.yaml", "split.json", "parity-frames/0.png"],
    "interrupted-train": ["config.yaml", "footage/frames.json", "footage/images/1.jpg"],
    "export": ["verify.json", "reference/frames.npz", "openvino/model.xml"],
    "quickstart": ["model/model.json", "detections/detections.jsonl", "videos/fog.mp4", "data/images/1.jpg"],
    "check": ["report.html", "summary.json"],
    "evaluate": ["report.html", "metrics.json", "predictions.json"],
    "deploy": ["model.onnx", "labels.txt", "config.yml"],
}


def get_content(name):
    return '{"source": "gate.mp4"}' if name.endswith(".jsonl") else "names: [bus]"


@pytest.mark.parametrize("command", OUTPUTS)
def test_every_scan_excludes_nested_output(tmp_path, command, info_log):
    write_tree(tmp_path / "runs/1", {name: get_content(name) for name in OUTPUTS[command]})
    write_tree(tmp_path, {"a.jpg": None, "a.txt": CAR_ROW, "classes.txt": "car"})
    assert [path.name for path in walk_files(tmp_path)] == ["a.jpg", "a.txt", "classes.txt"]
    assert [source.name for source in find_sources([str(tmp_path)])] == ["a.jpg"]
    assert find_footage([tmp_path]) == [[tmp_path / "a.jpg"]]
    dataset = read_dataset(tmp_path)
    assert (dataset.names, dataset.problems) == (["car"], [])
    assert info_log.text.count(f"own output in {tmp_path / 'runs/1'}") == 1


def test_events_directory_as_root_excludes_only_rendered_images(tmp_path):
    write_tree(tmp_path, dict.fromkeys(OUTPUTS["watch"], ""))
    assert find_footage([tmp_path]) == [tmp_path / "clips/1.mp4", [tmp_path / "footage/gate/1.jpg"]]
    assert find_footage([tmp_path / "snapshots"]) == [[tmp_path / "snapshots/1.jpg"]]


def test_user_directories_with_output_names_are_read(tmp_path):
    names = ["site/config.yaml", "site/events.csv", "site/split.json", "site/clips/1.mp4", "site/snapshots/1.jpg"]
    write_tree(tmp_path, dict.fromkeys(names, ""))
    assert walk_files(tmp_path) == [tmp_path / name for name in names]


def test_detections_file_of_another_program_does_not_exclude_its_directory(tmp_path):
    write_tree(tmp_path, {"val/detections.jsonl": '{"image": "1.jpg"}', "val/images/1.jpg": None})
    assert find_footage([tmp_path]) == [[tmp_path / "val/images/1.jpg"]]


def test_nested_label_output_is_a_dataset_but_not_footage(tmp_path):
    files = {"tools/cvat-labels.json": "[]", "images/a.jpg": None, "labels/a.txt": CAR_ROW}
    write_tree(tmp_path / "batch-1", files)
    assert walk_files(tmp_path) == []
    assert [sample.path.name for sample in read_dataset(tmp_path).samples] == ["a.jpg"]
