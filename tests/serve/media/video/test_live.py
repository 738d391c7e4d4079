"""Against a real RTSP and RTMP server on loopback."""

import shutil
import signal
import subprocess
import threading
import time
from contextlib import closing
from itertools import islice

import pytest
from camera import PASSWORD, Camera
from commands import build_command, find_free_port, read_jsonl, run_lowsight, wait_until
from media import BOX, create_image, decode_video, write_video
from tls import write_certificate

from serve import Detector
from serve.apps.detect.job import run_detection
from serve.base.errors import LowsightError
from serve.media.video import live, recording
from serve.media.video.address import parse_location
from serve.media.video.reader import VideoReader
from train.environment import get_weights_url


@pytest.fixture
def camera(tmp_path, require_executable):
    with closing(Camera(tmp_path, require_executable)) as camera:
        yield camera


def test_slow_consumer_drops_frames_and_close_joins_threads(camera, blob_model):
    camera.start()
    threads = threading.active_count()
    frames = []
    results = Detector(blob_model).video(camera.url)
    for frame, detections in islice(results, 15):
        frames.append(frame)
        assert detections.xyxy[0] == pytest.approx(BOX, abs=1.5)
        time.sleep(0.12)
    results.close()
    # The camera sent about three frames for each frame consumed.
    assert frames[-1].index > 30 and sum(frame.dropped for frame in frames) == frames[-1].index + 1 - len(frames)
    assert threading.active_count() == threads


def test_reconnection_at_new_resolution_starts_segment_and_logs_no_password(camera, blob_model, tmp_path):
    camera.start()
    out = tmp_path / "out"
    with subprocess.Popen(build_command("detect", blob_model, camera.url, "--out", out), stderr=subprocess.PIPE) as job:
        try:
            wait_until(lambda: list(out.glob("*00001.partial.mp4")))
            camera.close()
            camera.start((640, 360))
            wait_until(lambda: list(out.glob("*00002.partial.mp4")))
        finally:
            job.send_signal(signal.SIGINT)
        stderr = job.stderr.read().decode()
    assert job.returncode == 0 and "Reconnecting" in stderr and "is back" in stderr
    assert [decode_video(path)[0][1].shape[1] for path in sorted(out.glob("*.mp4"))] == [320, 640]
    lines = read_jsonl(out / "detections.jsonl")
    assert {"age", "dropped", "clock"} <= set(lines[0]) and lines[0]["source"] == f"rtsp://127.0.0.1:{camera.port}/gate"
    assert sorted({line["time"] for line in lines}) == [line["time"] for line in lines]
    assert PASSWORD not in stderr + "".join(path.name + path.read_text("latin-1") for path in out.iterdir())


def test_two_cameras_share_a_model_and_record_in_segments(camera, blob_model, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "SEGMENT_SECONDS", 0.5)
    camera.start(paths=("gate", "yard"))
    out = tmp_path / "out"
    run_detection(Detector(blob_model), [camera.url, camera.get_url("yard")], out, duration=4)
    lines = read_jsonl(out / "detections.jsonl")
    for path in ("gate", "yard"):
        segments = list(out.glob(f"*{path}-0*[0-9].mp4"))
        assert len(segments) > 1
        assert sum(len(decode_video(file)) for file in segments) == sum(line["source"].endswith(path) for line in lines)


def test_wrong_password_reports_401_without_the_password(camera, blob_model, tmp_path):
    camera.start()
    stderr = run_lowsight(
        "detect", blob_model, camera.url.replace("-pw", "-no"), "--out", tmp_path / "o", expect_failure=True
    ).stderr
    assert "401" in stderr and "s3cr3t" not in stderr and not list((tmp_path / "o").iterdir())


def test_file_on_a_web_server_is_read_whole(blob_model, weights_server_directory, tmp_path):
    clip = write_video(tmp_path / "a.mp4", count=40, container_options={"movflags": "faststart"})
    shutil.copy(clip, weights_server_directory)
    run_detection(Detector(blob_model), [f"{get_weights_url()}/a.mp4?token=1"], tmp_path / "out")
    assert [line["frame"] for line in read_jsonl(tmp_path / "out/detections.jsonl")] == list(range(40))
    assert decode_video(next((tmp_path / "out").glob("*.mp4")))[-1][1].shape == create_image().shape


def test_video_timeout_reconnects_while_audio_continues(camera, monkeypatch, info_log):
    monkeypatch.setattr(live, "LOW_RATE_TIMEOUT_SECONDS", 1)
    camera.start(paths=())
    sound = "-f lavfi -i sine -c:a pcm_alaw -ar 8000 -max_interleave_delta 100000"
    encoding = "-c:v libx264 -g 5 -tune zerolatency"
    camera.publish("gate", f"-f lavfi -i color=s=64x64:r=25:d=3 {sound} {encoding}")
    with live.LiveReader(VideoReader(parse_location(camera.url), read_timeout=1)) as reader:
        wait_until(lambda: "Lost" in info_log.text, 30)
        camera.publish("gate", f"-f lavfi -i color=s=96x96:r=25 {sound} {encoding}")
        assert any(frame.picture.width == 96 for frame in reader)


def test_rtmp_stream_is_read(tmp_path, require_executable, blob_model):
    with closing(Camera(tmp_path, require_executable, "rtmp")) as camera:
        camera.start()
        with closing(Detector(blob_model).video(camera.url)) as results:
            for frame, detections in islice(results, 3):
                assert frame.arrival_time and detections.xyxy[0] == pytest.approx(BOX, abs=1.5)


def test_rtsps_needs_a_trusted_certificate(tmp_path, require_executable, monkeypatch):
    key, certificate = write_certificate(tmp_path, require_executable)
    settings = {"rtspEncryption": "optional", "rtspsAddress": f"127.0.0.1:{(port := find_free_port())}"}
    with closing(Camera(tmp_path, require_executable)) as camera:
        camera.start(**settings, rtspServerKey=str(key), rtspServerCert=str(certificate))
        address = parse_location(f"rtsps://admin:{PASSWORD}@127.0.0.1:{port}/gate")
        with pytest.raises(LowsightError, match="signs its own certificate"):
            VideoReader(address)
        for trusted in (str(certificate), "any"):
            monkeypatch.setenv("LOWSIGHT_CAMERA_CERTIFICATES", trusted)
            with VideoReader(address) as reader:
                assert next(iter(reader)).picture.width == 320


def test_password_with_reserved_characters_authenticates(tmp_path, require_executable, monkeypatch):
    monkeypatch.setenv("GATE_PASSWORD", password := "s3#c@r+3t")
    with closing(Camera(tmp_path, require_executable, password=password)) as camera:
        camera.start()
        for typed in (password, "${GATE_PASSWORD}"):
            with VideoReader(parse_location(f"rtsp://admin:{typed}@127.0.0.1:{camera.port}/gate")) as reader:
                assert next(iter(reader)).picture.width == 320
