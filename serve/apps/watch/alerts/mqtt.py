"""Publishing alerts and states to an MQTT broker."""

import hashlib
import json
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from paho.mqtt.client import Client, MQTTMessage, MQTTMessageInfo
from paho.mqtt.enums import CallbackAPIVersion

from serve.apps.watch.alerts import home_assistant
from serve.apps.watch.alerts.outbox import MAX_RETRY_SECONDS, Alert
from serve.apps.watch.config import CameraConfig
from serve.base.console import log
from serve.media.video.address import Address

DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
KEEPALIVE_SECONDS = 15
ACK_TIMEOUT_SECONDS = 5


class Broker:
    """An MQTT client that reconnects automatically. Its last will sets the service's status to `offline`."""

    name = "mqtt"

    def __init__(self, address: Address, cameras: Mapping[str, CameraConfig], output_directory: Path) -> None:
        url = urlsplit(address.url)
        self._address = address
        self._prefix = url.path.strip("/") or "lowsight"
        self._status_topic = f"{self._prefix}/status"
        self._output_directory = output_directory
        self._restarts = home_assistant.RestartTracker()
        self._published: dict[str, str] = {}
        self._unacknowledged: tuple[Alert, MQTTMessageInfo] | None = None
        self._was_refused = False
        self._has_connected = threading.Event()
        # The client id is stable, or the previous connection's will could arrive after the new `online`.
        identity = ascii((socket.gethostname(), output_directory.resolve()))
        self._client_id = f"lowsight{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
        self._discovery = home_assistant.build_discovery_messages(self._prefix, self._client_id, cameras)
        self._client = client = Client(CallbackAPIVersion.VERSION2, self._client_id)
        if url.username:
            client.username_pw_set(unquote(url.username), url.password and unquote(url.password))
        if url.scheme == "mqtts":
            client.tls_set()
        client.will_set(self._status_topic, "offline", qos=1, retain=True)
        client.reconnect_delay_set(1, MAX_RETRY_SECONDS)
        client.on_connect = self._on_connect
        client.message_callback_add(home_assistant.STATUS_TOPIC, self._on_home_assistant_status)
        client.message_callback_add(home_assistant.DISCOVERY_TOPICS, self._on_discovery)
        client.connect_async(str(url.hostname), url.port or DEFAULT_PORTS[url.scheme], KEEPALIVE_SECONDS)
        client.loop_start()

    @property
    def is_connected(self) -> bool:
        """Whether the client is connected to the broker."""
        return self._client.is_connected()

    def check_home_assistant(self) -> None:
        """Raise `OSError` while Home Assistant restarts."""
        if self._restarts.is_restarting:
            raise OSError(f"Home Assistant has published `offline` on {home_assistant.STATUS_TOPIC}")

    def send(self, alert: Alert) -> None:
        """Publish `alert`, and wait for the broker's acknowledgement."""
        self._has_connected.wait(ACK_TIMEOUT_SECONDS)
        if not self.is_connected:
            raise OSError(f"there is no connection to {self._address}")
        # The client retransmits an unacknowledged message, so it is not published again.
        if not self._unacknowledged or self._unacknowledged[0] is not alert:
            self.check_home_assistant()
            self._restarts.record_alert(alert)
            self._unacknowledged = alert, self._publish_alert(alert)
        try:
            self._unacknowledged[1].wait_for_publish(ACK_TIMEOUT_SECONDS)
            if self._unacknowledged[1].is_published():
                return
        except (RuntimeError, ValueError):  # The connection dropped just before publishing.
            self._unacknowledged = None
        raise OSError(f"{self._address} did not acknowledge an alert")

    def publish_states(self, cameras: Mapping[str, Any]) -> None:
        """Publish the states in `cameras` that have changed, as retained messages."""
        published = self._published
        for topic, state in home_assistant.list_states(cameras):
            if self.is_connected and published.get(topic) != state:
                published[topic] = state
                self._client.publish(f"{self._prefix}/{topic}", state, retain=True)

    def close(self) -> None:
        """Publish `offline` and disconnect. A broker sends no will after a clean disconnect."""
        with suppress(RuntimeError, ValueError):
            self._client.publish(self._status_topic, "offline", qos=1, retain=True).wait_for_publish(1)
        was_connected = self.is_connected
        self._client.disconnect()
        if was_connected:
            self._client.loop_stop()  # Waits until the queued messages are sent.

    def _publish_alert(self, alert: Alert) -> MQTTMessageInfo:
        """Publish the snapshot first, so that an automation that the alert triggers finds it in the image entity."""
        if alert.get("snapshot") and alert["type"] != "end":
            with suppress(OSError):  # Retention may have deleted it.
                jpeg = (self._output_directory / alert["snapshot"]).read_bytes()
                # At QoS 0, so that an image over the broker's size limit is not retried for ever.
                self._client.publish(f"{self._prefix}/{alert['camera']}/snapshot", jpeg, retain=True)
        return self._client.publish(f"{self._prefix}/events", json.dumps(alert), qos=1)

    def _on_connect(self, client: Client, _user: Any, _flags: Any, reason: Any, _properties: Any) -> None:
        if reason.is_failure and not self._was_refused:
            log.warning("%s refused the connection: %s. Check the user and password.", self._address, reason)
        self._was_refused = reason.is_failure
        if not reason.is_failure:
            self._published = {}  # A broker that restarted may have lost what it retained.
            for topic, payload in (self._discovery | {self._status_topic: "online"}).items():
                client.publish(topic, payload, retain=True)
            self._restarts.reset_status()
            client.subscribe([(home_assistant.STATUS_TOPIC, 0), (home_assistant.DISCOVERY_TOPICS, 0)])
            self._has_connected.set()

    def _on_home_assistant_status(self, _client: Client, _user: Any, message: MQTTMessage) -> None:
        if message.payload == b"offline":
            self._restarts.mark_offline(message.retain)
        elif message.payload == b"online":
            for alert in self._restarts.mark_online():
                self._publish_alert(alert)

    def _on_discovery(self, client: Client, _user: Any, message: MQTTMessage) -> None:
        """Delete the retained entities of cameras, zones and lines that are no longer configured."""
        if message.topic not in self._discovery and message.retain:
            topics = home_assistant.find_managed_topics(message.topic, message.payload, self._prefix, self._client_id)
            for topic in topics:
                client.publish(topic, retain=True)
        elif message.topic in self._discovery and not message.payload:  # Another service shares the prefix.
            client.publish(message.topic, self._discovery[message.topic], retain=True)
            self._published = {}
