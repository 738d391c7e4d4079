"""Home Assistant over MQTT: a device for each camera, and the alerts that it misses while it restarts."""

import hashlib
import json
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from serve.apps.watch.alerts.outbox import MAX_PENDING_ALERTS, Alert
from serve.apps.watch.config import CameraConfig

DISCOVERY_TOPICS = "homeassistant/+/+/config"
STATUS_TOPIC = "homeassistant/status"
# Home Assistant may never return, and the broker's other subscribers need the alerts too.
RESTART_TIMEOUT_SECONDS = 600


class RestartTracker:
    """Follows Home Assistant's birth and will messages. Its MQTT session is clean, so the broker queues nothing."""

    def __init__(self) -> None:
        self._is_offline = False
        self._deadline = 0.0
        self._missed_alerts: deque[Alert] = deque(maxlen=MAX_PENDING_ALERTS)

    @property
    def is_restarting(self) -> bool:
        """Whether it went offline less than `RESTART_TIMEOUT_SECONDS` ago."""
        return self._is_offline and time.monotonic() < self._deadline

    @property
    def _may_be_offline(self) -> bool:
        return self._is_offline or time.monotonic() < self._deadline

    def reset_status(self) -> None:
        """Mark the status as unknown on connecting. It is not retained, and Home Assistant may connect later."""
        if not self._may_be_offline:
            self._missed_alerts.clear()
        self._is_offline = False
        self._deadline = time.monotonic() + RESTART_TIMEOUT_SECONDS

    def record_alert(self, alert: Alert) -> None:
        """Keep a published alert for replay if Home Assistant may be offline."""
        if self._may_be_offline:
            self._missed_alerts.append(alert)

    def mark_offline(self, is_retained: bool) -> None:
        """Handle Home Assistant's will message."""
        if not self._is_offline and not is_retained:  # It was online until now.
            self._missed_alerts.clear()
        self._is_offline = True
        self._deadline = time.monotonic() + RESTART_TIMEOUT_SECONDS

    def mark_online(self) -> list[Alert]:
        """Handle its birth message, and return the published alerts that it may have missed."""
        missed_alerts = list(self._missed_alerts) if self._may_be_offline else []
        self._missed_alerts.clear()
        self._is_offline = False
        self._deadline = 0.0
        return missed_alerts


def build_discovery_messages(prefix: str, client_id: str, cameras: Mapping[str, CameraConfig]) -> dict[str, str]:
    """Return the retained payload for each discovery topic. `prefix` starts the service's own topics."""
    messages = {}
    for camera, config in cameras.items():
        base_topic = f"{prefix}/{camera}"
        device = {"identifiers": [_hash_topic(base_topic)], "name": camera, "model": "Lowsight"}
        for component, subtopic, settings in _list_entities(config):
            topic = f"{base_topic}/{subtopic}"
            availability = [{"topic": f"{prefix}/status"}]
            if subtopic not in ("connected", "snapshot"):
                availability.append(
                    {"topic": f"{base_topic}/connected", "payload_available": "ON", "payload_not_available": "OFF"}
                )
            payload = settings | {
                "unique_id": _hash_topic(topic),
                "image_topic" if component == "image" else "state_topic": topic,
                "availability": availability,
                "availability_mode": "all",
                "device": device | {"serial_number": client_id},
                "origin": {"name": "Lowsight"},
            }
            messages[f"homeassistant/{component}/{_hash_topic(topic)}/config"] = json.dumps(payload)
    return messages


def find_managed_topics(discovery_topic: str, payload: bytes | bytearray, prefix: str, client_id: str) -> list[str]:
    """Return an entity's discovery and state topics if it was published with `prefix` or by `client_id`."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):  # Other programs publish anything here.
        entity = json.loads(payload)
        topic = entity.get("state_topic") or entity["image_topic"]
        # Entities from earlier releases have `availability_topic`, and no serial number.
        status_topic = entity.get("availability_topic") or entity["availability"][0]["topic"]
        is_managed = status_topic == f"{prefix}/status" or entity["device"].get("serial_number") == client_id
        if is_managed and discovery_topic.split("/")[2] == _hash_topic(topic):
            return [discovery_topic, topic]
    return []


def list_states(cameras: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each sensor's topic, without the prefix, and its state, given the cameras' statuses."""
    for camera, status in cameras.items():
        # First, so that a lost camera's zones are unavailable before they clear.
        yield f"{camera}/connected", "ON" if status["connected"] else "OFF"
        for zone, objects in status["zones"].items():
            yield f"{camera}/zones/{zone}", "ON" if objects else "OFF"
        for line, counts in status["lines"].items():
            yield from ((f"{camera}/lines/{line}/{side}", str(count)) for side, count in counts.items())


def _list_entities(config: CameraConfig) -> Iterator[tuple[str, str, dict[str, Any]]]:
    yield "binary_sensor", "connected", {"name": "Connected", "device_class": "connectivity"}
    yield "image", "snapshot", {"name": "Snapshot", "content_type": "image/jpeg"}
    for zone in config.zones:
        yield "binary_sensor", f"zones/{zone}", {"name": zone, "device_class": "occupancy"}
    for name, line in config.lines.items():
        for side in line.directions:
            yield "sensor", f"lines/{name}/{side}", {"name": f"{name} {side}", "state_class": "total_increasing"}


def _hash_topic(topic: str) -> str:
    """Return an entity id. Discovery topics allow only ASCII letters, digits, underscores and hyphens."""
    return f"lowsight_{hashlib.sha256(topic.encode()).hexdigest()[:16]}"
