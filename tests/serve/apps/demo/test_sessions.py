import os
import shutil
import threading
from dataclasses import replace

import pytest
from av import VideoFrame
from commands import read_jsonl, wait_until
from media import BOX, create_image, write_video

from serve import LowsightError
from serve.apps.demo import run as run_module
from serve.apps.demo import sessions as sessions_module
from serve.apps.demo import views
from serve.apps.demo.config import DemoConfig
from serve.apps.demo.request import RunOptions
from serve.apps.demo.sessions import Session, SessionManager
from serve.apps.demo.timeline import MAX_BINS, Timeline
from serve.apps.demo.webcam import WEBCAM
from serve.media.sources import find_sources
from serve.media.video import recording
from serve.runtimes.loading import LoadedModel
from train.environment import get_weights_url


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    options = {"options": {"preset": "ultrafast"}, "container_options": {"movflags": "faststart"}}
    clip = write_video(tmp_path_factory.mktemp("clip") / "a.mp4", count=1500, **options)
    return find_sources([str(clip)])[0]


@pytest.fixture(scope="module")
def config(blob_model):
    return DemoConfig([(blob_model, LoadedModel.from_directory(blob_model))] * 2, [], {"none": lambda rgb, _: rgb})


@pytest.fixture
def sessions(tmp_path):
    directory = tmp_path / "demo"
    directory.mkdir()
    manager = SessionManager(directory)
    yield manager
    manager.close_all()
    assert not list(directory.glob("run-*"))


def wait_for_state(run, state):
    wait_until(lambda: run.state in (state, "failed"))
    assert run.state != "failed", run.message
    return run


def feed_frames(run, frame_count):
    for index in range(run.progress.frame_count, run.progress.frame_count + frame_count):
        run.webcam.put_frame(VideoFrame.from_ndarray(create_image(), format="rgb24"))
        wait_until(lambda index=index: run.progress.frame_count > index)


def test_repeated_runs_leak_no_threads_or_files(sessions, config, source):
    threads = threading.active_count()
    for cycle in range(10):
        run = wait_for_state(sessions.start_run("a", config.build_settings(RunOptions()), source), "running")
        if cycle % 2:
            sessions.stop_run("a", run.id)
            wait_for_state(run, "stopped")
    wait_until(lambda: list(run.directory.parent.iterdir()) == [run.directory] and threading.active_count() <= threads)


def test_runs_start_in_fifo_order_and_only_their_session_can_stop_them(sessions, config, monkeypatch):
    monkeypatch.setattr(sessions_module, "MAX_QUEUED_RUNS", 2)
    runs = {name: sessions.start_run(name, config.build_settings(RunOptions()), WEBCAM) for name in "abcd"}
    assert [sessions.touch_session(name).queue_position for name in runs] == [0, 0, 1, 2]
    with pytest.raises(LowsightError, match="waiting already"):
        sessions.start_run("e", config.build_settings(RunOptions()), WEBCAM)
    sessions.stop_run("a", runs["b"].id)
    sessions.stop_run("c", runs["c"].id)
    assert [run.state for run in runs.values()] == ["starting", "starting", "cancelled", "waiting"]
    sessions.stop_run("a", runs["a"].id)
    assert [runs[name].state for name in "bcd"] == ["starting", "cancelled", "starting"]


def test_closed_session_is_deleted_but_reloaded_or_idle_one_keeps_results(sessions, config, monkeypatch):
    closed, reloaded = (sessions.start_run(name, config.build_settings(RunOptions()), WEBCAM) for name in "ab")
    for name, run in (("a", closed), ("b", reloaded)):
        feed_frames(run, 1)
        sessions.mark_closed(name)
    sessions.touch_session("b")
    monkeypatch.setattr(sessions_module, "RELOAD_TIMEOUT_SECONDS", 0)
    sessions.run_cleanup()
    wait_until(lambda: not closed.directory.exists())
    assert reloaded.state == "running"
    monkeypatch.setattr(sessions_module, "POLL_TIMEOUT_SECONDS", 0)
    sessions.run_cleanup()
    wait_for_state(reloaded, "stopped")
    assert "disconnected" in reloaded.message and reloaded.archive.exists()


def test_oldest_files_are_deleted_first_with_a_notice(sessions, config, monkeypatch):
    run = sessions.start_run("a", config.build_settings(RunOptions()), WEBCAM)
    (upload := run.directory.parent / "upload").mkdir()
    (upload / "big.mp4").write_bytes(bytes(2_000_000))
    feed_frames(run, 1)
    monkeypatch.setattr(sessions_module, "MAX_STORAGE_BYTES", 1_000_000)
    sessions.run_cleanup()
    assert not upload.exists() and run.state == "running"
    monkeypatch.setattr(sessions_module, "MAX_STORAGE_BYTES", -1)
    sessions.run_cleanup()
    assert "deleted to free disk space" in sessions.touch_session("a").notice


def test_interrupted_upload_is_deleted(sessions, tmp_path):
    (leftover := tmp_path / "demo/tmp1234").write_bytes(b"half a video")
    os.utime(leftover, (0, 0))
    sessions.run_cleanup()
    assert not leftover.exists()


def test_stopping_a_video_on_a_web_server_keeps_its_results(sessions, config, source, weights_server_directory):
    shutil.copy(source.location, weights_server_directory / "long.mp4")
    (remote,) = find_sources([f"{get_weights_url()}/long.mp4"])
    run = wait_for_state(sessions.start_run("a", config.build_settings(RunOptions()), remote), "running")
    run.stop()
    wait_for_state(run, "stopped")
    assert run.progress.frame_count < 1500 and "partial" not in run.results[0].videos[0].name


def test_stopping_runs_count_towards_thread_limit(sessions, config, source):
    opened = threading.Event()
    runs = [
        sessions.start_run("a", config.build_settings(RunOptions()), source, lambda _: opened.wait(60))
        for _ in range(6)
    ]
    states = [run.state for run in runs]
    opened.set()
    assert states == ["stopping"] * 4 + ["cancelled", "waiting"]
    wait_for_state(runs[-1], "running")


def test_live_run_times_out_without_frames(sessions, config, monkeypatch):
    monkeypatch.setattr(run_module, "MAX_LIVE_MINUTES", 0.001)
    run = wait_for_state(sessions.start_run("a", config.build_settings(RunOptions()), WEBCAM), "stopped")
    assert "A live run lasts" in run.message


def test_a_live_run_is_one_recording_and_every_event_is_shown(sessions, config, monkeypatch):
    monkeypatch.setattr(recording, "SEGMENT_SECONDS", 0.001)
    run = sessions.start_run("a", config.build_settings(RunOptions()), WEBCAM)
    feed_frames(run, 10)
    run.stop()
    wait_for_state(run, "stopped")
    first = run.results[0]
    assert len(first.videos) == 1
    run.results = [replace(first, events=first.events[:1] * 87)]
    assert views.render_panel(config, Session(run), "")["fragments"]["events"].count("<button") == 87


def test_boxes_are_in_source_pixels_when_frames_are_degraded(sessions, config, tmp_path):
    (source,) = find_sources([str(write_video(tmp_path / "big.mp4", size_wh=(1280, 720), count=2))])
    run = wait_for_state(
        sessions.start_run("a", config.build_settings(RunOptions(condition="none", severity=0.5)), source), "done"
    )
    line = read_jsonl(run.results[0].directory / "detections.jsonl")[0]
    assert line["detections"][0]["xyxy"] == pytest.approx(BOX, abs=5)


def test_two_models_share_their_classes_and_can_be_filtered_by_either_spelling(config):
    path, model = config.models[0]
    cards = [model.card.model_copy(update={"names": names}) for names in (["person", "bus", "car"], ["Car", "fish"])]
    both = DemoConfig([(path, LoadedModel(card, model.runtime)) for card in cards], [], {})
    settings = both.build_settings(RunOptions(classes=["car"]))
    assert [ids.tolist() for ids in settings.shared_ids] == [[0, 1, 2], [2, 3]]

    assert [detections.class_ids.tolist() for _, detections in settings.detect_image(create_image())] == [[], [2]]


def test_only_the_streams_named_at_launch_can_be_opened():
    streams = find_sources(["rtsp://admin:pw@127.0.0.1/gate"])
    assert DemoConfig([], [], {}, streams).get_stream("rtsp://127.0.0.1/gate") is streams[0]
    with pytest.raises(LowsightError, match="started with"):
        DemoConfig([], [], {}, streams).get_stream("rtsp://127.0.0.1/yard")
    with pytest.raises(LowsightError, match="stream's URL"):
        DemoConfig([], [], {}, any_stream=True).get_stream(__file__)


def test_timeline_is_bounded_and_keeps_a_one_frame_peak():
    timeline = Timeline()
    for frame in range(20_000):
        timeline.add_frame(frame / 25, [3, 3] if frame == 10_000 else [])
    assert len(timeline.bins) <= MAX_BINS
    assert [(i, counts) for i, counts in enumerate(timeline.bins) if counts] == [(400 // timeline.bin_seconds, {3: 2})]


@pytest.mark.parametrize(("follows_outage", "bins_with_objects"), [(False, 11), (True, 2)])
def test_objects_stay_in_view_between_frames_but_not_across_an_outage(follows_outage, bins_with_objects):
    timeline = Timeline()
    timeline.add_frame(0, [1])
    timeline.add_frame(1, [1], follows_outage)
    assert sum(map(bool, timeline.bins)) == bins_with_objects
