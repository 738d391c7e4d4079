"""A search on two real Ray nodes, which listen on loopback and contact nothing else."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from secrets import token_hex

import psutil
import pytest
import ray_nodes
from commands import build_command, find_free_port, wait_until
from media import create_image
from PIL import Image
from visits import assert_event_times, read_result_files, write_visits

from pipeline.search import search
from serve import LowsightError
from serve.apps.search.checkpoints import CHECKPOINT_DIRECTORY

VISITS = [(start, start + 4) for start in range(13, 470, 15)]


def list_process_tree(pid):
    with suppress(psutil.NoSuchProcess):
        return [root := psutil.Process(pid), *root.children(recursive=True)]
    return []


def kill_process_tree(pid):
    for member in list_process_tree(pid):
        with suppress(psutil.NoSuchProcess):
            member.kill()


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """The address, the second node's process id, and the directory that holds each node's cache."""
    (home := tmp_path / "nodes").mkdir()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as sockets:  # A socket's path must be short.
        for name, value in {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token_hex(), "RAY_TMPDIR": sockets}.items():
            monkeypatch.setenv(name, value)
        command = [sys.executable, ray_nodes.__file__]
        environment = os.environ | {"HOME": str(home)}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, cwd=home) as nodes:
            try:
                yield *json.loads(nodes.stdout.readline()), home
            finally:
                kill_process_tree(nodes.pid)


def test_two_nodes_give_one_machines_results_although_one_dies(blob_model, tmp_path, cluster):
    (address, second, home) = cluster
    output_directory = tmp_path / "out"
    (footage := tmp_path / "footage").mkdir()
    write_visits(footage / "night.mp4", 480, VISITS, rate=5)
    Image.fromarray(create_image()).save(footage / "a.png")
    (footage / "broken.jpg").write_text("not an image")
    with pytest.raises(LowsightError) as local_error:
        search(blob_model, footage, tmp_path / "alone")
    assert_event_times(local_error.value.result.events[1:], VISITS)

    def has_model(node):
        return any((home / node).glob("cluster/*/model/model.json"))

    def is_busy():
        with suppress(psutil.Error):
            return any("ray::search_task" in "".join(worker.cmdline()) for worker in list_process_tree(second))

    command = build_command("search", blob_model, footage, "--cluster", address, "--out", output_directory)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        try:
            wait_until(lambda: job.poll() is not None or (has_model("second") and is_busy()), 300)
            assert job.poll() is None, job.stderr.read()
            listening = [
                connection
                for member in list_process_tree(second)
                for connection in member.net_connections()
                if not connection.raddr
            ]
            kill_process_tree(second)
            assert not (output_directory / CHECKPOINT_DIRECTORY / "3.json").exists()
            stderr = job.communicate(timeout=600)[1]
        finally:
            job.kill()
    assert "2 cores of 2 nodes" in stderr and "Traceback" not in stderr and has_model("head")
    assert job.returncode == 1 and "1 of 3 sources" in stderr and str(footage / "broken.jpg") in stderr
    assert read_result_files(output_directory) == read_result_files(tmp_path / "alone")
    assert {connection.laddr.ip.removeprefix("::ffff:") for connection in listening} == {"127.0.0.1"}


@pytest.mark.parametrize(("address", "reason"), [("head", "not an address"), ("127.0.0.1:{}", "No cluster answers")])
def test_a_wrong_address_is_reported_at_once(blob_model, tmp_path, address, reason):
    Image.fromarray(create_image()).save(tmp_path / "a.png")
    with pytest.raises(LowsightError, match=reason):
        search(blob_model, tmp_path / "a.png", tmp_path / "out", cluster=address.format(find_free_port()))
    assert not (tmp_path / "out").exists()
