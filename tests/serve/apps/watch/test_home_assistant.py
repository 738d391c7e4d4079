"""Discovery, snapshots and restarts of Home Assistant, against mosquitto and a webhook server on loopback."""

import json
import subprocess
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from commands import find_free_port, wait_until
from paho.mqtt import publish
from watch_rig import Process, Receiver, subscribe_all

from serve.apps.watch.alerts import home_assistant
from serve.apps.watch.alerts.mqtt import Broker
from serve.apps.watch.alerts.webhook import Webhook
from serve.apps.watch.config import CameraConfig
from serve.media.video.address import Address

ALERT = {"type": "start", "id": "1", "camera": "gate", "snapshot": "a.jpg"}
MAX_PACKET_BYTES = 10_000


@pytest.fixture
def port(tmp_path, require_executable):
    port = find_free_port()
    settings = f"listener {port} 127.0.0.1\nallow_anonymous true\nlog_dest none\nmax_packet_size {MAX_PACKET_BYTES}\n"
    (tmp_path / "mosquitto.conf").write_text(settings)
    with Process(
        require_executable("mosquitto"), "-c", tmp_path / "mosquitto.conf", port=port, stderr=subprocess.DEVNULL
    ):
        yield port


def connect_broker(port, output_directory, camera="gate", zone="drive", prefix="lowsight"):
    """Return a connected `Broker` that has published its states and has received the retained messages."""
    config = CameraConfig(url="rtsp://127.0.0.1/unused", zones={zone: {"polygon": [[0, 0], [1, 0], [1, 1]]}})
    broker = Broker(Address(f"mqtt://127.0.0.1:{port}/{prefix}", "broker"), {camera: config}, output_directory)
    broker.send({"type": "camera_back", "id": "0", "camera": camera})
    broker.publish_states({camera: {"connected": True, "zones": {zone: 0}, "lines": {}}})
    return broker


def publish_message(port, topic, payload, retain=False):
    publish.single(topic, payload, qos=1, retain=retain, hostname="127.0.0.1", port=port)


def read_retained(port):
    with subscribe_all(port) as messages:
        publish_message(port, "marker", "")
        wait_until(lambda: ("marker", "") in messages)
    # The listener's session is persistent, so messages from before it subscribed again are superseded.
    return {topic: payload for topic, payload in dict(messages).items() if payload}


def list_entities(retained):
    return [json.loads(payload) for topic, payload in retained.items() if "/lowsight_" in topic]


def list_alert_ids(messages):
    return [json.loads(payload)["id"] for topic, payload in messages if topic == "lowsight/events"]


def wait_for_status(port, broker, status):
    publish_message(port, "homeassistant/status", status)
    wait_until(lambda: broker._restarts._is_offline == (status == "offline"))


def test_the_snapshot_precedes_its_alert_and_zones_depend_on_the_camera(port, tmp_path):
    (tmp_path / "a.jpg").write_text("JPEG")
    with subscribe_all(port) as messages, closing(connect_broker(port, tmp_path)) as broker:
        broker.send(ALERT)
        wait_until(lambda: "1" in list_alert_ids(messages))
    entities = {entity["name"]: entity for entity in list_entities(dict(messages))}
    snapshot_index = messages.index((entities["Snapshot"]["image_topic"], "JPEG"))
    assert snapshot_index < messages.index(("lowsight/events", json.dumps(ALERT)))
    assert entities["drive"]["availability_mode"] == "all"
    assert entities["drive"]["availability"] == [
        {"topic": "lowsight/status"},
        {"topic": entities["Connected"]["state_topic"], "payload_available": "ON", "payload_not_available": "OFF"},
    ]
    assert entities["Connected"]["availability"] == [{"topic": "lowsight/status"}]


@pytest.mark.parametrize("snapshot_bytes", [None, 2 * MAX_PACKET_BYTES])
def test_a_missing_or_oversized_snapshot_does_not_block_its_alert(port, tmp_path, snapshot_bytes):
    if snapshot_bytes:
        (tmp_path / "a.jpg").write_bytes(bytes(snapshot_bytes))
    with subscribe_all(port) as messages, closing(connect_broker(port, tmp_path)) as broker:
        broker.send(ALERT)
        wait_until(lambda: "1" in list_alert_ids(messages))


@pytest.mark.parametrize(
    ("change", "directory_name", "stale_topic"),
    [
        ({"zone": "porch"}, ".", "lowsight/gate/zones/drive"),
        ({"camera": "yard"}, "new", "lowsight/gate/"),
        ({"prefix": "site"}, ".", "lowsight/gate/"),
    ],
)
def test_stale_entities_are_deleted_and_others_stay(port, tmp_path, change, directory_name, stale_topic):
    foreign = {"homeassistant/sensor/a/config": "not JSON", "homeassistant/sensor/b/config": "[1]"}
    for topic, payload in foreign.items():
        publish_message(port, topic, payload, retain=True)
    connect_broker(port, tmp_path / "other", prefix="other").close()
    connect_broker(port, tmp_path).close()
    connect_broker(port, tmp_path / directory_name, **change).close()
    retained = read_retained(port)
    assert stale_topic not in json.dumps(retained)
    assert len(list_entities(retained)) == 6
    assert foreign.items() <= retained.items()


def test_an_entity_from_the_previous_discovery_format_is_deleted(port, tmp_path):
    topic = "lowsight/gate/zones/old"
    entity = {"state_topic": topic, "availability_topic": "lowsight/status", "device": {}}
    discovery_topic = f"homeassistant/binary_sensor/{home_assistant._hash_topic(topic)}/config"
    publish_message(port, discovery_topic, json.dumps(entity), retain=True)
    connect_broker(port, tmp_path).close()
    assert discovery_topic not in read_retained(port)


def test_a_running_service_with_the_same_prefix_keeps_its_entities(port, tmp_path):
    with closing(connect_broker(port, tmp_path / "a")), closing(connect_broker(port, tmp_path / "b", camera="yard")):
        time.sleep(0.5)
        wait_until(lambda: len(list_entities(read_retained(port))) == 6)


def test_alerts_wait_between_the_will_and_the_birth_message(port, tmp_path):
    with subscribe_all(port) as messages, closing(connect_broker(port, tmp_path)) as broker, Receiver() as receiver:
        webhook = Webhook(Address(receiver.url.replace("/hook", "/api/webhook/a"), "webhook"), broker)
        wait_for_status(port, broker, "offline")
        for destination in (broker, webhook):
            with pytest.raises(OSError, match="offline"):
                destination.send(ALERT)
        Webhook(Address(receiver.url, "another program"), broker).send(ALERT)
        wait_for_status(port, broker, "online")
        broker.send(ALERT)
        webhook.send(ALERT)
        wait_until(lambda: "1" in list_alert_ids(messages))
    assert list_alert_ids(messages) == ["0", "1"]
    assert len(receiver.alerts) == 2


def test_alerts_are_repeated_if_home_assistant_connects_after_the_service(port, tmp_path):
    with subscribe_all(port) as messages, closing(connect_broker(port, tmp_path)):
        publish_message(port, "homeassistant/status", "online")
        wait_until(lambda: list_alert_ids(messages) == ["0", "0"])


def test_a_long_outage_delays_no_other_subscriber_and_loses_no_alert(port, tmp_path, monkeypatch):
    monkeypatch.setattr(home_assistant, "RESTART_TIMEOUT_SECONDS", 0)
    with subscribe_all(port) as messages, closing(connect_broker(port, tmp_path)) as broker:
        wait_for_status(port, broker, "offline")
        broker.send(ALERT)
        wait_for_status(port, broker, "online")
        wait_until(lambda: list_alert_ids(messages) == ["0", "1", "1"])


def test_200_from_an_unregistered_webhook_is_no_delivery():
    """As in Home Assistant's `async_handle_webhook`, an unregistered webhook reads up to 64 bytes."""
    alerts = []
    is_registered = threading.Event()
    has_answered = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            if is_registered.is_set():
                alerts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            else:
                self.rfile.read1(64)
            self.send_response(200)
            self.end_headers()
            has_answered.set()

        def do_HEAD(self):
            has_answered.wait(2)  # Stands in for the single event loop.
            self.send_error(404)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        webhook = Webhook(Address(f"http://127.0.0.1:{server.server_port}/api/webhook/a", "webhook"))
        with pytest.raises(OSError, match="did not read the alert"):
            webhook.send(ALERT)
        is_registered.set()
        webhook.send(ALERT)
        server.shutdown()
    assert alerts == [ALERT]
