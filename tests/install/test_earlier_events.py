"""The `watch` and `search` directories of 9c650f3 still open completely. That commit's code writes them here."""

import csv
import os
import subprocess
import sys

import pytest
from installs import PROJECT
from visits import read_result_files, write_visits

from pipeline.search import search
from pipeline.watch import watch

RELEASE = "9c650f3"
WRITE_AS_RELEASED = """
import sys
import av

open_container = av.open  # PyAV 19 has no `metadata_errors`.
av.open = lambda *arguments, metadata_errors=None, **options: open_container(*arguments, **options)

from pipeline.search import search
from pipeline.watch import watch
import serve.watch.rules.places  # Only the release has this module.

search(sys.argv[1], "gate.mp4", "search")
watch("cameras.yaml", "watch")
"""


@pytest.fixture(scope="module")
def directory(blob_model, tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=PROJECT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy lacks the history that holds {RELEASE}")
    code_directory = tmp_path_factory.mktemp("release")
    directory = tmp_path_factory.mktemp("stored")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=code_directory, check=True)
    write_visits(directory / "gate.mp4", 6, [(1, 5)], 2, speed=25, rate=5)
    camera = "{url: gate.mp4, lines: {a: {from: [0.5, 1], to: [0.5, 0]}}, zones: {b: {polygon: [[0,0], [1,1], [0,1]]}}}"
    (directory / "cameras.yaml").write_text(f"{{model: {blob_model}, status_port: 0, cameras: {{gate: {camera}}}}}")
    environment = os.environ | {"PYTHONPATH": str(code_directory)}
    subprocess.run([sys.executable, "-c", WRITE_AS_RELEASED, blob_model], cwd=directory, env=environment, check=True)
    return directory


def test_a_search_continues_with_the_same_table_snapshots_and_clips(blob_model, directory):
    before = read_result_files(directory / "search")
    assert len(search(blob_model, directory / "gate.mp4", directory / "search").events) == 1
    after = read_result_files(directory / "search")
    assert after.keys() == before.keys()
    assert [path.name for path in before if before[path] != after[path]] == ["events.html"]


def test_watch_keeps_its_rows_and_files_and_adds_to_them(directory):
    def read_rows():
        with (directory / "watch/events.csv").open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    before = read_rows()
    watch(directory / "cameras.yaml", directory / "watch")
    after = read_rows()
    assert sorted(row["kind"] for row in before) == ["cross", "stay"]
    assert after[:2] == before
    assert len(after) == 4
    page = (directory / "watch/events.html").read_text()
    for row in after:
        assert row["snapshot"] in page
        assert (directory / "watch" / row["snapshot"]).exists()
        assert (directory / "watch" / row["recording"]).exists()
