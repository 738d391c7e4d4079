"""The events of all cameras, each stored atomically with its alert."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import datetime, timezone
from typing import Any

from pydantic import TypeAdapter

from serve.apps.watch.alerts.outbox import Alert, Outbox
from serve.apps.watch.storage.database import Database, Statement
from serve.events.event import Event

CROP_SUFFIX = ".crop.jpg"


@dataclass(frozen=True, kw_only=True)
class WatchEvent(Event):
    """A row of `watch`'s events.csv: one of `detect`'s, with the rule that it met."""

    id: str
    kind: str
    """`stay`, `cross`, `suppressed`, `camera_lost` or `camera_back`."""
    rule: str | None = None
    """The zone or line."""
    direction: str | None = None
    crop: str | None = None
    """Not stored: the report sets it if the file exists."""

    @property
    def thumbnail(self) -> str:
        return self.crop or self.snapshot

    @property
    def file_stem(self) -> str:
        """The path, without a suffix, of its files within snapshots/ and clips/. A file's events use the id's date."""
        date = self.first_clock or datetime.strptime(self.id[:8], "%Y%m%d")
        return f"{self.source}/{date:%Y-%m-%d}/{self.id}"

    @property
    def title(self) -> str:
        if self.direction:
            return f"{self.label} crossed {self.rule} to the {self.direction}"
        return f"{self.label} in {self.rule}" if self.rule else self.kind.replace("_", " ")


COLUMNS = [field.name for field in fields(WatchEvent) if field.name != "crop"]
_EVENT = TypeAdapter(WatchEvent)


def generate_event_id() -> str:
    """Return an id that sorts by time. Its random suffix keeps it unique if the clock or the directory is reset."""
    return f"{datetime.now(timezone.utc):%Y%m%dT%H%M%SZ}-{secrets.token_hex(6)}"


def parse_event_row(row: Any) -> WatchEvent:
    """Convert a row of the `events` table."""
    return _EVENT.validate_python(dict(row))


class EventLog:
    """Stores events and publishes their alerts. On creation, it ends the events that a killed process left open."""

    def __init__(self, database: Database, outboxes: Sequence[Outbox]) -> None:
        self._database = database
        self._outboxes = outboxes
        self.is_changed = True
        """The reports are out of date. The caller that rewrites them clears it."""
        for row in database.read("SELECT * FROM events WHERE is_open ORDER BY stored_at"):
            self.publish_event("end", parse_event_row(row))

    def publish_event(self, alert_type: str, event: WatchEvent, *statements: Statement, **details: Any) -> None:
        """Store `event`, its alert and `statements` in one transaction, and send the alert with `details` added."""
        alert = _build_alert(alert_type, event) | details
        inserts = [outbox.build_insert(alert) for outbox in self._outboxes]
        self._database.write(self._build_upsert(event, alert_type == "start"), *statements, *inserts)
        for outbox in self._outboxes:
            outbox.enqueue(alert)
        self.is_changed = True

    def store_event(self, event: WatchEvent, is_open: bool) -> None:
        """Store an event without an alert. If it `is_open` at the next start, it gets its `end` then."""
        self._database.write(self._build_upsert(event, is_open))
        self.is_changed |= not is_open

    def _build_upsert(self, event: WatchEvent, is_open: bool) -> Statement:
        row = {name: getattr(event, name) for name in COLUMNS}
        row = {name: value.isoformat() if isinstance(value, datetime) else value for name, value in row.items()}
        row |= {"is_open": is_open, "stored_at": self._database.get_time()}
        return f"REPLACE INTO events ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", list(row.values())


def _build_alert(alert_type: str, event: WatchEvent) -> Alert:
    local_time = (event.last_clock if alert_type == "end" else event.first_clock) or datetime.now().astimezone()
    alert: Alert = {"type": alert_type, "id": event.id, "camera": event.source}
    alert["time"] = local_time.isoformat(timespec="milliseconds")
    if not event.rule:
        return alert
    alert |= {"line": event.rule, "direction": event.direction} if event.direction else {"zone": event.rule}
    alert |= {"label": event.label, "score": round(event.best_score, 3), "track": event.track}
    alert |= {"snapshot": event.snapshot or None, "clip": event.recording}
    if alert_type == "end":
        alert["seconds"] = round(event.last_time - event.first_time, 1)
    return alert
