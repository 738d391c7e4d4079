"""A full disk never stops alerts, and every loss is reported."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import av
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from visits import write_visits
from watch_rig import Receiver

from pipeline.watch import watch
from serve.apps.watch import service, sink
from serve.apps.watch.config import RetainConfig
from serve.apps.watch.status import format_metrics
from serve.apps.watch.storage import database as database_module
from serve.apps.watch.storage.clips import CameraClipRecorder
from serve.apps.watch.storage.database import Database, build_state_update
from serve.apps.watch.storage.directory import claim_directory
from serve.apps.watch.storage.files import FileStore
from serve.apps.watch.storage.retention import enforce_limits
from serve.events import clips

IMAGE = np.zeros((8, 8, 3), np.uint8)


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path)) as database:
        yield database


@pytest.fixture
def small_disk(tmp_path):
    path = tmp_path / "disk"
    path.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", path]
    if sys.platform != "linux" or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs permission to mount a tmpfs")
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


def fill_disk(directory):
    with suppress(OSError):
        (directory / "filler").write_bytes(bytes(shutil.disk_usage(directory).total))


def get_counts(database):
    return {(loss["kind"], loss["cause"]): loss["count"] for loss in database.data_loss.get_totals()}


@pytest.mark.parametrize("is_restart", [False, True])
def test_alerts_are_sent_when_the_disk_is_full_at_startup(tmp_path, small_disk, blob_model, is_restart):
    write_visits(tmp_path / "in.mp4", 5, [(1, 4)], speed=30)
    with Receiver() as receiver:
        config = {"model": str(blob_model), "status_port": 0, "cameras": {"gate": {"url": "in.mp4"}}}
        (tmp_path / "cameras.yaml").write_text(json.dumps(config | {"notify": {"webhook": receiver.url}}))
        if is_restart:
            watch(tmp_path / "cameras.yaml", small_disk / "out")
            receiver.alerts.clear()
        fill_disk(small_disk)
        watch(tmp_path / "cameras.yaml", small_disk / "out")
    assert [alert["type"] for alert in receiver.alerts] == ["start", "end"]


@pytest.mark.parametrize(
    ("module", "name", "kind"), [(sink, "draw_observation", "snapshots"), (clips, "Clip", "clips")]
)
def test_an_exception_in_a_snapshot_or_clip_loses_no_alert(
    tmp_path, blob_model, monkeypatch, info_log, module, name, kind
):
    def raise_error(*_):
        raise ValueError("unsupported")

    monkeypatch.setattr(module, name, raise_error)
    write_visits(tmp_path / "in.mp4", 5, [(1, 4)], speed=30)
    with Receiver() as receiver:
        config = {"model": str(blob_model), "status_port": 0, "cameras": {"gate": {"url": "in.mp4"}}}
        (tmp_path / "cameras.yaml").write_text(json.dumps(config | {"notify": {"webhook": receiver.url}}))
        watch(tmp_path / "cameras.yaml", tmp_path / "out")
    assert [alert["type"] for alert in receiver.alerts] == ["start", "end"]
    assert f"Lost {kind} (write_failed" in info_log.text
    assert not list((tmp_path / "out").glob(f"{kind}/**/*.*"))


def test_losses_appear_in_health_and_metrics(tmp_path, blob_model, monkeypatch):
    write_visits(tmp_path / "in.mp4", 5, [(1, 4)], speed=30)
    config = {"model": str(blob_model), "cameras": {"gate": {"url": "in.mp4"}}}
    (tmp_path / "cameras.yaml").write_text(json.dumps(config))
    claim_directory(tmp_path / "out")
    (tmp_path / "out/snapshots").write_text("not a directory")
    statuses = []

    @contextmanager
    def capture_status(port, read_status):
        yield
        statuses.append(read_status())

    monkeypatch.setattr(service, "serve_status", capture_status)
    watch(tmp_path / "cameras.yaml", tmp_path / "out")
    (status,) = statuses
    assert not status["healthy"]
    assert any(problem.startswith("lost snapshots (write_failed)") for problem in status["problems"])
    families = text_string_to_metric_families(format_metrics(status))
    samples = {
        sample.name: (family.type, sample.labels, sample.value) for family in families for sample in family.samples
    }
    labels = {"kind": "snapshots", "cause": "write_failed"}
    assert samples["lowsight_data_lost_total"] == ("counter", labels, status["data_loss"][0]["count"])
    assert samples["lowsight_frames_total"] == ("counter", {"camera": "gate"}, 50)
    assert samples["lowsight_healthy"] == ("gauge", {}, 0)


def test_a_database_opened_on_a_full_disk_keeps_its_state_and_recovers(small_disk):
    with closing(Database(small_disk)) as database:
        database.write(build_state_update("before", 1))
    fill_disk(small_disk)
    with closing(Database(small_disk)) as database:
        assert database.load_state("before", None) == 1
        assert not database.write(build_state_update("during", 2))
        (small_disk / "filler").unlink()
        assert database.flush()
    with closing(Database(small_disk)) as database:
        assert [database.load_state(key, None) for key in ("before", "during")] == [1, 2]


def test_a_clip_that_fills_the_disk_is_reported(tmp_path, small_disk):
    with (
        closing(Database(small_disk)) as database,
        closing(FileStore(small_disk, database, RetainConfig())) as files,
    ):
        recorder = CameraClipRecorder(files)
        recorder.is_live = False
        with av.open(write_visits(tmp_path / "in.mp4", 20, [(1, 19)])) as container:
            for packet in container.demux():
                recorder.add_packet(packet)
        clip = recorder.record("clips/a.mp4", 0, 0)
        fill_disk(small_disk)
        clip.extend(0, 20)
        recorder.advance()
        assert get_counts(database)["clips", "write_failed"] == 1


def test_a_failed_snapshot_replacement_keeps_the_previous_file(small_disk):
    with closing(Database(small_disk)) as database:
        files = FileStore(small_disk, database, RetainConfig())
        assert files.save_image("snapshots/a.jpg", IMAGE)
        path = small_disk / "snapshots/a.jpg"
        expected = path.read_bytes()
        fill_disk(small_disk)
        assert not files.save_image("snapshots/a.jpg", IMAGE + 255)
        assert [file.read_bytes() for file in path.parent.iterdir()] == [expected]
        assert get_counts(database)["snapshots", "write_failed"] == 1


def test_a_log_on_a_full_disk_does_not_raise():
    code = "from serve.base.console import *; enable_console_logging(); log.warning('a'); log.info('b'); print('alive')"
    with Path("/dev/full").open("w") as full_device:
        result = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=full_device, text=True)
    assert result.stdout == "alive\n"


def test_low_disk_space_deletes_recent_files_last_and_reports_them(tmp_path, database, monkeypatch, info_log):
    def list_remaining(free_bytes):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: (10**8, 10**8 - free_bytes, free_bytes))
        enforce_limits(files, database)
        return [path.stem for path in tmp_path.glob("snapshots/*")]

    files = FileStore(tmp_path, database, RetainConfig())
    files.save_image("snapshots/old.jpg", IMAGE)
    later = time.monotonic() + 7200
    monkeypatch.setattr(time, "monotonic", lambda: later)
    files.save_image("snapshots/new.jpg", IMAGE)
    assert list_remaining(7 * 10**6) == ["new"]
    assert "snapshots/old.jpg: deleted early" in info_log.text
    assert list_remaining(10**6) == []
    assert not files.save_image("snapshots/skipped.jpg", IMAGE)
    assert get_counts(database) == {("snapshots", "low_disk"): 3}
    assert len(database.data_loss.get_problems()) == 1
    later += 60
    assert database.data_loss.get_problems() == []


def test_the_size_limit_is_counted_but_is_not_a_health_problem(tmp_path, database):
    files = FileStore(tmp_path, database, RetainConfig(gigabytes=0.001))
    files.create_file("clips/a.mp4").write_bytes(bytes(10**6))
    files.finish_file("clips/a.mp4")
    enforce_limits(files, database)
    assert get_counts(database) == {("clips", "size_limit"): 1}
    assert database.data_loss.get_problems() == []


def test_failed_writes_are_reported(tmp_path, database):
    files = FileStore(tmp_path, database, RetainConfig())
    (tmp_path / "snapshots").write_text("not a directory")
    assert not files.save_image("snapshots/a.jpg", IMAGE)
    assert CameraClipRecorder(files).record("clips/a.mp4", 0, 0) is None
    assert get_counts(database) == {("snapshots", "write_failed"): 1, ("clips", "no_video"): 1}


def test_dropped_database_writes_are_reported_and_logged_once(database, monkeypatch, info_log):
    monkeypatch.setattr(database_module, "MAX_PENDING_WRITES", 2)
    database.read("PRAGMA max_page_count = 1")
    for index in range(5):
        database.write(build_state_update(str(index), "x" * 10**5))
    assert get_counts(database) == {("database_writes", "queue_full"): 3}
    assert info_log.text.count("Lost database_writes") == 1
