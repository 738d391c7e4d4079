"""Resuming a search, and its handling of invalid input files and output directories."""

import os
import shutil
import signal
import subprocess

import pytest
from commands import build_command, run_lowsight, wait_until
from media import create_image
from PIL import Image
from visits import assert_event_times, read_result_files, write_visits

from pipeline.search import search
from serve import LowsightError
from serve.apps.search.checkpoints import CHECKPOINT_DIRECTORY
from serve.apps.search.workers import LocalWorkers
from serve.events.table import read_events

VISITS = [(start, start + 4) for start in range(13, 400, 15)]


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    return write_visits(tmp_path_factory.mktemp("night") / "night.mp4", 400, VISITS, rate=5)


@pytest.fixture
def short_video(tmp_path):
    (tmp_path / "footage").mkdir()
    return write_visits(tmp_path / "footage/gate.mp4", 8, [(2, 5)], 2)


@pytest.fixture
def searched_tasks(monkeypatch):
    """The segments and images that are searched in this process."""
    tasks = []
    original = LocalWorkers.search
    monkeypatch.setattr(LocalWorkers, "search", lambda self, work: tasks.append(work) or original(self, work))
    return tasks


def test_a_search_that_is_stopped_and_killed_continues_to_the_same_results(
    blob_model, long_video, tmp_path, searched_tasks
):
    assert_event_times(search(blob_model, long_video, tmp_path / "whole").events, VISITS)
    output_directory = tmp_path / "last night"
    segment_count = len(searched_tasks)

    def count_stored():
        return len(list(output_directory.glob(f"{CHECKPOINT_DIRECTORY}/1/[0-9]*.json")))

    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        before = count_stored()
        with subprocess.Popen(
            build_command("search", blob_model, long_video, "--out", output_directory), stderr=subprocess.PIPE
        ) as job:
            wait_until(lambda before=before: count_stored() > before, 200)
            job.send_signal(signal_number)
            stderr = job.communicate()[1].decode()
        assert job.returncode and "Traceback" not in stderr
        assert f"Run it again with --out '{output_directory}'" in stderr or signal_number == signal.SIGKILL
    stored = count_stored()
    searched_tasks.clear()
    search(blob_model, long_video, output_directory)
    assert len(searched_tasks) == segment_count - stored and read_result_files(output_directory) == read_result_files(
        tmp_path / "whole"
    )


def test_new_files_are_added_and_finished_ones_are_not_read_again(blob_model, short_video, tmp_path, searched_tasks):
    search(blob_model, short_video.parent, tmp_path / "out")
    shutil.copy(short_video, short_video.with_name("door.mp4"))
    events = search(blob_model, short_video.parent, tmp_path / "out", classes=["LAMP"]).events
    assert [event.source for event in events] == ["door.mp4", "gate.mp4"] and len(searched_tasks) == 2
    assert len({event.recording for event in events}) == len({event.snapshot for event in events}) == 2


def test_other_settings_and_changed_files_are_refused(blob_model, short_video, tmp_path):
    search(blob_model, short_video, output_directory := tmp_path / "out")
    before = read_result_files(output_directory)
    other = shutil.copy(short_video, tmp_path / "other.mp4")
    with pytest.raises(LowsightError, match=r"other settings: conf \(not set\)"):
        search(blob_model, short_video, output_directory, conf=0.9)
    card = shutil.copytree(blob_model, tmp_path / "model") / "model.json"
    card.write_text(card.read_text().replace("0.7", "0.8"))
    with pytest.raises(LowsightError, match="other settings: model"):
        search(card.parent, short_video, output_directory)
    with pytest.raises(LowsightError, match=r"gate\.mp4, which is not among the footage"):
        search(blob_model, other, output_directory)
    write_visits(short_video, 8, [(1, 4)], 2)
    with pytest.raises(LowsightError, match=r"gate\.mp4, which has changed"):
        search(blob_model, short_video, output_directory)
    with pytest.raises(LowsightError, match="holds no search to continue"):
        search(blob_model, short_video, short_video.parent)
    assert read_result_files(output_directory) == before


def test_damaged_files_do_not_lose_the_others_and_can_be_replaced(blob_model, short_video, tmp_path):
    (broken := short_video.with_name("broken.mp4")).write_bytes(short_video.read_bytes()[:500])
    whole = write_visits(short_video.with_name("cut.mkv"), 40, [(2, 5), (35, 38)], 2).read_bytes()
    short_video.with_name("cut.mkv").write_bytes(whole[: len(whole) // 2])
    Image.fromarray(create_image()).save(short_video.with_name("still.png"))
    Image.fromarray(create_image(box=(0, 0, 0, 0))).save(short_video.with_name("empty.png"))
    stderr = run_lowsight(
        "search", blob_model, short_video.parent, "--out", tmp_path / "out", expect_failure=True
    ).stderr
    assert "1 of 5 sources could not be read" in stderr and "broken.mp4" in stderr and "cut.mkv is truncated" in stderr
    assert [event.source for event in read_events(tmp_path / "out")] == ["cut.mkv", "gate.mp4", "still.png"]
    shutil.copy(short_video, broken)
    assert len(search(blob_model, short_video.parent, tmp_path / "out").events) == 4


def test_results_inside_the_footage_are_not_searched(blob_model, short_video):
    first = search(blob_model, short_video.parent, short_video.parent / "found").events
    assert search(blob_model, short_video.parent, short_video.parent / "found").events == first
    assert search(blob_model, short_video.parent, short_video.parent / "found again").events == first
    assert search(blob_model, short_video.parent / "found/clips", short_video.parent / "of the clips").events


def test_what_is_not_a_recording_is_refused(blob_model, tmp_path):
    os.mkfifo(tmp_path / "pipe.ts")
    for footage, reason in (("0", "use `watch`"), (tmp_path / "pipe.ts", "pipe"), ([], "no footage")):
        with pytest.raises(LowsightError, match=reason):
            search(blob_model, footage, tmp_path / "out")
    assert not (tmp_path / "out").exists()
