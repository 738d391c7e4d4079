"""Health and Prometheus metrics, served on loopback."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from serve.base.console import log

Status = dict[str, Any]


def format_metrics(status: Status) -> str:
    """Return `status` in Prometheus' text format."""
    families: dict[str, Metric] = {}

    def add_sample(name: str, value: float, **labels: str) -> None:
        family_class = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = families.setdefault(name, family_class(f"lowsight_{name}", name.replace("_", " ")))
        family.add_sample(f"lowsight_{name}", labels, value)

    for key in ("healthy", "overloaded", "stored_bytes"):
        add_sample(key, status[key])
    for name, camera in status["cameras"].items():
        add_sample("camera_connected", camera["connected"], camera=name)
        add_sample("camera_night", camera["night"], camera=name)
        add_sample("frames_total", camera["frames"], camera=name)
        add_sample("frames_dropped_total", camera["frames_dropped"], camera=name)
        for reason, count in camera["suppressed"].items():
            add_sample("suppressed_total", count, camera=name, reason=reason)
        for line, counts in camera["lines"].items():
            for direction, count in counts.items():
                add_sample("crossings_total", count, camera=name, line=line, direction=direction)
    for name, receiver in status["receivers"].items():
        add_sample("alerts_waiting", receiver["waiting"], receiver=name)
        add_sample("alerts_sent_total", receiver["sent"], receiver=name)
        add_sample("alerts_dropped_total", receiver["dropped"], receiver=name)
    for loss in status["data_loss"]:
        add_sample("data_lost_total", loss["count"], kind=loss["kind"], cause=loss["cause"])
    return generate_latest(SimpleNamespace(collect=families.values)).decode()


@contextmanager
def serve_status(port: int, read_status: Callable[[], Status]) -> Iterator[None]:
    """Serve /health and /metrics on `port` within the block. If `port` is 0 or in use, serve nothing."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path not in ("/health", "/metrics"):
                self.send_error(404, "Try /health or /metrics")
                return
            status = read_status()
            is_health = path == "/health"
            self.send_response(503 if is_health and not status["healthy"] else 200)
            self.send_header("Content-Type", "application/json" if is_health else CONTENT_TYPE_PLAIN_0_0_4)
            self.end_headers()
            text = json.dumps(status, indent=2, ensure_ascii=False) if is_health else format_metrics(status)
            self.wfile.write(text.encode())

        def log_message(self, *_: Any) -> None:
            pass

    server = None
    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), Handler) if port else None
    except OSError as error:
        log.warning("Cannot serve health and metrics on port %d: %s. Set another `status_port`.", port, error.strerror)
    if not server:
        yield
        return
    log.info("Health and metrics are at http://127.0.0.1:%d/health and /metrics", port)
    threading.Thread(target=server.serve_forever, args=(0.1,), name="lowsight-status", daemon=True).start()
    with server:
        try:
            yield
        finally:
            server.shutdown()
