"""Real cameras, a broker and receivers on loopback, for `watch`'s benchmarks and tests. Needs ffmpeg and mosquitto."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from media_server import wait_for_port
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion


class Process:
    """A subprocess that can be stopped and restarted."""

    def __init__(self, *command: object, port: int | None = None, **options: object) -> None:
        self._command = list(map(str, command))
        self._port = port
        self._options = options
        self.start()

    def start(self) -> None:
        self.popen = subprocess.Popen(self._command, **{"stdin": subprocess.DEVNULL} | self._options)
        if self._port:
            wait_for_port(self._port, self.popen)

    def stop(self, kill: bool = False) -> int:
        (self.popen.kill if kill else self.popen.terminate)()
        return self.popen.wait()

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(kill=True)


def start_looping_camera(clip: Path, url: str) -> Process:
    """Publish `clip` to `url` in a loop, without re-encoding it."""
    source = "-re", "-stream_loop", "-1", "-i", clip
    return Process("ffmpeg", "-v", "fatal", *source, "-c", "copy", "-f", "rtsp", "-rtsp_transport", "tcp", url)


def start_broker(directory: Path, port: int) -> Process:
    """Start mosquitto with persistence, so that it keeps its subscribers' messages across a restart."""
    settings = f"listener {port} 127.0.0.1", "allow_anonymous true", "user root", "log_dest none"
    storage = "persistence true", f"persistence_location {directory}/", "max_queued_messages 0"
    (directory / "mosquitto.conf").write_text("\n".join([*settings, *storage, ""]))
    return Process("mosquitto", "-c", directory / "mosquitto.conf", port=port)


def start_watch(config: dict, directory: Path, output_directory: Path, **options: object) -> Process:
    """Write `config` to cameras.yaml in `directory`, and start `watch` on it."""
    (directory / "cameras.yaml").write_text(json.dumps(config))
    return Process(
        sys.executable, "-m", "pipeline.watch", directory / "cameras.yaml", "--out", output_directory, **options
    )


@contextmanager
def subscribe_all(port: int) -> Iterator[list[tuple[str, str]]]:
    """Subscribe to all topics, and yield a list that receives each message's topic and payload."""
    messages = []
    subscribed = threading.Event()
    client = Client(CallbackAPIVersion.VERSION2, "listener", clean_session=False)
    client.on_connect = lambda *_: client.subscribe("#", qos=1)
    client.on_subscribe = lambda *_: subscribed.set()
    client.on_message = lambda _client, _user, message: messages.append(
        (message.topic, message.payload.decode(errors="replace"))
    )
    client.reconnect_delay_set(1, 1)
    client.connect("127.0.0.1", port)
    client.loop_start()
    try:
        subscribed.wait(60)
        yield messages
    finally:
        client.disconnect()
        client.loop_stop()


class Receiver:
    """A webhook server. It adds the key `received`, by `time.monotonic`, to each alert that it accepts."""

    def __init__(self) -> None:
        self.alerts: list[dict] = []
        self.status = 200
        self.refused_count = 0
        self.is_responding = threading.Event()
        """Clear it to make the receiver hang."""
        self.is_responding.set()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                alert = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                receiver.is_responding.wait()
                receiver.last_request = self.path, self.headers["Authorization"]
                if (status := receiver.status) == 200:
                    receiver.alerts.append(alert | {"received": time.monotonic()})
                receiver.refused_count += status != 200
                self.send_response(status)
                self.end_headers()

            def log_message(self, *_: object) -> None:
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # A sender that was killed.
        self.url = f"http://127.0.0.1:{self._server.server_port}/hook"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def list_alerts(self, kind: str) -> list[dict]:
        return [alert for alert in self.alerts if alert["type"] == kind]

    def __enter__(self) -> "Receiver":
        return self

    def __exit__(self, *_: object) -> None:
        self.is_responding.set()
        self._server.shutdown()
        self._server.server_close()
