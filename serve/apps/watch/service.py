"""The service: starts the cameras, runs periodic maintenance, and shuts down gracefully."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from serve.apps.watch.alerts.outbox import Outbox, Receiver
from serve.apps.watch.alerts.webhook import Webhook
from serve.apps.watch.camera import Camera
from serve.apps.watch.config import WatchConfig
from serve.apps.watch.scheduler import LoadMeter, RoundRobinScheduler
from serve.apps.watch.sink import RuleSink
from serve.apps.watch.status import Status, serve_status
from serve.apps.watch.storage.database import Database
from serve.apps.watch.storage.directory import lock_directory
from serve.apps.watch.storage.events import EventLog
from serve.apps.watch.storage.files import FileStore
from serve.apps.watch.storage.reports import ReportWriter
from serve.apps.watch.storage.retention import enforce_limits
from serve.base.console import log
from serve.base.counts import format_count
from serve.base.errors import LowsightError
from serve.inference.detector import Detector

if TYPE_CHECKING:
    from serve.apps.watch.alerts.mqtt import Broker

TICK_SECONDS = 0.5
STOP_TIMEOUT_SECONDS = 10
DELIVERY_TIMEOUT_SECONDS = 3


def run_watch(config: WatchConfig, detector: Detector, output_directory: Path, duration: float | None = None) -> None:
    """Run until SIGINT or SIGTERM, for `duration` seconds, or, if all cameras are video files, to their end."""
    with lock_directory(output_directory), closing(Database(output_directory)) as database:
        service = _Service(config, detector, output_directory, database)
        with serve_status(config.status_port, service.get_status), _defer_interrupt() as signals:
            try:
                service.run(math.inf if duration is None else duration, signals)
            finally:
                service.stop(is_interrupted=bool(signals))
    if errors := [camera.error for camera in service.cameras if camera.error and isinstance(camera.config.url, Path)]:
        raise LowsightError("\n".join(errors))


@contextmanager
def _defer_interrupt() -> Iterator[list[int]]:
    """Yield a list that receives the first SIGINT or SIGTERM. Only a second one raises `KeyboardInterrupt`.

    An asynchronous exception is discarded if it occurs in a finalizer, and can leave a lock held.
    """
    received: list[int] = []

    def record_signal(number: int, _frame: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            is_default = signal.getsignal(number) is signal.default_int_handler
            if is_default and threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, number, signal.signal(number, record_signal))
        yield received


class _Service:
    def __init__(self, config: WatchConfig, detector: Detector, output_directory: Path, database: Database) -> None:
        self._database = database
        self._reports = ReportWriter(database)
        self._files = FileStore(output_directory, database, config.retain)
        self._broker: Broker | None = None
        receivers: list[Receiver] = []
        if config.notify.mqtt:
            from serve.apps.watch.alerts import mqtt

            self._broker = mqtt.Broker(config.notify.mqtt, config.cameras, output_directory)
            receivers.append(self._broker)
        if config.notify.webhook:
            receivers.append(Webhook(config.notify.webhook, self._broker))
        self._outboxes = [Outbox(receiver, database) for receiver in receivers]
        self._events = EventLog(database, self._outboxes)
        model = detector.create_chain([])
        self._scheduler = RoundRobinScheduler(model.workers)
        model = replace(model, workers=math.ceil(model.workers / len(config.cameras)))
        self.cameras = []
        for name, camera in config.cameras.items():
            sink = RuleSink(name, camera, model, database, self._files, self._events)
            self.cameras.append(
                Camera(name, camera, sink.rules.build_chain([self._scheduler]), sink, database, self._events)
            )
        self._load_meter = LoadMeter(self.cameras)
        log.info("Watching %s on %s. Press Ctrl-C to stop.", ", ".join(config.cameras), detector.runtime.name)

    def run(self, seconds: float, signals: list[int]) -> None:
        self._run_maintenance()
        deadline = time.monotonic() + seconds
        for camera in self.cameras:
            camera.thread.start()
        while not signals and time.monotonic() < deadline and any(camera.thread.is_alive() for camera in self.cameras):
            time.sleep(TICK_SECONDS)
            for camera in self.cameras:
                camera.check_connection()
            self._load_meter.update_rates()
            self._run_maintenance()

    def stop(self, is_interrupted: bool) -> None:
        deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
        for camera in self.cameras:
            camera.stop()
        for camera in self.cameras:
            if camera.thread.is_alive():
                camera.thread.join(max(deadline - time.monotonic(), 0))
            camera.sink.end_all_events()
        self._scheduler.pool.shutdown(wait=False)
        self._reports.next_write_time = 0
        self._run_maintenance()
        deadline = time.monotonic() + DELIVERY_TIMEOUT_SECONDS
        for outbox in self._outboxes:
            outbox.close(deadline)
            if len(outbox):
                alerts = format_count(len(outbox), "alert")
                log.warning("%s for %s will be sent after the next start.", alerts, outbox.name)
        if self._broker:
            self._broker.close()
        self._files.close(STOP_TIMEOUT_SECONDS if is_interrupted else threading.TIMEOUT_MAX)
        log.info("Events are in %s", self._reports.paths[-1])

    def get_status(self) -> Status:
        cameras = {camera.name: self._get_camera_status(camera) for camera in self.cameras}
        problems = [problem for camera in self.cameras if (problem := camera.get_problem())]
        problems += [f"alerts are pending for {outbox.name}" for outbox in self._outboxes if outbox.is_failing]
        if self._broker and not self._broker.is_connected:
            problems.append("the MQTT broker is not connected")
        if self._database.is_failing or not self._files.has_space:
            problems.append("no space in the output directory")
        problems += self._database.data_loss.get_problems()
        return {
            "healthy": not problems,
            "problems": problems,
            "overloaded": self._load_meter.is_overloaded,
            "stored_bytes": self._files.used_bytes,
            "data_loss": self._database.data_loss.get_totals(),
            "cameras": cameras,
            "receivers": {outbox.name: outbox.get_status() for outbox in self._outboxes},
        }

    def _get_camera_status(self, camera: Camera) -> Status:
        sink = camera.sink
        occupied = sink.occupied_zones
        return {
            "connected": camera.is_connected,
            "night": sink.rules.daylight.is_night,
            "frames": camera.frame_count,
            "frames_dropped": camera.dropped_count,
            "suppressed": dict(sink.suppressed_counts),
            "frames_a_second": self._load_meter.rates[camera.name],
            "zones": {zone: occupied.count(zone) for zone in camera.config.zones},
            "lines": {
                name: {side: sink.counts[name, side] for side in line.directions}
                for name, line in camera.config.lines.items()
            },
        }

    def _run_maintenance(self) -> None:
        events = self._events
        self._database.flush()
        if enforce_limits(self._files, self._database, self._reports.paths):
            events.is_changed = True
        if events.is_changed and time.monotonic() >= self._reports.next_write_time:
            events.is_changed = False
            if not self._reports.write():
                events.is_changed = True
        if self._broker:
            self._broker.publish_states(self.get_status()["cameras"])
