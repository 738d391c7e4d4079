import csv
import json
import signal
import threading
import time
from base64 import b64encode
from collections import Counter
from contextlib import ExitStack
from datetime import datetime
from fractions import Fraction
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import urlopen

import av
import numpy as np
import pytest
from commands import find_free_port, is_listening, run_lowsight, wait_until
from media import create_image, decode_video, write_video
from media_server import run_media_server
from PIL import Image
from watch_rig import Receiver, start_broker, start_looping_camera, start_watch, subscribe_all

from pipeline.watch import read_watch_config
from pipeline.watch import watch as watch_function
from serve.apps.watch.scheduler import LoadMeter, RoundRobinScheduler
from serve.apps.watch.storage.data_loss import REPORT_INTERVAL_SECONDS
from serve.base.errors import LowsightError
from serve.detections import Detections
from serve.media.video.frame import Frame
from serve.stages.chain import StageChain

RULES = {
    "zones": {"drive": {"polygon": [[0, 0.5], [1, 0.5], [1, 1], [0, 1]], "classes": ["Lamps"]}},
    "lines": {"kerb": {"from": [0.5, 1], "to": [0.5, 0]}},
}


@pytest.fixture(scope="module")
def crossing_video(tmp_path_factory):
    def render_frame(index):
        return create_image(box=(14 * index + 10, 80, 14 * index + 50, 140))

    path = tmp_path_factory.mktemp("clip") / "passing.mp4"
    return write_video(path, rate=10, count=19, options={"g": "5", "bf": "0"}, get_frame=render_frame)


def write_config(directory, model, cameras, **settings):
    (directory / "cameras.yaml").write_text(
        json.dumps({"model": str(model), "cameras": cameras, "status_port": 0} | settings)
    )
    return directory / "cameras.yaml"


def read_table(output_directory, name="events.csv"):
    with (output_directory / name).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def fetch_status(port, path):
    try:
        with urlopen(f"http://127.0.0.1:{port}/{path}") as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()


def test_alerts_and_files_survive_receiver_outage_kill_and_camera_loss(
    tmp_path, blob_model, crossing_video, require_executable, monkeypatch
):
    for name in ("mediamtx", "mosquitto", "ffmpeg"):
        require_executable(name)
    rtsp = find_free_port()
    mqtt = find_free_port()
    status = find_free_port()
    output_directory = tmp_path / "out"
    monkeypatch.setenv("SECRET", "s3cret!")
    url = f"rtsp://admin:${{SECRET}}@127.0.0.1:{rtsp}/live"
    with ExitStack() as stack:
        stack.enter_context(run_media_server("rtsp", rtsp, "s3cret!"))
        stack.enter_context(start_broker(tmp_path, mqtt))
        messages = stack.enter_context(subscribe_all(mqtt))
        receiver = stack.enter_context(Receiver())
        camera = stack.enter_context(start_looping_camera(crossing_video, url.replace("${SECRET}", "s3cret!")))
        notify = {"webhook": receiver.url.replace("//", "//me:${SECRET}@"), "mqtt": f"mqtt://127.0.0.1:{mqtt}"}
        cameras = {"Tor Süd": {"url": url, "lost_seconds": 2} | RULES}
        config = {"model": str(blob_model), "cameras": cameras, "notify": notify, "status_port": status}
        receiver.is_responding.clear()
        log = stack.enter_context((tmp_path / "log").open("w"))
        service = stack.enter_context(start_watch(config, tmp_path, output_directory, stderr=log))

        def list_published():
            return [json.loads(payload) for topic, payload in messages if topic == "lowsight/events"]

        wait_until(lambda: {"start", "right"} <= {alert.get("direction", alert["type"]) for alert in list_published()})
        wait_until(lambda: ("lowsight/Tor Süd/zones/drive", "ON") in messages)
        assert (
            'lowsight_crossings_total{camera="Tor Süd",direction="right",line="kerb"}'
            in fetch_status(status, "metrics")[1]
        )
        assert 'lowsight_suppressed_total{camera="Tor Süd",reason="stationary"}' in fetch_status(status, "metrics")[1]
        with pytest.raises(LowsightError, match="Another `watch`"):
            watch_function(tmp_path / "cameras.yaml", output_directory)
        wait_until(lambda: any(b"moov" in clip.read_bytes() for clip in output_directory.glob("clips/**/*.mp4")))
        service.stop(kill=True)
        wait_until(lambda: ("lowsight/status", "offline") in messages)
        receiver.status = 503
        receiver.is_responding.set()
        wait_until(lambda: receiver.refused_count)
        receiver.status = 200
        service.start()
        # A file that the kill cut short counts as lost, which fails the health check for this long.
        timeout = 60 + REPORT_INTERVAL_SECONDS
        wait_until(lambda: is_listening(status) and fetch_status(status, "health")[0] == 200, timeout)
        camera.stop(kill=True)
        wait_until(lambda: "Tor Süd sends no frames" in fetch_status(status, "health")[1])
        assert fetch_status(status, "health")[0] == 503
        camera.start()
        wait_until(
            lambda: receiver.alerts and receiver.list_alerts("camera_back") and fetch_status(status, "health")[0] == 200
        )
        assert service.stop() == 0
        wait_until(lambda: messages.count(("lowsight/status", "offline")) == 2)

    rows = read_table(output_directory)
    expected_alerts = {
        (row["id"], kind) for row in rows for kind in {"stay": ["start", "end"]}.get(row["kind"], [row["kind"]])
    }
    for alerts in (receiver.alerts, list_published()):
        assert {(alert["id"], alert["type"]) for alert in alerts} == expected_alerts
        assert all(datetime.fromisoformat(alert["time"]).tzinfo and alert["camera"] == "Tor Süd" for alert in alerts)
    assert {kind for _, kind in expected_alerts} == {"start", "end", "cross", "camera_lost", "camera_back"}
    assert receiver.last_request == ("/hook", f"Basic {b64encode(b'me:s3cret!').decode()}")
    counts = [alert["count"] for alert in receiver.list_alerts("cross") if alert["direction"] == "right"]
    assert max(counts) == sum(row["direction"] == "right" for row in rows)
    assert all((output_directory / row["snapshot"]).is_file() for row in rows if row["rule"])
    assert decode_video(output_directory / next(row["recording"] for row in rows if row["recording"]))
    entities = [json.loads(payload) for topic, payload in messages if topic.startswith("homeassistant/")]
    assert {entity["name"] for entity in entities} == {"Connected", "Snapshot", "drive", "kerb left", "kerb right"}
    assert {entity.get("state_topic") or entity["image_topic"] for entity in entities} <= dict(messages).keys()
    assert all(topic.isascii() and " " not in topic for topic, _ in messages if topic.startswith("homeassistant/"))
    assert not any(b"s3cret" in path.read_bytes() for path in [tmp_path / "log", *output_directory.glob("events.*")])


def test_a_parked_object_does_not_alert_again_after_a_restart(tmp_path, blob_model, crossing_video):
    cameras = {"yard": {"url": write_video(tmp_path / "parked.mp4").name}, "gate": {"url": str(crossing_video)} | RULES}
    for _ in range(2):
        watch_function(write_config(tmp_path, blob_model, cameras), tmp_path / "out")
    rows = read_table(tmp_path / "out")
    assert Counter(row["rule"] for row in rows) == {"picture": 1, "drive": 2, "kerb": 2}
    assert (tmp_path / "out" / "events.html").read_text().count("lamp crossed kerb to the right") == 2


def test_a_suppressed_crossing_is_stored_and_not_counted(tmp_path, blob_model, crossing_video):
    camera = {"url": str(crossing_video), "lines": RULES["lines"], "ignore": [[0, 0], [1, 0], [1, 1], [0, 1]]}
    watch_function(write_config(tmp_path, blob_model, {"gate": camera}), tmp_path / "out")
    assert read_table(tmp_path / "out") == []
    (row,) = read_table(tmp_path / "out", "suppressed.csv")
    assert (row["rule"], row["direction"], row["reason"]) == ("kerb", "right", "ignore")
    assert (tmp_path / "out" / row["snapshot"]).is_file()
    assert "lamp crossed kerb to the right" in (tmp_path / "out/events.html").read_text()


def test_a_signal_during_a_finalizer_stops_the_service(tmp_path, blob_model, monkeypatch):
    class Finalizer:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    finalizers = [Finalizer()]
    ticks = []
    monkeypatch.setattr(LoadMeter, "update_rates", lambda _: ticks.append(finalizers.clear()))
    with Receiver() as receiver:  # It serves no video, so the camera is retried.
        watch_function(write_config(tmp_path, blob_model, {"gate": {"url": receiver.url}}), tmp_path / "out", 10)
    assert len(ticks) == 1
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_directory_with_other_files_is_rejected(tmp_path, blob_model, crossing_video):
    with pytest.raises(LowsightError, match="Choose another --out"):
        watch_function(write_config(tmp_path, blob_model, {"gate": {"url": str(crossing_video)}}), tmp_path)


def test_check_draws_the_shapes(tmp_path, blob_model, crossing_video):
    watch_function(
        write_config(tmp_path, blob_model, {"a": {"url": str(crossing_video)} | RULES}), tmp_path / "o", check=True
    )
    rgb = np.array(Image.open(tmp_path / "o" / "check" / "a.jpg"), int)
    assert rgb[680, 1100, 1] > rgb[680, 1100, 0] + 30 and np.ptp(rgb[100, 1100]) < 5


def test_all_config_errors_are_reported_without_passwords(tmp_path, blob_model):
    gate = {"url": "rstp://admin:s3cret@camera/live", "zone": {}, "ignore": [[[0, 0], [0.5, 0.5], [1, 1]]]}
    gate["zones"] = {"drive": {"polygon": [[0, 0], [640, 0], [1, 1]], "classes": ["lump"]}}
    yard = {"url": "rtsp://admin:${NOT_SET}@camera", "lines": {"kerb": {"from": [0, 0], "to": [0, 0]}}}
    settings = {"notify": {"webhook": "http://a:s3cret@b:99999", "mqtt": "broker"}, "retain": {"days": 0}}
    config = write_config(tmp_path, blob_model, {"gate": gate, "../yard": yard}, **settings)
    message = run_lowsight("watch", config, "--check", expect_failure=True, cwd=tmp_path).stderr
    causes = "protocols", "gate.zone: unknown", "one line", "from 0 to 1", "'lamp'?", "NOT_SET", "different", "a name"
    assert [cause for cause in (*causes, "webhook", "mqtt", "retain.days") if cause not in message] == []
    assert "s3cret" not in message


def test_keys_left_empty_count_as_absent(tmp_path, blob_model):
    (tmp_path / "c.yaml").write_text(f"model: {blob_model}\ncameras:\n  1:\n    url: 0\n    zones:\nnotify:\n")
    assert list(read_watch_config(tmp_path / "c.yaml").cameras["1"].zones) == ["picture"]


def test_overloaded_cameras_are_scheduled_round_robin():
    served = []
    scheduler = RoundRobinScheduler(1)

    def detect(image, _):
        others = min(2, sum(served.count(width) < 20 for width in (16, 32, 48) if width != image.width))
        wait_until(lambda: scheduler.pool._work_queue.qsize() >= others)
        served.append(image.width)
        return Detections.empty()

    chain = StageChain(detect, 1, ["lamp"], np.ones(1, np.float32), [scheduler])
    videos = [[Frame(i, Fraction(i), av.VideoFrame(width, 16)) for i in range(20)] for width in (16, 32, 48)]
    threads = [threading.Thread(target=list, args=(chain(video, lambda: None),)) for video in videos]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert len(set(served[:3])) == 3 and served == served[:3] * 20


@pytest.mark.parametrize(("dropped", "is_overloaded"), [(5, False), (200, True)])
def test_overload_is_logged(info_log, monkeypatch, dropped, is_overloaded):
    meter = LoadMeter([SimpleNamespace(name="gate", frame_count=60, dropped_count=dropped)])
    later = time.monotonic() + 20
    monkeypatch.setattr(time, "monotonic", lambda: later)
    meter.update_rates()
    assert meter.is_overloaded == ("Overloaded" in info_log.text) == is_overloaded
