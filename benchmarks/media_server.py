"""An RTSP or RTMP server on loopback, for the benchmarks and the tests. Requires mediamtx."""

import json
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

STARTUP_TIMEOUT_SECONDS = 60


@contextmanager
def run_media_server(protocol: str, port: int, password: str | None = None, **overrides: str) -> Iterator[None]:
    """Serve `protocol`, "rtsp" or "rtmp", on `port` for the duration of the context.

    With `password`, only the user "admin" can publish and read. `overrides` are keys of mediamtx.yml.
    """
    settings = dict.fromkeys(("rtsp", "rtmp", "hls", "webrtc", "srt"), False) | {
        protocol: True,
        f"{protocol}Address": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "logLevel": "error",
        "paths": {"all_others": None},
    }
    if password:
        permissions = [{"action": "publish"}, {"action": "read"}]
        settings["authInternalUsers"] = [{"user": "admin", "pass": password, "permissions": permissions}]
    with TemporaryDirectory() as config_directory:
        Path(config_directory, "mediamtx.yml").write_text(json.dumps(settings | overrides))
        with subprocess.Popen("mediamtx", cwd=config_directory) as server:
            try:
                wait_for_port(port, server)
                yield
            finally:
                server.kill()


def wait_for_port(port: int, server: subprocess.Popen) -> None:
    """Block until `port` accepts connections. Raise RuntimeError if `server` exits or the timeout expires first."""
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.02)
    raise RuntimeError(f"{server.args} exited, or did not listen on port {port} within {STARTUP_TIMEOUT_SECONDS} s.")
