"""Clips from a camera's packets: their time span, codec and playback."""

import csv
import json
import threading
import time
from contextlib import closing

import av
import numpy as np
import pytest
from media import create_scene, decode_video, write_video
from visits import write_visits

from pipeline.watch import watch
from serve.apps.watch.config import RetainConfig
from serve.apps.watch.storage import files as files_module
from serve.apps.watch.storage.clips import CameraClipRecorder
from serve.apps.watch.storage.database import Database
from serve.apps.watch.storage.files import FileStore

CODEC_OPTIONS = {"libx264": {"sc_threshold": "0"}, "libx265": {"x265-params": "log-level=none:scenecut=0:open-gop=0"}}


@pytest.fixture
def files(tmp_path):
    with closing(Database(tmp_path)) as database, closing(FileStore(tmp_path, database, RetainConfig())) as files:
        yield files


def write_ramp(path, codec="libx264", pix_fmt="yuv420p", count=60, size_wh=(64, 64)):
    """Write a video at 5 frames a second whose grey level is 4 times the frame index."""

    def render_frame(index):
        return np.full((size_wh[1], size_wh[0], 3), 4 * index, np.uint8)

    options = {"g": "5"} | CODEC_OPTIONS.get(codec, {})
    return write_video(path, codec, pix_fmt, size_wh, 5, count, options=options, get_frame=render_frame)


def add_packets(recorder, path):
    with av.open(path) as container:
        for packet in container.demux():
            recorder.add_packet(packet)


def create_file_recorder(files, path):
    recorder = CameraClipRecorder(files)
    recorder.is_live = False
    add_packets(recorder, path)
    return recorder


def get_codec(path):
    with av.open(path) as container:
        context = container.streams.video[0].codec_context
        return container.format.name.split(",")[0], context.name, context.pix_fmt


@pytest.mark.parametrize("suffix", ["mp4", "ts", "mkv"])
def test_h264_is_copied_with_pre_roll_and_shared_by_overlapping_events(tmp_path, files, suffix):
    source = write_ramp(tmp_path / f"in.{suffix}")
    recorder = create_file_recorder(files, source)
    clip = recorder.record("clips/a.mp4", 8.5, 8.5)
    assert recorder.record("clips/b.mp4", 9, 9) is clip
    recorder.advance()
    files.close()
    actual, expected = ([rgb for _, rgb in decode_video(path)] for path in (tmp_path / clip.name, source))
    assert np.array_equal(actual, expected[25:])
    assert files.data_loss.get_totals() == []


@pytest.mark.parametrize(
    ("codec", "pix_fmt", "suffix"),
    [
        ("libx265", "yuv420p", "ts"),
        ("libx264", "yuv422p10le", "mp4"),
        ("mjpeg", "yuvj422p", "avi"),
        ("mpeg4", "yuv420p", "avi"),
        ("rawvideo", "yuyv422", "nut"),
        ("rawvideo", "bgr24", "avi"),
        ("libvpx", "yuv420p", "webm"),
        ("prores", "yuv422p10le", "mov"),
    ],
)
def test_other_codecs_are_transcoded_to_h264(tmp_path, files, codec, pix_fmt, suffix):
    recorder = create_file_recorder(files, write_ramp(tmp_path / f"in.{suffix}", codec, pix_fmt))
    path = tmp_path / recorder.record("clips/a.mp4", 8.5, 9).name
    start_time = recorder.open_clips[0].start_time
    recorder.advance()
    files.close()
    assert get_codec(path) == ("mov", "h264", "yuv420p")
    times, images = zip(*decode_video(path), strict=True)
    assert 4.5 <= start_time <= 5.5
    assert start_time + times[-1] == pytest.approx(11.8)
    assert [rgb.mean() for rgb in images] == pytest.approx(20 * (start_time + np.array(times)), abs=4)
    assert list(path.parent.iterdir()) == [path]
    assert files.data_loss.get_totals() == []


def test_transcoding_runs_on_another_thread_and_resumes_after_a_restart(tmp_path, files, monkeypatch):
    threads = []

    def fail_transcode(path):
        threads.append(threading.current_thread())
        raise OSError("No space left on device")

    recorder = create_file_recorder(files, write_ramp(tmp_path / "in.ts", "libx265"))
    path = tmp_path / recorder.record("clips/a.mp4", 8, 9).name
    with monkeypatch.context() as patch:
        patch.setattr(files_module, "transcode_for_browser", fail_transcode)
        recorder.advance()
        files.close()
    assert threads[0] is not threading.current_thread()
    assert get_codec(path)[1] == "hevc"
    assert files.data_loss.get_totals()[0]["cause"] == "transcode_failed"
    with closing(Database(tmp_path)) as database:
        FileStore(tmp_path, database, RetainConfig()).close()
        assert database.read("SELECT bytes FROM files")[0][0] == path.stat().st_size
    assert get_codec(path)[1] == "h264"


def test_transcodes_that_exceed_the_shutdown_timeout_stay_queued(tmp_path, files, monkeypatch):
    monkeypatch.setattr(files_module, "transcode_for_browser", lambda _: time.sleep(1))
    for index in range(5):
        files.create_file(f"clips/{index}.mp4").write_text("video")
        files.finish_clip(f"clips/{index}.mp4")
    files.close(timeout=0)
    with closing(Database(tmp_path)) as database:
        assert database.load_state("transcode/clips/4.mp4", False)


def test_a_timestamp_restart_keeps_the_timeline_of_the_frames(tmp_path, files):
    (tmp_path / "joined.ts").write_bytes(2 * write_ramp(tmp_path / "part.ts").read_bytes())
    recorder = create_file_recorder(files, tmp_path / "joined.ts")
    clip = recorder.record("clips/a.mp4", 18, 18)
    recorder.advance()
    assert clip.start_time == 15
    assert decode_video(tmp_path / clip.name)[0][1].mean() == pytest.approx(60, abs=3)


def test_a_clip_stays_open_while_its_object_is_undetected(tmp_path, files):
    recorder = create_file_recorder(files, write_ramp(tmp_path / "in.mp4"))
    clip = recorder.record("clips/a.mp4", 1, 1)
    for now, last_time in [(5.5, 1), (9, 9)]:
        clip.extend(1, last_time, now)
        recorder.advance(now)
    recorder.advance()
    assert len(decode_video(tmp_path / clip.name)) == 60


def test_polled_jpegs_form_one_clip_timed_by_arrival(tmp_path, files, monkeypatch):
    recorder = CameraClipRecorder(files)
    arrivals = 100 + np.arange(10) / 3
    for index, arrival in enumerate(arrivals):
        create_scene(index, (64, 64)).save(tmp_path / "poll.jpg")
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", arrival.item)
            add_packets(recorder, tmp_path / "poll.jpg")
        if index == 4:
            clip = recorder.record("clips/a.mp4", arrival, arrival)
    recorder.advance()
    files.close()
    assert [seconds for seconds, _ in decode_video(tmp_path / clip.name)] == pytest.approx(arrivals - 100, abs=0.01)


@pytest.mark.parametrize(
    ("rate", "interval", "retain", "expected_seconds"),
    [(1, (10, 16), {}, 5), (2, (5, 55), {}, 49.5), (2, (5, 55), {"clip_seconds": 20, "training_frames": False}, 20)],
)
def test_a_clip_shows_its_event_up_to_the_limit(tmp_path, blob_model, rate, interval, retain, expected_seconds):
    write_visits(tmp_path / "in.mp4", 70, [interval], keyframes=2, speed=2, rate=rate)
    config = {"model": str(blob_model), "status_port": 0, "retain": retain, "cameras": {"gate": {"url": "in.mp4"}}}
    (tmp_path / "cameras.yaml").write_text(json.dumps(config))
    watch(tmp_path / "cameras.yaml", tmp_path / "out")
    (row,) = csv.DictReader((tmp_path / "out/events.csv").read_text("utf-8-sig").splitlines())
    times = [seconds for seconds, rgb in decode_video(tmp_path / "out" / row["recording"]) if rgb.max() > 200]
    assert times[-1] - times[0] == pytest.approx(expected_seconds, abs=2)
    assert times[0] == pytest.approx(float(row["recording_time"]), abs=2)
    assert (tmp_path / "out/footage").exists() == retain.get("training_frames", True)


def test_chromium_plays_clips_of_h264_h265_and_mjpeg(tmp_path, files, require_executable):
    sync_api = pytest.importorskip("playwright.sync_api")
    for codec, pix_fmt in [("libx264", "yuv420p"), ("libx265", "yuv420p"), ("mjpeg", "yuvj420p")]:
        recorder = create_file_recorder(files, write_ramp(tmp_path / f"{codec}.mov", codec, pix_fmt))
        recorder.record(f"clips/{codec}.mp4", 8, 9)
        recorder.advance()
    files.close()
    page_path = tmp_path / "page.html"
    page_path.write_text(
        "".join(f'<video muted autoplay src="{p.as_uri()}#t=6"></video>' for p in tmp_path.glob("clips/*"))
    )
    with sync_api.sync_playwright() as playwright:
        arguments = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        page = playwright.chromium.launch(executable_path=require_executable("chromium"), args=arguments).new_page()
        page.goto(page_path.as_uri())
        videos = "[...document.querySelectorAll('video')]"
        page.wait_for_function(f"{videos}.every(video => video.ended || video.error)", timeout=120_000)
        states = page.evaluate(f"{videos}.map(video => [video.ended, video.videoWidth, Math.round(video.duration)])")
    assert states == [[True, 64, 7]] * 3
