import io
import threading
import traceback
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from train.model.weights import WeightsUnavailableError, find_weights

PASSWORD = "hunter2"


def build_archive():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("data.pkl", b"weights" * 100)
    return buffer.getvalue()


ARCHIVE = build_archive()


class MirrorHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, body = self.server.responses.pop(0)
        self.send_response(status if self.headers["Authorization"] else 401)
        self.send_header("Content-Length", str(len(ARCHIVE)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def responses(tmp_path, monkeypatch):
    """The queue of (status, body) that a password-protected mirror responds with. The cache is empty."""
    with HTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        server.responses = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("LOWSIGHT_WEIGHTS_URL", f"http://user:{PASSWORD}@127.0.0.1:{server.server_port}")
        monkeypatch.setenv("LOWSIGHT_CACHE", str(tmp_path))
        yield server.responses
        server.shutdown()


def test_weights_are_downloaded_once(responses, info_log, capfd):
    responses.append((200, ARCHIVE))
    path = find_weights("yolov10s")
    assert path.read_bytes() == ARCHIVE
    assert find_weights("YOLOv10s.pt") == path
    assert PASSWORD not in info_log.text + capfd.readouterr().err


@pytest.mark.parametrize(
    ("status", "body", "reason"),
    [
        pytest.param(404, b"", "HTTP 404", id="missing"),
        pytest.param(200, ARCHIVE[:400], "incomplete", id="truncated"),
        pytest.param(200, ARCHIVE.replace(b"weights", b"veights", 1), "corrupt", id="corrupt"),
        pytest.param(200, b"<html>Sign in</html>".ljust(len(ARCHIVE)), "not a zip", id="login-page"),
    ],
)
def test_failed_download_is_not_cached_and_reveals_no_password(responses, tmp_path, status, body, reason):
    responses += [(status, body), (200, ARCHIVE)]
    with pytest.raises(WeightsUnavailableError, match=f"{reason}.*pass its path") as raised:
        find_weights("yolov10s")
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))
    assert not list((tmp_path / "weights").iterdir())
    assert find_weights("yolov10s").read_bytes() == ARCHIVE


@pytest.mark.parametrize("relative_path", ["best.pt", "weights/best.pt"], ids=["lowsight", "ultralytics"])
def test_run_directory_resolves_to_its_best_checkpoint(tmp_path, relative_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / relative_path).touch()
    assert find_weights(str(tmp_path)) == tmp_path / relative_path
