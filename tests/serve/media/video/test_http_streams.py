"""Live streams and files from HTTP servers on loopback."""

import errno
import io
import threading
import time
from concurrent.futures import wait
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice, pairwise

import av
import numpy as np
import pytest
from commands import find_free_port, read_jsonl, wait_until
from media import BOX, create_image, write_video
from PIL import Image

from serve import Detector, LowsightError
from serve.apps.detect.job import run_detection
from serve.media.video import reader, stream_group, streams
from serve.media.video.address import parse_location
from serve.media.video.live import open_video
from serve.media.video.pacing import Pacer


@pytest.fixture
def start_server():
    """Start a server whose `get_body(path)` returns chunks to stream, or bytes to send with a Content-Length."""
    servers = []

    def start(get_body, port=0, claimed_length=None):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = get_body(self.path)
                self.send_response(200)
                if length := len(body) if isinstance(body, bytes) else claimed_length:
                    self.send_header("Content-Length", str(length))
                self.end_headers()
                with suppress(ConnectionError):
                    for part in [body] if isinstance(body, bytes) else body:
                        self.wfile.write(part)

            def log_message(self, *_):
                pass

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", port), Handler))
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def generate_mjpeg(part=b"--frame\r\nContent-Type: image/jpeg\r\n\r\n%s\r\n"):
    Image.fromarray(create_image()).save(jpeg := io.BytesIO(), "JPEG", quality=95)
    while True:
        yield part.replace(b"LENGTH", b"%d" % jpeg.tell()) % jpeg.getvalue()
        time.sleep(0.04)


def throttle_bytes(data, seconds, parts=20):
    for part in np.array_split(np.frombuffer(data, np.uint8), parts):
        yield part.tobytes()
        time.sleep(seconds / parts)


def create_numbered_frame(index):
    """Return a grey frame whose level encodes `index`."""
    return np.full((64, 64, 3), 4 * index % 256, np.uint8)


def create_noisy_frame(index):
    return np.maximum(create_image(), np.random.default_rng(index).integers(60, size=(180, 320, 1), dtype=np.uint8))


@pytest.mark.parametrize(
    "part",
    [
        b"--frame\r\nContent-Type: image/jpeg\r\n\r\n%s\r\n",
        b"Content-Type: image/jpeg\r\nContent-Length: LENGTH\r\n\r\n%s\r\n--frame\r\n",
        b"frame\r\nContent-Type: image/jpeg\r\n\r\n%s\r\n",
        b"%s",
    ],
    ids=["boundary first", "boundary last", "no dashes", "bare"],
)
def test_mjpeg_boundary_variants_are_read(start_server, blob_model, part):
    with closing(Detector(blob_model).video(start_server(lambda _: generate_mjpeg(part)) + "/video")) as results:
        for frame, detections in islice(results, 3):
            assert frame.arrival_time and detections.xyxy[0] == pytest.approx(BOX, abs=2)


def test_login_page_is_not_parsed_as_mjpeg(start_server):
    with pytest.raises(LowsightError, match="Cannot open"):
        open_video(parse_location(start_server(lambda _: b"<html>Please log in</html>" * 99)))


def test_live_transport_stream_is_read(start_server, blob_model, tmp_path):
    data = write_video(tmp_path / "a.ts", count=50, get_frame=create_noisy_frame).read_bytes()
    with closing(Detector(blob_model).video(start_server(lambda _: throttle_bytes(data, 1)) + "/live")) as results:
        for frame, detections in islice(results, 3):
            assert frame.arrival_time and detections.xyxy[0] == pytest.approx(BOX, abs=2)


def test_hls_is_paced_and_reconnection_repeats_no_frame(start_server, tmp_path, monkeypatch):
    monkeypatch.setitem(streams.HLS_OPTIONS, "m3u8_hold_counters", "2")
    options = {"g": "20", "sc_threshold": "0", "bf": "0", "qp": "5"}
    hls = {"hls_time": "0.8", "hls_list_size": "0"}
    write_video(
        tmp_path / "a.m3u8",
        size_wh=(64, 64),
        count=60,
        get_frame=create_numbered_frame,
        options=options,
        container_options=hls,
    )
    published = [1]
    connections = []

    def get_body(path):
        if path != "/live.m3u8":
            connections.extend([path] if path == "/a0.ts" else [])
            return (tmp_path / path[1:]).read_bytes()
        segments = "".join(f"#EXTINF:0.8,\na{number}.ts\n" for number in range(published[0]))
        return f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n{segments}".encode()

    def resume_after_reconnection(initial_count):
        wait_until(lambda: len(connections) >= initial_count + 2)
        published[0] = 2

    received = []
    with open_video(parse_location(start_server(get_body) + "/live.m3u8")) as live:
        threading.Thread(target=resume_after_reconnection, args=(len(connections),), daemon=True).start()
        for frame in live:
            received.append((round(frame.picture.to_ndarray(format="rgb24").mean() / 4), frame))
            if received[-1][0] >= 30:
                break
    assert all(earlier < later for (earlier, _), (later, _) in pairwise(received))
    assert all(frame.index == number for number, frame in received)
    # CPU load can only lengthen this. Without pacing, a segment takes a few milliseconds.
    second_segment = [frame.time for number, frame in received if number >= 20]
    assert second_segment[-1] - second_segment[0] > 0.1


@pytest.mark.parametrize("segment_seconds", [2, 6])
def test_pacing_spaces_every_frame_of_late_segments(monkeypatch, segment_seconds):
    now = [0.0]
    pacer = Pacer()
    played = []
    monkeypatch.setattr("serve.media.video.pacing.time", type("Clock", (), {"monotonic": lambda: now[0]}))
    for index in range(25 * 60):
        segment = index // (25 * segment_seconds)
        now[0] = max(now[0], segment * segment_seconds + (1.5 if segment == 3 else 0))
        now[0] += pacer.schedule_frame(index / 25)
        played.append(now[0])
    assert np.diff(played).min() == pytest.approx(1 / 25) and played[-1] < 62


@pytest.mark.parametrize("is_stuck", [False, True])
def test_duration_limit_leaves_slow_download_partial(start_server, blob_model, tmp_path, monkeypatch, is_stuck):
    data = write_video(tmp_path / "a.mkv", count=100, get_frame=create_noisy_frame).read_bytes()
    out = tmp_path / "out"
    half = len(data) // 2
    release_event = threading.Event()

    def get_body(_):
        yield data[:half]
        if is_stuck:
            release_event.wait(60)
        yield from throttle_bytes(data[half:], 10, parts=50)

    monkeypatch.setattr("serve.apps.detect.job.wait", create_wait_stub(out, frames=40 if is_stuck else 1))
    monkeypatch.setattr("serve.apps.detect.job.STOP_TIMEOUT_SECONDS", 0.2 if is_stuck else 30)
    # Under CPU load, the stalled server may time out first.
    with pytest.raises(LowsightError, match="stopped before its end" + "|was interrupted" * is_stuck):
        run_detection(
            Detector(blob_model), [f"{start_server(get_body, claimed_length=len(data))}/a.mkv"], out, duration=0
        )
    release_event.set()
    assert len(read_jsonl(out / "detections.jsonl")) < 100
    assert [path.name.endswith(".partial.mp4") for path in out.glob("*.mp4")] == [True]


def create_wait_stub(out, error=None, frames=1):
    """Return a stub for the job's `wait` that times out, or raises `error`, only after `frames` results."""

    def wait_for_output(outcomes, seconds, *arguments):
        if seconds == 0:
            wait_until(lambda: (out / "detections.jsonl").read_text().count("\n") >= frames)
            if error:
                raise error
        return wait(outcomes, seconds, *arguments)

    return wait_for_output


@pytest.mark.parametrize("is_interrupted", [True, False])
def test_unfinished_download_stays_partial(start_server, blob_model, tmp_path, monkeypatch, is_interrupted):
    data = write_video(tmp_path / "a.mkv", count=100, get_frame=create_noisy_frame).read_bytes()
    out = tmp_path / "out"
    url = start_server(lambda _: throttle_bytes(data[: len(data) * 3 // 4], is_interrupted), claimed_length=len(data))
    monkeypatch.setattr("serve.apps.detect.job.wait", create_wait_stub(out, KeyboardInterrupt))
    with pytest.raises(LowsightError, match="stopped before its end" if is_interrupted else "was interrupted"):
        run_detection(Detector(blob_model), [f"{url}/a.mkv"], out, duration=0 if is_interrupted else None)
    assert [path.name.endswith(".partial.mp4") for path in out.glob("*.mp4")] == [True]


@pytest.mark.parametrize("name", ["a.ts", "a.h264"])
def test_http_file_without_duration_is_not_live(start_server, tmp_path, name):
    data = write_video(tmp_path / name, count=40).read_bytes()
    with open_video(parse_location(f"{start_server(lambda _: data)}/{name}")) as video:
        assert not video.interrupt and len(list(video)) == 40


def test_offline_camera_is_retried_until_available(start_server, blob_model, tmp_path, monkeypatch, info_log):
    monkeypatch.setattr(stream_group, "OPEN_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr("serve.media.video.live.RETRY_SECONDS", 0.1)
    early = start_server(lambda _: generate_mjpeg())
    port = find_free_port()
    lines = tmp_path / "out/detections.jsonl"

    def run_until_both_are_seen(outcomes, seconds, *arguments):
        if seconds == 0:
            wait_until(lambda: "Trying again" in info_log.text and lines.stat().st_size)
            start_server(lambda _: generate_mjpeg(), port)
            wait_until(lambda: "/late" in lines.read_text(), 20)
        return wait(outcomes, seconds, *arguments)

    monkeypatch.setattr("serve.apps.detect.job.wait", run_until_both_are_seen)
    urls = [f"{early}/early", f"http://127.0.0.1:{port}/late"]
    run_detection(Detector(blob_model), urls, tmp_path / "out", annotate=False, duration=0)
    assert {line["source"] for line in read_jsonl(lines)} == set(urls)


def test_stream_without_decodable_frames_fails_the_job(start_server, blob_model, tmp_path, monkeypatch, info_log):
    data = write_video(
        tmp_path / "a.ts", count=100, get_frame=create_noisy_frame, options={"sc_threshold": "0"}
    ).read_bytes()
    url = start_server(lambda _: throttle_bytes(data[188 * 200 :], 0.2))  # Without its only keyframe.

    def run_until_open(outcomes, seconds, *arguments):
        wait_until(lambda: "Watching" in info_log.text)
        return wait(outcomes, seconds, *arguments)

    monkeypatch.setattr("serve.apps.detect.job.wait", run_until_open)
    with pytest.raises(LowsightError, match="No frame came"):
        run_detection(Detector(blob_model), [url], tmp_path / "out", duration=0.3)


@pytest.mark.parametrize("schemes", [["rtsp"], ["http", "http"]])
def test_job_fails_if_no_stream_opens(blob_model, tmp_path, monkeypatch, schemes):
    monkeypatch.setattr(stream_group, "OPEN_TIMEOUT_SECONDS", 0)
    urls = [f"{scheme}://127.0.0.1:{find_free_port()}/{number}" for number, scheme in enumerate(schemes)]
    with pytest.raises(LowsightError, match="Connection refused"):
        run_detection(Detector(blob_model), urls, tmp_path / "out")


def test_non_blocking_camera_is_polled(tmp_path, monkeypatch):
    """The fake camera raises EAGAIN between frames, as AVFoundation does."""
    container = av.open(write_video(tmp_path / "a.mkv"))

    class Camera:
        duration = size = None

        def __getattr__(self, name):
            return getattr(container, name)

        def demux(self, *streams):
            yield (packet := next(container.demux(*streams)))
            if packet.size:
                raise av.BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")

    monkeypatch.setattr(reader, "open_container", lambda *_: Camera())
    with reader.VideoReader(parse_location(0)) as camera:
        assert len(list(camera)) == 12
