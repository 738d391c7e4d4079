"""A configured camera is polled or retried, against servers on loopback."""

import io
import socketserver
import threading
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
from camera import PASSWORD, Camera
from commands import find_free_port, is_listening, wait_until
from media import create_image, write_video
from PIL import Image
from watch_rig import Receiver, start_watch

from serve import LowsightError
from serve.media.video import live
from serve.media.video.address import parse_location
from serve.media.video.reader import VideoReader

SDP = "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=-\r\nt=0 0\r\nm=video 0 RTP/AVP 26\r\na=control:track1\r\n"


@contextmanager
def run_server(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def serve_http(get_response, has_length=True):
    """Serve the status and body that `get_response(path)` returns."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = get_response(self.path)
            self.send_response(status)
            if has_length:
                self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    return run_server(Handler)


def serve_rtsp(transports, tcp_reply):
    """Answer a SETUP for TCP with `tcp_reply`, append each requested transport, and close the connection at PLAY."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            while (request := self.rfile.readline().decode()) and not request.startswith("PLAY"):
                lines = iter(lambda: self.rfile.readline().decode().strip(), "")
                headers = dict(line.split(": ", 1) for line in lines)
                reply = "200 OK"
                body = SDP if request.startswith("DESCRIBE") else ""
                if transport := headers.get("Transport"):
                    transports.append("tcp" if "TCP" in transport else "udp")
                    reply = tcp_reply if "TCP" in transport else f"200 OK\r\nTransport: {transport}"
                fields = f"CSeq: {headers['CSeq']}\r\nSession: 1\r\nContent-Length: {len(body)}"
                self.wfile.write(f"RTSP/1.0 {reply}\r\n{fields}\r\n\r\n{body}".encode())

    return run_server(Handler)


def encode_image(image_format="JPEG"):
    buffer = io.BytesIO()
    Image.fromarray(create_image()).save(buffer, image_format)
    return buffer.getvalue()


def read_health(port):
    try:
        with urlopen(f"http://127.0.0.1:{port}/health") as response:
            return response.read().decode()
    except HTTPError as error:
        return error.read().decode()


@pytest.mark.parametrize("has_length", [True, False])
@pytest.mark.parametrize(("path", "image_format"), [("a.jpg", "JPEG"), ("cgi?channel=1", "JPEG"), ("a.png", "PNG")])
def test_a_snapshot_url_is_polled_and_is_not_lost_between_requests(info_log, path, image_format, has_length):
    with (
        serve_http(lambda _: (200, encode_image(image_format)), has_length) as host,
        live.open_video(parse_location(f"http://{host}/{path}"), is_camera=True) as reader,
    ):
        assert [frame.picture.width for frame in islice(reader, 3)] == [320] * 3
    assert reader.outage_count == 0
    assert "Lost" not in info_log.text


def test_an_image_on_a_web_server_is_read_once_unless_it_is_a_camera():
    with (
        serve_http(lambda _: (200, encode_image())) as host,
        live.open_video(parse_location(f"http://{host}/a.jpg")) as reader,
    ):
        assert len(list(islice(reader, 2))) == 1


@pytest.mark.parametrize(("status", "is_refused"), [(401, True), (403, True), (404, False), (503, False)])
def test_only_401_and_403_delay_the_retry(monkeypatch, info_log, status, is_refused):
    monkeypatch.setattr(live, "RETRY_SECONDS", 0.01)
    statuses = [200]
    with (
        serve_http(lambda _: (statuses[-1], encode_image())) as host,
        live.open_video(parse_location(f"http://{host}/a.jpg"), is_camera=True) as reader,
    ):
        statuses.append(status)
        wait_until(lambda: reader.is_lost)
        assert reader.is_login_refused == is_refused
        statuses.append(200)
        if is_refused:
            time.sleep(0.5)
            assert reader.is_lost
            assert "login refused" in info_log.text
        else:
            wait_until(lambda: reader.outage_count == 1, 20)


@pytest.mark.parametrize(
    ("tcp_reply", "expected_transports"),
    [
        ("200 OK\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1", ["tcp"]),
        ("461 Unsupported Transport", ["tcp", "udp"]),
        ("400 Bad Request", ["tcp", "udp"]),
        ("200 OK\r\nTransport: RTP/AVP;unicast;client_port=0-1", ["tcp", "udp"]),
    ],
)
def test_rtsp_closed_at_play_is_no_refused_login_and_udp_is_only_a_fallback(tcp_reply, expected_transports):
    transports = []
    with serve_rtsp(transports, tcp_reply) as host, pytest.raises(LowsightError) as raised:
        VideoReader(parse_location(f"rtsp://{host}/live"))
    assert transports == expected_transports
    assert live.get_retry_seconds(raised.value) < 2
    assert "password" not in str(raised.value)


def test_a_udp_only_camera_opens(tmp_path, require_executable):
    rtp_port = find_free_port() // 2 * 2
    addresses = {"rtpAddress": f"127.0.0.1:{rtp_port}", "rtcpAddress": f"127.0.0.1:{rtp_port + 1}"}
    with closing(Camera(tmp_path, require_executable, transport="udp")) as camera:
        camera.start(rtspTransports=["udp"], **addresses)
        with VideoReader(parse_location(camera.url)) as reader:
            assert next(iter(reader)).picture.width == 320


def test_a_password_changed_on_an_rtsp_camera_is_reported(tmp_path, require_executable, info_log):
    with closing(Camera(tmp_path, require_executable)) as camera:
        camera.start()
        with live.open_video(parse_location(camera.url)) as reader:
            camera.close()
            camera.password = "changed"
            camera.start()
            wait_until(lambda: reader.is_login_refused and "login refused" in info_log.text)
    assert PASSWORD not in info_log.text


def test_an_ended_playlist_is_retried_and_its_old_footage_is_not_read(tmp_path, info_log):
    write_video(tmp_path / "a.m3u8", size_wh=(64, 64))
    with (
        serve_http(lambda path: (200, (tmp_path / path[1:]).read_bytes())) as host,
        live.open_video(parse_location(f"http://{host}/a.m3u8"), is_camera=True) as reader,
    ):
        wait_until(lambda: "playlist has ended" in info_log.text)
        playlist = write_video(tmp_path / "b.m3u8", container_options={"hls_flags": "omit_endlist"})
        playlist.replace(tmp_path / "a.m3u8")
        assert next(iter(reader)).picture.width == 320


def test_a_video_file_on_a_web_server_is_not_replayed(tmp_path):
    data = write_video(tmp_path / "a.mkv").read_bytes()
    with (
        serve_http(lambda _: (200, data)) as host,
        live.open_video(parse_location(f"http://{host}/a.mkv"), is_camera=True) as reader,
    ):
        assert len(list(islice(reader, 13))) == 12


def test_watch_alerts_from_snapshots_and_reports_a_refused_login(tmp_path, blob_model):
    statuses = [200]
    port = find_free_port()
    with serve_http(lambda _: (statuses[-1], encode_image())) as host, Receiver() as receiver:
        cameras = {"gate": {"url": f"http://{host}/snapshot.jpg"}}
        config = {"model": str(blob_model), "cameras": cameras, "notify": {"webhook": receiver.url}}
        with start_watch(config | {"status_port": port}, tmp_path, tmp_path / "out"):
            wait_until(lambda: receiver.list_alerts("start") and is_listening(port))
            statuses.append(401)
            wait_until(lambda: "gate sends no frames: login refused" in read_health(port))
            wait_until(lambda: receiver.list_alerts("camera_lost"))
