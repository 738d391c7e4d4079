"""Each extra's commands, run from the installed wheel with no other extra's packages available."""

import shutil
import subprocess
import zipfile
from functools import cache

import pytest
from commands import find_free_port, is_listening, read_json, read_jsonl, wait_until
from installs import build_wheel, install_wheel
from media import write_video

pytestmark = pytest.mark.install

USER_TRAIN_SCRIPT = """
import export, lowsight, serve

assert lowsight.check("frames").images == 22
run = lowsight.train(data="frames", weights="start.pt", epochs=1, imgsz=192)
model = lowsight.export(run)
assert lowsight.evaluate(run, data="frames", degraded=False).map50 > 0.3
assert sum(len(found) for _, found in lowsight.Detector(model).video("fog.mp4")) > 100
assert export.mine and serve.mine
"""


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="session")
def get_bin_directory(wheel, tmp_path_factory):
    return cache(lambda extra: install_wheel(wheel, extra, tmp_path_factory.mktemp(f"venv-{extra}")))


@pytest.fixture
def run_installed(get_bin_directory, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)

    def run_installed(extra, program, *arguments, fails=False):
        result = subprocess.run(
            [get_bin_directory(extra) / program, *map(str, arguments)], capture_output=True, text=True
        )
        assert (result.returncode != 0) == fails and "Traceback" not in result.stderr, result.stderr
        return result.stderr

    return run_installed


def test_the_wheel_declares_its_types(wheel):
    typed_packages = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist() if name.endswith("py.typed")}
    assert typed_packages == {"lowsight", "pipeline", "train", "export", "serve"}


def test_the_base_install_detects_verifies_and_deploys(run_installed, quickstart, tmp_path):
    model = quickstart[0] / "model"
    video = quickstart[0] / "videos/fog.mp4"
    run_installed("", "lowsight", "detect", model, video)
    assert len(read_jsonl(tmp_path / "runs/detect-1/detections.jsonl")) == 100
    run_installed("", "lowsight", "verify", model)
    run_installed("", "lowsight", "deploy", model, "--target", "deepstream")
    run_installed("", "python", "-c", f"import lowsight; lowsight.Detector({str(model)!r})")


@pytest.mark.parametrize(
    ("extra", "arguments"),
    [
        ("train", "train --data data"),
        ("train", "export run"),
        ("track", "detect model videos --track"),
        ("demo", "demo model"),
    ],
)
def test_the_base_install_names_the_extra_that_a_command_needs(run_installed, quickstart, extra, arguments):
    arguments = [quickstart[0] / word if (quickstart[0] / word).exists() else word for word in arguments.split()]
    assert f'pip install ".[{extra}]"' in run_installed("", "lowsight", *arguments, fails=True)


def test_export_extra_quantizes_and_runs_checkpoints(run_installed, quickstart, tiny_dataset, tmp_path):
    options = "--precision", "int8", "--format", "openvino", "--data", tiny_dataset
    run_installed("export", "lowsight", "export", quickstart[0] / "run", *options)
    assert read_json(tmp_path / "runs/export-1/model.json")["precision"] == "int8"
    run_installed("export", "lowsight", "detect", quickstart[0] / "run", quickstart[0] / "run/parity-frames")
    run_installed("export", "python", "-c", "import pipeline.bench.benchmark")


def test_training_from_a_script_named_train_py(run_installed, quickstart, published_weights, tiny_dataset, tmp_path):
    shutil.copytree(tiny_dataset, tmp_path / "frames")
    shutil.copy(published_weights, tmp_path / "start.pt")
    shutil.copy(quickstart[0] / "videos/fog.mp4", tmp_path)
    (tmp_path / "train.py").write_text(USER_TRAIN_SCRIPT)
    for name in ("export", "serve", "pipeline"):
        (tmp_path / f"{name}.py").write_text("mine = True")
    run_installed("train", "python", "train.py")
    assert sorted(path.name for path in tmp_path.glob("runs/*")) == ["check-1", "evaluate-1", "export-1", "train-1"]


@pytest.mark.parametrize(("extra", "option"), [("track", "--track"), ("onnxruntime", "--runtime=onnxruntime")])
def test_options_of_detect(run_installed, blob_model, tmp_path, extra, option):
    run_installed(extra, "lowsight", "detect", blob_model, write_video(tmp_path / "a.mp4", count=10), option)
    assert len(read_jsonl(tmp_path / "runs/detect-1/detections.jsonl")) == 10


def test_tensorrt_extra_installs_polygraphy_and_pathfinder(run_installed):
    run_installed("tensorrt", "python", "-c", "import cuda.pathfinder, export.verification, polygraphy.backend.trt")


def test_watch_has_its_tracker_and_its_mqtt_client(run_installed):
    run_installed("watch", "python", "-c", "import paho.mqtt.client, serve.stages.tracking, serve.apps.watch.service")


def test_demo(run_installed, get_bin_directory, quickstart):
    command = [
        get_bin_directory("demo") / "lowsight",
        "demo",
        quickstart[0] / "model",
        "--port",
        str(port := find_free_port()),
    ]
    with subprocess.Popen(command) as server:
        try:
            wait_until(lambda: server.poll() is not None or is_listening(port), timeout=300)
            assert server.poll() is None
        finally:
            server.terminate()
