"""Run `watch` on eight cameras through kills, outages and a disk that fills, and check that it loses nothing.

PYTHONPATH=tests/support python benchmarks/watch_soak.py SMALL_DISK [--minutes 30]

SMALL_DISK is an empty file system that may be filled: mount -t tmpfs -o size=32m tmpfs SMALL_DISK
Kills stop after 60% of the time, so that one process's memory can be measured over the rest.
"""

import argparse
import csv
import json
import random
import shutil
import sqlite3
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import psutil
from blob_model import write_blob_model
from commands import find_free_port
from media import create_scene, write_video
from media_server import run_media_server
from watch_rig import Receiver, start_broker, start_looping_camera, start_watch, subscribe_all

CAMERA_COUNT = 8
RATE = 5
CLIP_SECONDS = 20
LIMIT_BYTES = 10**7
MAX_DISK_BYTES = 10**8
LEFT_FREE_BYTES = 200_000
KILL_PHASE_FRACTION = 0.6
MAX_GROWTH_MB = 10
LAST_SECONDS = 180
RULES = {
    "zones": {"yard": {"polygon": [[0.2, 0], [0.8, 0], [0.8, 1], [0.2, 1]]}},
    "lines": {"gate": {"from": [0.5, 0], "to": [0.5, 1]}},
}


def render_frame(index: int) -> np.ndarray:
    rgb = np.array(create_scene(0, (160, 96), level=80, spread=40))
    if 0 <= (left := 6 * (index - 5 * RATE)) < 140:
        rgb[30:70, left : left + 20] = 255
    return rgb


def read_stored_events(output_directory: Path) -> dict[str, str]:
    with closing(sqlite3.connect(f"file:{output_directory}/events.db?mode=ro", uri=True)) as database:
        return dict(database.execute("SELECT id, kind FROM events"))


def get_directory_size(directory: Path) -> int:
    total = 0
    with suppress(FileNotFoundError):
        for path in directory.rglob("*.*"):
            with suppress(FileNotFoundError):
                total += path.stat().st_size
    return total


def get_alert_age(alert: dict) -> float:
    return time.time() - datetime.fromisoformat(alert["time"]).timestamp()


def is_playable(clip: Path) -> bool:
    with suppress(av.FFmpegError, IndexError), av.open(clip) as video:
        return any(True for _ in video.decode(video=0))
    return False


def run_soak(disk: Path, directory: Path, seconds: float, stack: ExitStack) -> dict[str, bool]:
    output_directory = disk / "events"
    filler = disk / "filler"
    rtsp = find_free_port()
    mqtt = find_free_port()
    clip = write_video(
        directory / "clip.mp4", size_wh=(160, 96), rate=RATE, count=RATE * CLIP_SECONDS, get_frame=render_frame,
        options={"g": str(RATE), "bf": "0"},
    )  # fmt: skip
    stack.enter_context(run_media_server("rtsp", rtsp))
    urls = [f"rtsp://127.0.0.1:{rtsp}/{number}" for number in range(CAMERA_COUNT)]
    cameras = [stack.enter_context(start_looping_camera(clip, url)) for url in urls]
    mosquitto = stack.enter_context(start_broker(directory, mqtt))
    receiver = stack.enter_context(Receiver())
    messages = stack.enter_context(subscribe_all(mqtt))
    config = {
        "model": str(write_blob_model(directory)),
        "cameras": {f"camera{number}": {"url": url} | RULES for number, url in enumerate(urls)},
        "notify": {"webhook": receiver.url, "mqtt": f"mqtt://127.0.0.1:{mqtt}"},
        "retain": {"gigabytes": LIMIT_BYTES / 10**9},
        "status_port": 0,
    }
    service = stack.enter_context(start_watch(config, directory, output_directory))

    def fill_disk() -> None:
        with suppress(OSError):
            filler.write_bytes(bytes(max(shutil.disk_usage(disk).free - LEFT_FREE_BYTES, 0)))

    faults = {  # Each fault's start and end functions, and its maximum duration in seconds.
        "kill": (lambda: service.stop(kill=True), service.start, 3),
        "broker": (mosquitto.stop, mosquitto.start, 60),
        "webhook": (lambda: setattr(receiver, "status", 503), lambda: setattr(receiver, "status", 200), 60),
        "disk": (fill_disk, filler.unlink, 60),
        **{
            f"camera {n}": (lambda camera=camera: camera.stop(kill=True), camera.start, 40)
            for n, camera in enumerate(cameras)
        },
    }
    rng = random.Random(0)
    start_time = time.monotonic()
    ongoing = {}
    counts = Counter()
    seen = set()
    memory = []
    peak = 0
    crashes = 0
    while (now := time.monotonic() - start_time) < seconds or ongoing:
        time.sleep(1)
        may_kill = now < KILL_PHASE_FRACTION * seconds
        for name, (begin, end, max_seconds) in faults.items():
            mean_gap = {"kill": 60 if may_kill else np.inf}.get(name, 600 if " " in name else 200)
            if name in ongoing and now > ongoing[name]:
                end()
                del ongoing[name]
            elif name not in ongoing and now < seconds - 60 and rng.random() < 1 / mean_gap:
                begin()
                ongoing[name] = now + rng.uniform(0.2, 1) * max_seconds
                counts[name.split()[0]] += 1
        if "kill" not in ongoing and service.popen.poll() is not None:
            crashes += 1
            service.start()
        peak = max(peak, get_directory_size(output_directory))
        with suppress(sqlite3.OperationalError):
            seen |= read_stored_events(output_directory).keys()
        if now > (KILL_PHASE_FRACTION + 0.05) * seconds:
            memory.append(psutil.Process(service.popen.pid).memory_info().rss / 10**6)
    status = service.stop()
    time.sleep(3)

    events = read_stored_events(output_directory)
    expected_alerts = {
        (key, type_) for key, kind in events.items() for type_ in (("start", "end") if kind == "stay" else [kind])
    }
    by_mqtt = [json.loads(payload) for topic, payload in messages if topic == "lowsight/events"]
    posted, published = ({(alert["id"], alert["type"]) for alert in alerts} for alerts in (receiver.alerts, by_mqtt))
    with (output_directory / "events.csv").open(encoding="utf-8-sig") as table:
        rows = list(csv.DictReader(table))
    clips, snapshots = ({row[column] for row in rows} - {""} for column in ("recording", "snapshot"))
    first, last = (float(np.median(part)) for part in np.array_split(memory, 5)[::4])
    print(f"Faults: {dict(counts)}. Events: {dict(Counter(events.values()))}. Alerts: {len(expected_alerts)}.")
    print(f"Sent twice: {len(receiver.alerts) - len(posted)} by webhook, {len(by_mqtt) - len(published)} by MQTT.")
    print(f"Memory: {first:.1f} MB, then {last:.1f} MB, at most {max(memory):.1f} MB.")
    print(f"Output directory: at most {peak / 10**6:.2f} of {LIMIT_BYTES / 10**6:g} MB. {len(clips)} clips are left.")
    # A service that had stopped detecting would pass all the other checks.
    late = {alert["camera"] for alert in receiver.list_alerts("start") if get_alert_age(alert) < LAST_SECONDS}
    return {
        "every kind of fault happened": counts.keys() == {name.split()[0] for name in faults},
        "every camera still alerts at the end": late == config["cameras"].keys(),
        "never crashed": crashes == 0 and status == 0,
        "lost no event": bool(events) and seen | {key for key, _ in posted | published} <= events.keys(),
        "events.csv holds every event": {row["id"] for row in rows} == events.keys(),
        "the webhook got every alert": expected_alerts <= posted,
        "the broker got every alert": expected_alerts <= published,
        "every clip plays": bool(clips) and all(is_playable(output_directory / name) for name in clips),
        "every snapshot exists": bool(snapshots) and all((output_directory / name).exists() for name in snapshots),
        "memory is flat": last - first < MAX_GROWTH_MB,
        "stayed under its size limit": peak <= LIMIT_BYTES,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("disk", type=Path)
    parser.add_argument("--minutes", type=float, default=30)
    args = parser.parse_args()
    if shutil.disk_usage(args.disk).total > MAX_DISK_BYTES or any(args.disk.iterdir()):
        parser.error("SMALL_DISK will be filled, so it must be an empty file system of at most 100 MB.")
    with TemporaryDirectory() as temporary_directory, ExitStack() as exits:
        results = run_soak(args.disk, Path(temporary_directory), 60 * args.minutes, exits)
    for check, passed in results.items():
        print("pass" if passed else "FAIL", check)
    sys.exit(not all(results.values()))
