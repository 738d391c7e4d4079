"""HLS and MJPEG over HTTPS, from servers on loopback with self-signed certificates."""

import threading
from base64 import b64encode
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from urllib.parse import unquote

import numpy as np
import pytest
from media import write_video
from PIL import Image
from tls import run_tls_proxy, write_certificate

from serve import LowsightError
from serve.media.video.address import parse_location
from serve.media.video.live import open_video

AUTHORIZATION = f"Basic {b64encode(b'admin:s3#cret').decode()}"


@pytest.fixture
def start_server(tmp_path, require_executable):
    """`start_server(name)` serves `tmp_path` behind a login, and returns its host, certificate and request log."""

    def start_server(name):
        requests = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                requests.append((self.path, self.headers["Authorization"]))
                body = b""
                if self.headers["Authorization"] != AUTHORIZATION:
                    self.send_response(401)
                    self.send_header("WWW-Authenticate", 'Basic realm="camera"')
                elif self.path == "/moved/a.m3u8":
                    self.send_response(302)
                    self.send_header("Location", "/a.m3u8")
                else:
                    first, _, last = self.headers.get("Range", "0-").removeprefix("bytes=").partition("-")
                    content = (tmp_path / unquote(self.path[1:])).read_bytes()
                    body = content[int(first) : int(last) + 1 if last else None]
                    self.send_response(206 if last else 200)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        stack.callback(server.shutdown)
        (tmp_path / name).mkdir()
        key, certificate = write_certificate(tmp_path / name, require_executable)
        port = stack.enter_context(run_tls_proxy(server.server_port, key, certificate))
        return f"127.0.0.1:{port}", certificate, requests

    with ExitStack() as stack:
        yield start_server


def write_playlist(directory, **options):
    options = {"hls_time": "0.4", "hls_list_size": "0"} | options
    return write_video(directory / "a.m3u8", size_wh=(64, 64), count=20, options={"g": "10"}, container_options=options)


@pytest.mark.parametrize(
    ("path", "options", "is_verified"),
    [
        ("a.m3u8", {}, False),
        ("moved/a.m3u8", {}, True),
        ("master.m3u8", {"hls_segment_type": "fmp4"}, True),
        ("a.m3u8", {"hls_flags": "single_file"}, True),
        ("a.m3u8", {"hls_segment_type": "fmp4"}, True),
    ],
)
def test_hls_with_a_login_is_read_whole(start_server, tmp_path, monkeypatch, path, options, is_verified):
    write_playlist(tmp_path, **options)
    (tmp_path / "master.m3u8").write_text("#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1000\nmoved/a.m3u8\n")
    host, certificate, _ = start_server("camera")
    monkeypatch.setenv("LOWSIGHT_CAMERA_CERTIFICATES", str(certificate) if is_verified else "any")
    with open_video(parse_location(f"https://admin:s3#cret@{host}/{path}")) as reader:
        assert len(list(reader)) == 20


def test_http_playlist_may_list_https_segments(tmp_path, require_executable, monkeypatch):
    key, certificate = write_certificate(tmp_path, require_executable)
    monkeypatch.setenv("LOWSIGHT_CAMERA_CERTIFICATES", str(certificate))
    with ExitStack() as stack:
        handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        stack.callback(server.shutdown)
        tls_port = stack.enter_context(run_tls_proxy(server.server_port, key, certificate))
        write_playlist(tmp_path, hls_base_url=f"https://127.0.0.1:{tls_port}/")
        with open_video(parse_location(f"http://127.0.0.1:{server.server_port}/a.m3u8")) as reader:
            assert len(list(reader)) == 20


def test_segment_names_are_escaped(start_server, tmp_path, monkeypatch):
    write_playlist(tmp_path, hls_segment_filename=str(tmp_path / "Tür 1-%d.ts"))
    host, certificate, _ = start_server("camera")
    monkeypatch.setenv("LOWSIGHT_CAMERA_CERTIFICATES", str(certificate))
    with open_video(parse_location(f"https://admin:s3#cret@{host}/a.m3u8")) as reader:
        assert len(list(reader)) == 20


@pytest.mark.parametrize("has_corrupt_segment", [False, True])
def test_aes_128_segments_are_decrypted(start_server, tmp_path, monkeypatch, has_corrupt_segment):
    (tmp_path / "a.key").write_bytes(bytes(range(16)))
    (tmp_path / "key_info").write_text(f"a.key\n{tmp_path / 'a.key'}\n")
    playlist = write_playlist(tmp_path, hls_key_info_file=str(tmp_path / "key_info"))
    assert "METHOD=AES-128" in playlist.read_text()
    if has_corrupt_segment:
        (tmp_path / "a1.ts").write_bytes(b"corrupt")
    host, certificate, _ = start_server("camera")
    monkeypatch.setenv("LOWSIGHT_CAMERA_CERTIFICATES", str(certificate))
    with open_video(parse_location(f"https://admin:s3#cret@{host}/a.m3u8")) as reader:
        assert len(list(reader)) == (10 if has_corrupt_segment else 20)


def test_live_playlist_is_reloaded(start_server, tmp_path, monkeypatch):
    playlist = write_playlist(tmp_path, hls_flags="omit_endlist")
    complete_text = playlist.read_text()
    playlist.write_text(complete_text[: complete_text.rindex("#EXTINF")])
    host, certificate, _ = start_server("camera")
    monkeypatch.setenv("LOWSIGHT_CAMERA_CERTIFICATES", str(certificate))
    with open_video(parse_location(f"https://admin:s3#cret@{host}/a.m3u8")) as reader:
        playlist.write_text(complete_text)
        assert any(frame.index >= 10 for frame in reader)


@pytest.mark.parametrize("is_trusted", [False, True])
def test_segments_on_another_server_get_no_password(start_server, tmp_path, monkeypatch, info_log, is_trusted):
    host, certificate, _ = start_server("camera")
    other_host, other_certificate, other_requests = start_server("other")
    write_playlist(tmp_path, hls_base_url=f"https://{other_host}/")
    (tmp_path / "trusted.pem").write_text(certificate.read_text() + other_certificate.read_text() * is_trusted)
    monkeypatch.setenv("LOWSIGHT_CAMERA_CERTIFICATES", str(tmp_path / "trusted.pem"))
    with pytest.raises(LowsightError, match="Cannot open"):
        open_video(parse_location(f"https://admin:s3#cret@{host}/a.m3u8"))
    assert ("401" if is_trusted else "CERTIFICATE_VERIFY_FAILED") in info_log.text
    assert {authorization for _, authorization in other_requests} == ({None} if is_trusted else set())


@pytest.mark.parametrize("side", [16, 640], ids=["probed as jpeg_pipe", "probed as image2"])
def test_snapshot_needs_a_trusted_certificate(start_server, tmp_path, monkeypatch, side):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)).save(tmp_path / "a.jpg")
    host, certificate, requests = start_server("camera")
    address = parse_location(f"https://admin:s3#cret@{host}/a.jpg")
    with pytest.raises(LowsightError, match="signs its own certificate"):
        open_video(address, is_camera=True)
    assert requests == []
    monkeypatch.setenv("LOWSIGHT_CAMERA_CERTIFICATES", str(certificate))
    with open_video(address, is_camera=True) as reader:
        assert len(list(islice(reader, 2))) == 2
