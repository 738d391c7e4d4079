import time
from contextlib import closing
from datetime import datetime
from fractions import Fraction

import av
import numpy as np
import pytest
from commands import wait_until
from media import create_scene
from watch_rig import Receiver

from serve.apps.watch.alerts import outbox
from serve.apps.watch.alerts.webhook import Webhook
from serve.apps.watch.config import NotifyConfig, RetainConfig
from serve.apps.watch.storage.database import Database, build_state_update
from serve.apps.watch.storage.events import EventLog, WatchEvent
from serve.apps.watch.storage.files import FileStore
from serve.apps.watch.storage.retention import enforce_limits
from serve.apps.watch.storage.samples import FrameSampler
from serve.media.video.frame import Frame


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path)) as opened:
        yield opened


def create_event(name):
    now = datetime.now().astimezone()
    return WatchEvent("gate", 1, "car", 0, 0, 0, 1, "", now, now, id=name, kind="stay", rule="drive")


def test_retention_deletes_the_oldest_indexed_files(tmp_path, database):
    files = FileStore(tmp_path, database, RetainConfig(gigabytes=0.005))
    files.save_image("footage/gate/a.jpg", np.array(create_scene(0)))
    for number in range(8):
        files.create_file(f"clips/{number}.mp4").write_bytes(bytes(10**6))
        if number:
            files.finish_file(f"clips/{number}.mp4")
    (tmp_path / "clips" / "0-mine.mp4").write_bytes(b"mine")
    enforce_limits(FileStore(tmp_path, database, RetainConfig(gigabytes=0.005)), database)  # As after a kill.
    assert sorted(path.stem for path in (tmp_path / "clips").iterdir()) == ["0-mine", "4", "5", "6", "7"]
    assert (tmp_path / "footage/gate/a.jpg").exists()


def test_retention_deletes_expired_events_and_files_but_not_open_events(tmp_path, database, monkeypatch):
    files = FileStore(tmp_path, database, RetainConfig())
    log = EventLog(database, [])
    files.save_image("footage/old.jpg", np.array(create_scene(0)))
    log.publish_event("end", create_event("ended"))
    log.publish_event("start", create_event("open"))
    assert not enforce_limits(files, database)
    later = time.monotonic() + 8 * 86400
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert enforce_limits(files, database)
    assert [row["id"] for row in database.read("SELECT id FROM events")] == ["open"]
    assert not (tmp_path / "footage").exists()


TODAY = 1.8e9
DAY = 86400


@pytest.mark.parametrize(
    ("runs", "expected_indices"),
    [
        ([[100, TODAY], [TODAY + 60]], [0, 1, 2]),
        ([[TODAY], [100], [TODAY + 60]], [0, 1, 2]),
        ([[TODAY, TODAY + 30 * DAY], [TODAY + 31 * DAY]], [0, 1, 2]),
        ([[TODAY], [TODAY + 8 * DAY]], [1]),
    ],
    ids=["set after boot", "unset in one run", "jumps forward", "one week of downtime"],
)
def test_clock_changes_do_not_affect_retention_or_order(tmp_path, monkeypatch, runs, expected_indices):
    numbers = iter(range(3))
    for wall_times in runs:
        monkeypatch.setattr(time, "time", lambda now=wall_times[0]: now)
        with closing(Database(tmp_path)) as database:
            files = FileStore(tmp_path, database, RetainConfig())
            log = EventLog(database, [])
            for wall_time, number in zip(wall_times, numbers, strict=False):
                monkeypatch.setattr(time, "time", lambda now=wall_time: now)
                files.save_image(str(number) + ".jpg", np.zeros((8, 8, 3), np.uint8))
                log.publish_event("end", create_event(str(number)))
                enforce_limits(files, database)
            events = [int(row[0]) for row in database.read("SELECT id FROM events ORDER BY stored_at")]
    assert events == expected_indices == sorted(int(path.stem) for path in tmp_path.glob("*.jpg"))


def test_writes_are_queued_while_the_disk_is_full(database):
    database.read("PRAGMA max_page_count = 1")
    assert not database.write(build_state_update("big", "x" * 10**5))
    database.read("PRAGMA max_page_count = 10000")
    assert database.flush() and len(database.load_state("big", "")) == 10**5


def test_frames_for_training_are_bounded_varied_and_from_every_hour(tmp_path, database):
    files = FileStore(tmp_path, database, RetainConfig())
    changing = FrameSampler("changing", database, files)
    frozen = FrameSampler("frozen", database, files)
    for hour in range(24 * 3):
        for sampler, seed in ((changing, hour), (frozen, 0)):
            image = av.VideoFrame.from_ndarray(np.array(create_scene(seed)), format="rgb24")
            sampler.sample_frame(Frame(0, Fraction(0), image), False, now=1.7e9 + 3600 * hour)
    hours = [path.name.split("-")[2][:2] for path in (tmp_path / "footage" / "changing").iterdir()]
    assert sorted(map(int, hours)) == sorted([*range(24)] * 2)
    assert len(list((tmp_path / "footage" / "frozen").iterdir())) == 1


def test_outbox_is_bounded_ordered_and_persistent(database, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_PENDING_ALERTS", 3)
    with Receiver() as receiver:
        webhook = Webhook(NotifyConfig(webhook=receiver.url).webhook)
        receiver.status = 302
        first = outbox.Outbox(webhook, database)
        log = EventLog(database, [first])
        for name in "01234":
            log.publish_event("end", create_event(name))
        wait_until(lambda: first.is_failing)
        first.close(0)
        receiver.status = 200
        outbox.Outbox(webhook, database).close(time.monotonic() + 60)
    assert sorted({alert["id"] for alert in receiver.alerts}) == ["2", "3", "4"]
    assert first.dropped_count == 2
    assert [alert["id"] for alert in receiver.alerts][-2:] == ["3", "4"]
    assert not database.read("SELECT * FROM outbox")


def test_rejected_alert_is_dropped_without_retry(database):
    with Receiver() as receiver:
        queue = outbox.Outbox(Webhook(NotifyConfig(webhook=receiver.url).webhook), database)
        receiver.status = 422
        queue.enqueue({"id": 1, "type": "end"})
        queue.close(time.monotonic() + 60)
    assert (len(queue), queue.dropped_count, receiver.refused_count) == (0, 1, 1)
