"""What a stream's job leaves behind however it ends. The cameras are MJPEG servers on loopback."""

import io
import subprocess
import sys
import threading
import time
from contextlib import suppress
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from commands import build_command, read_jsonl, wait_until
from media import create_image, decode_video
from PIL import Image

from serve.events.table import read_events


class Camera(BaseHTTPRequestHandler):
    def do_GET(self):
        Image.fromarray(create_image()).save(jpeg := io.BytesIO(), "JPEG")
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (
            jpeg.tell(),
            jpeg.getvalue(),
        )
        with suppress(ConnectionError):
            while True:
                self.wfile.write(part)
                time.sleep(0.04)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Camera) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/gate"
        server.shutdown()


def test_a_kill_keeps_the_event_of_an_object_in_view_with_a_recording_that_plays(blob_model, url, tmp_path):
    output_directory = tmp_path / "out"
    with subprocess.Popen(build_command("detect", blob_model, url, "--track", "--out", output_directory)) as job:
        try:
            wait_until(lambda: any(event.last_time - event.first_time > 3 for event in read_events(output_directory)))
        finally:
            job.kill()
    (event,) = read_events(output_directory)
    last_line = read_jsonl(output_directory / "detections.jsonl")[-1]
    assert event.source == url and last_line["time"] - event.last_time < 2
    assert (datetime.fromisoformat(last_line["clock"]) - event.last_clock).total_seconds() < 2
    assert (output_directory / event.snapshot).exists() and event.snapshot in (
        output_directory / "events.html"
    ).read_text()
    assert decode_video(output_directory / event.recording)[-1][0] > event.recording_time


# Stands in for a camera that keeps FFmpeg waiting for ever: while it opens, while it is read, or while it closes.
STUCK = """
import sys, threading
from pipeline.cli import run_command
from pipeline.detect import detect
from serve.apps.detect import job
from serve.media.video.live import LiveReader

def wait_for_ever(*arguments, **options):
    print("stuck", flush=True)
    threading.Event().wait()

job.STOP_TIMEOUT_SECONDS = 0.3
setattr(LiveReader, sys.argv.pop(1), wait_for_ever)
run_command(detect)
"""


@pytest.mark.parametrize(("where", "duration"), [("__init__", 1), ("__iter__", None), ("__exit__", None)])
def test_a_stuck_camera_cannot_outlast_the_duration_or_sigterm(blob_model, url, tmp_path, where, duration):
    output_directory = tmp_path / "out"
    command = [sys.executable, "-c", STUCK, where, blob_model, url, "--out", output_directory]
    command += ["--duration", str(duration)] if duration else []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        try:
            if where == "__exit__":
                wait_until(lambda: list(output_directory.glob("*.mp4")))
            elif not duration:
                job.stdout.readline()
            if not duration:
                job.terminate()
            printed = job.communicate(timeout=30)[1]
        finally:
            job.kill()
    message, status = ("did not close", 0) if where == "__exit__" else ("No frame came", 1)
    assert message in printed and job.returncode == status and "Traceback" not in printed
