"""Help, usage errors and default output directories of the command line."""

import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pipeline.__main__ import COMMANDS, main
from pipeline.outputs import open_output_directory
from serve.base.console import log

STREAM = "rtsp://user:secret@127.0.0.1/x"


@pytest.fixture
def run_cli(monkeypatch, capsys, tmp_path):
    """Return a function that runs a command in this process, and returns its exit status and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(log, name, getattr(log, name))

    def run_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["lowsight", *map(str, arguments)])
        try:
            status = main() or 0
        except SystemExit as error:
            status = error.code
        return status, "".join(capsys.readouterr())

    yield run_main
    log.setLevel(0)


def test_version(run_cli):
    status, output = run_cli("--version")
    assert status == 0 and re.fullmatch(r"lowsight \d+\.\d+\S*\n", output)


@pytest.mark.parametrize("arguments", [[], ["-h"]])
def test_help_lists_every_command_with_an_untruncated_summary(run_cli, arguments):
    status, output = run_cli(*arguments)
    summaries = dict(re.findall(r"^  (\w+) +(.*)", output.partition("Commands:")[2], re.MULTILINE))
    assert status == 0 and summaries.keys() == COMMANDS.keys()
    assert not [summary for summary in summaries.values() if summary.endswith("...")]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(run_cli, name):
    status, output = run_cli(name, "-h")
    assert status == 0 and f"{name} [OPTIONS]" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --resume", "no run to resume"),
        ("train --data {data}", "pass its path"),
        ("train --data {data} --imgsz 300 --epochs 0", "try 320"),
        ("train --data {data} --recipe best", "Choose from: default"),
        ("train --data {data} --config none.yaml", "none.yaml: No such file"),
        ("check nowhere", "no dataset at"),
        ("export {data}/data.yaml", "not a PyTorch checkpoint"),
        ("export a.pt --imgsz big", "384x640"),
        ("detect {model} nothing.mp4", "no file or"),
        ("detect {model} {data} --conf 25", "from 0 to 1"),
        ("detect {data} {data}", "has no model.json"),
        ("detect {model} {data} --class cat", "Choose from: lamp"),
    ],
)
def test_user_error_prints_one_message_and_writes_nothing(
    run_cli, arguments, message, tiny_dataset, blob_model, tmp_path
):
    status, output = run_cli(*arguments.format(data=tiny_dataset, model=blob_model).split(), "--out", "out")
    assert status and message in output and output.count("Error") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("detect night.mp4 {model}", "lowsight detect MODEL FOOTAGE"),
        ("evaluate {model} --data old --data=new", "takes only one --data"),
        (f"detect {STREAM} {{model}}", "lowsight detect MODEL FOOTAGE"),
        (f"detect {{model}} night.mp4 --out {STREAM}", "--out must be an output directory"),
        (f"detect {{model}} night.mp4 --conf={STREAM}", "--conf"),
        (f"detect {{model}} night.mp4 --class {STREAM}", "Choose from: lamp"),
        (f"demo {STREAM}", "given as the model"),
        (f"verify {STREAM}", "given as the model"),
        (f"export {{model}} {STREAM}", "unexpected extra argument"),
        (f"check {STREAM}", "not from an address"),
        (STREAM, "No such command"),
        ("train frames", "unexpected extra argument"),
        ("evaluate {model} frames", "--data"),
        ("check --data frames", "No such option"),
    ],
)
def test_misplaced_argument_is_explained_without_showing_a_password(run_cli, blob_model, tmp_path, arguments, advice):
    (tmp_path / "night.mp4").touch()
    status, output = run_cli(*arguments.format(model=blob_model).split())
    assert status and advice in output and "secret" not in output
    assert [path.name for path in tmp_path.iterdir()] == ["night.mp4"]


def test_without_out_each_command_gets_the_next_number(run_cli, blob_model):
    Path("runs/deploy-9").mkdir(parents=True)
    for number in (10, 11):
        status, output = run_cli("deploy", blob_model, "--target", "triton")
        assert status == 0 and f"runs/deploy-{number}" in output
        assert Path(f"runs/deploy-{number}/lowsight/config.pbtxt").exists()


def test_concurrent_commands_get_different_directories(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def create_output(_):
        with open_output_directory(None, "detect") as directory:
            (directory / "result").touch(exist_ok=False)
            return directory

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(create_output, range(40)))) == 40
