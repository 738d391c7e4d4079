"""A persistent queue of alerts for each receiver."""

import json
import threading
import time
from collections import deque
from typing import Any, Protocol

from serve.apps.watch.storage.database import Database, Statement
from serve.base.console import log

MAX_PENDING_ALERTS = 10_000
FIRST_RETRY_SECONDS = 0.25
MAX_RETRY_SECONDS = 5

Alert = dict[str, Any]


class RejectedError(Exception):
    """The receiver rejected this alert permanently."""


class Receiver(Protocol):
    """A destination for alerts."""

    name: str

    def send(self, alert: Alert) -> None:
        """Return once the receiver has acknowledged `alert`. Raises `OSError` if it should be retried."""


class Outbox:
    """One receiver's queue. A background thread delivers it in order, at least once."""

    def __init__(self, receiver: Receiver, database: Database) -> None:
        self.name = receiver.name
        self._receiver = receiver
        self._database = database
        rows = database.read("SELECT alert FROM outbox WHERE receiver = ? ORDER BY rowid", self.name)
        self._pending: deque[Alert] = deque(json.loads(row[0]) for row in rows)
        self._changed = threading.Condition()
        self._stopped = threading.Event()
        self.sent_count = 0
        self.dropped_count = 0
        self.is_failing = False
        threading.Thread(target=self._deliver_alerts, name=f"lowsight-{self.name}", daemon=True).start()

    def __len__(self) -> int:
        return len(self._pending)

    def get_status(self) -> dict[str, int]:
        """Return the alert counts for /health."""
        return {"waiting": len(self), "sent": self.sent_count, "dropped": self.dropped_count}

    def build_insert(self, alert: Alert) -> Statement:
        """Return the statement that stores `alert` across restarts."""
        return "REPLACE INTO outbox VALUES (?, ?, ?)", (self.name, _get_key(alert), json.dumps(alert))

    def enqueue(self, alert: Alert) -> None:
        """Queue an alert. If the queue is full, the oldest is dropped."""
        with self._changed:
            self._pending.append(alert)
            if len(self._pending) > MAX_PENDING_ALERTS:
                self._drop_alert(self._pending[0], "queue_full", f"{MAX_PENDING_ALERTS} alerts are pending")
            self._changed.notify_all()

    def close(self, deadline: float) -> None:
        """Stop when the queue is empty, or at `deadline` by `time.monotonic`. The rest is sent after the next start."""
        with self._changed:
            self._changed.wait_for(lambda: not self._pending, deadline - time.monotonic())
            self._stopped.set()
            self._changed.notify_all()

    def _deliver_alerts(self) -> None:
        retry_seconds = FIRST_RETRY_SECONDS
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pending or self._stopped.is_set())
                if self._stopped.is_set():
                    return
                alert = self._pending[0]
            try:
                self._receiver.send(alert)
            except RejectedError as error:
                self._drop_alert(alert, "rejected", str(error))
            except OSError as error:
                if not self.is_failing:
                    log.warning("Cannot deliver by %s: %s. Alerts stay queued, and are retried.", self.name, error)
                self.is_failing = True
                self._stopped.wait(retry_seconds)
                retry_seconds = min(2 * retry_seconds, MAX_RETRY_SECONDS)
            else:
                if self.is_failing:
                    log.info("Delivering by %s again.", self.name)
                self.is_failing = False
                self.sent_count += 1
                retry_seconds = FIRST_RETRY_SECONDS
                self._remove_alert(alert)

    def _drop_alert(self, alert: Alert, cause: str, detail: str) -> None:
        self._database.data_loss.report("alerts", cause, f"{self.name}: {detail}")
        self.dropped_count += 1
        self._remove_alert(alert)

    def _remove_alert(self, alert: Alert) -> None:
        with self._changed:
            if self._pending and self._pending[0] is alert and not self._stopped.is_set():
                self._database.write(
                    ("DELETE FROM outbox WHERE receiver = ? AND key = ?", (self.name, _get_key(alert)))
                )
                self._pending.popleft()
                self._changed.notify_all()


def _get_key(alert: Alert) -> str:
    return f"{alert['id']} {alert['type']}"
