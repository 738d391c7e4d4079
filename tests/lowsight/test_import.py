"""`import lowsight`, alone and with user modules that shadow its packages."""

import re
import subprocess
import sys

import pytest
from installs import PROJECT

import lowsight
import serve
from train import losses

PACKAGES = ("train", "export", "serve", "pipeline")
USE_LOWSIGHT = """
import numpy
assert callable(lowsight.train) and callable(lowsight.export)
found = lowsight.Detector(sys.argv[1])(numpy.zeros((64, 64, 3), numpy.uint8))
assert isinstance(found, lowsight.Detections) and "torch" not in sys.modules
try:
    lowsight.export("nowhere")
except lowsight.LowsightError:
    print("caught")
"""


def run_python(directory, *arguments):
    result = subprocess.run([sys.executable, *map(str, arguments)], cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_importing_loads_nothing_else(tmp_path):
    code = "import sys, lowsight; print(*{'numpy', 'pipeline', 'serve', 'train'} & set(sys.modules))"
    assert run_python(tmp_path, "-c", code) == ""


def test_the_names_are_those_of_the_packages():
    assert lowsight.SmoothCIoULoss is losses.SmoothCIoULoss and lowsight.LowsightError is serve.LowsightError
    assert all(getattr(lowsight, name).__doc__ for name in lowsight.__all__) and "train" in dir(lowsight)
    assert not hasattr(lowsight, "trian")


@pytest.mark.parametrize("name", PACKAGES)
def test_user_module_keeps_its_name_in_either_import_order(name, blob_model, tmp_path):
    (tmp_path / f"{name}.py").write_text("mine = True")
    user_code = f"import {name}; assert {name}.mine\n"
    lowsight_code = f"import lowsight, sys\n{USE_LOWSIGHT}"
    for code in (user_code + lowsight_code + user_code, lowsight_code + user_code):
        assert run_python(tmp_path, "-c", code, blob_model) == "caught"


def test_beside_a_train_py_serve_and_lowsight_share_their_classes(blob_model, tmp_path):
    check = "import serve; assert isinstance(found, serve.Detections)"
    (tmp_path / "train.py").write_text(f"import lowsight, sys\n{USE_LOWSIGHT}{check}")
    assert run_python(tmp_path, "train.py", blob_model) == "caught"


def test_shadowed_pipeline_loads_other_packages_once(tmp_path):
    (tmp_path / "pipeline.py").write_text("raise SystemExit('shadowed')")
    code = "import lowsight, sys, train.config; lowsight.train; print(*sys.modules)"
    assert [name for name in run_python(tmp_path, "-c", code).split() if name.endswith("train.config")] == [
        "train.config"
    ]


def test_spawned_worker_unpickles_classes_with_serve_shadowed(tmp_path):
    (tmp_path / "serve.py").write_text("raise SystemExit('shadowed')")
    code = """
import copy, lowsight, multiprocessing
with multiprocessing.get_context("spawn").Pool(1) as pool:
    print(type(pool.apply_async(copy.copy, [lowsight.Detections.empty()]).get(120)) is lowsight.Detections)
"""
    assert run_python(tmp_path, "-c", code) == "True"


def test_changing_to_a_directory_with_train_py_does_not_shadow(blob_model, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/train.py").write_text("raise SystemExit('shadowed')")
    code = f"import lowsight, os, sys; lowsight.Detections; os.chdir('project')\n{USE_LOWSIGHT}"
    assert run_python(tmp_path, "-c", code, blob_model) == "caught"


def test_no_dynamic_import_uses_a_shadowable_name():
    dynamic_import_pattern = re.compile(
        r'(import_module|resolve_name|load_template|Loader)\(\s*f?"(train|export|serve|pipeline)\b'
    )
    sources = [file for package in PACKAGES for file in (PROJECT / package).rglob("*.py")]
    assert (
        sources and [file for file in sources if dynamic_import_pattern.search(file.read_text(encoding="utf-8"))] == []
    )


def test_command_runs_with_all_four_packages_shadowed(tmp_path):
    for name in PACKAGES:
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    assert run_python(tmp_path, "-m", "lowsight", "--version") == f"lowsight {lowsight.__version__}"
