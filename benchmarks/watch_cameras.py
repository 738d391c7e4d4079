"""How many cameras `watch` and stock ultralytics each sustain at five detections a second.

PYTHONPATH=tests/support python benchmarks/watch_cameras.py CHECKPOINT MODEL VIDEO --peer-exports DIRECTORY

VIDEO has no B-frames, and is best from `search_footage.py --camera`, so that alerts can be compared with its visits.
A short run gives each program's CPU time per camera, and so the number that should fit. A longer run confirms it,
with fewer cameras if it must. ultralytics is then given one more, until it fails. The RTSP server shares the cores.

A run passes if at least 95% of the detections that are due are made, and no clip has a gap. With `keyframes_when_still`
they are due only while the image changes, so every alert must also come within 4 s.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import psutil
from camera_feeds import CameraFeed, serve_camera_feeds
from commands import find_free_port, wait_until
from watch_rig import Process, Receiver, start_watch

from pipeline.bench.candidates import export_with_ultralytics
from serve.base.environment import get_cpu_count
from serve.model.card import ModelCard
from serve.model.letterbox import Letterbox

RATE = 5
MIN_DETECTION_FRACTION = 0.95
MAX_DELAY_SECONDS = 4
WARMUP_SECONDS = 3
PROBE_SECONDS = 7
USABLE_CPU_FRACTION = 0.85
CALIBRATION_FRAMES = 32
# Each configuration's camera settings, the camera count of its probe, and the seconds of its long run.
CONFIGURATIONS = {
    "plain": ({}, 3, 10),
    "skip_still": ({"skip_still": True}, 5, 16),
    "keyframes": ({"skip_still": True, "keyframes_when_still": True}, 8, 24),
}


@dataclass
class Run:
    cameras: int
    cores: np.ndarray
    """The cores used by the program alone, and together with the cameras and their server."""
    detection_fraction: float
    is_passed: bool
    details: str = ""

    def __str__(self) -> str:
        cost = f"{1000 * self.cores[0] / self.cameras:.0f} ms of CPU time per second each"
        verdict = "passed" if self.is_passed else "FAILED"
        detections = f"{self.detection_fraction:.1%} of the expected detections"
        return f"{self.cameras} cameras {verdict}: {cost}, {detections}{self.details}"


def measure_rates(
    process: Process, read_counters: Callable[[], np.ndarray], seconds: float
) -> tuple[np.ndarray, np.ndarray]:
    """Once every camera's first counter has moved, return the cores used and each counter's rate."""
    wait_until(lambda: time.sleep(0.2) or read_counters()[0].all())
    time.sleep(WARMUP_SECONDS)
    readings = []
    tree = [psutil.Process(), *psutil.Process().children()]
    for wait in (0, seconds):
        time.sleep(wait)
        used = {member.pid: sum(member.cpu_times()[:2]) for member in tree}
        readings.append((read_counters(), np.array([used[process.popen.pid], sum(used.values())]), time.monotonic()))
    counted, cpu_seconds, elapsed = (after - before for before, after in zip(*readings, strict=True))
    return cpu_seconds / elapsed, counted / elapsed


def run_peer(export: Path, settings: dict, feeds: list[CameraFeed], cameras: int, seconds: float) -> Run:
    urls = [feeds[number % len(feeds)].url for number in range(cameras)]
    script = Path(__file__).with_name("watch_peer.py")
    with TemporaryDirectory() as temporary_directory, (log := Path(temporary_directory, "log")).open("w") as results:

        def read_counters() -> np.ndarray:
            lines = Counter(log.read_text().splitlines())
            return np.array([[lines[str(number)] for number in range(cameras)]])

        with Process(sys.executable, script, export, json.dumps(settings), *urls, stdout=results) as peer:
            cores, rates = measure_rates(peer, read_counters, seconds)
    detection_fraction = min(rates.mean() / RATE, 1)
    return Run(cameras, cores, detection_fraction, detection_fraction >= MIN_DETECTION_FRACTION)


def run_lowsight(model: Path, settings: dict, feeds: list[CameraFeed], cameras: int, seconds: float) -> Run:
    port = find_free_port()
    by_name = {str(number): feeds[number % len(feeds)] for number in range(cameras)}

    def read_counters() -> np.ndarray:
        with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as health:
            health.request("GET", "/health")
            states = json.load(health.getresponse())["cameras"].values()
            return np.array([(state["frames"], state["frames_dropped"]) for state in states]).T
        return np.zeros((2, cameras))

    with TemporaryDirectory() as temporary_directory, Receiver() as receiver:
        camera_configs = {
            name: {"url": feed.url, "classes": ["person"], "fps": RATE} | settings for name, feed in by_name.items()
        }
        config = {
            "model": str(model),
            "cameras": camera_configs,
            "notify": {"webhook": receiver.url},
            "status_port": port,
        }
        directory = Path(temporary_directory)
        with start_watch(config, directory, directory / "events", stderr=subprocess.DEVNULL) as service:
            cores, (processed, dropped) = measure_rates(service, read_counters, seconds)
            ended = time.monotonic()
            service.stop()
        clips = [*map(has_no_gaps, directory.rglob("*.mp4"))]
    delays = []
    for name, feed in by_name.items():
        alerts = [alert["received"] for alert in receiver.list_alerts("start") if alert["camera"] == name]
        for visit in feed.visit_start_times:
            if ended - seconds < visit < ended - MAX_DELAY_SECONDS:
                delays.append(min((timestamp - visit for timestamp in alerts if timestamp > visit), default=np.inf))
    alert_delays = [delay for delay in delays if delay < np.inf]
    details = f"; {sum(clips)} of {len(clips)} clips without gaps"
    if delays:
        details += f"; alerts for {len(alert_delays)} of {len(delays)} visits"
    if alert_delays:
        details += f", after {np.median(alert_delays):.1f} s at the median and {max(alert_delays):.1f} s at worst"
    if "keyframes_when_still" in settings:
        detection_fraction = processed.sum() / (processed + dropped).sum()
        is_prompt = max(delays, default=0) <= MAX_DELAY_SECONDS
    else:
        detection_fraction = min(processed.mean() / RATE, 1)
        is_prompt = True
    is_passed = detection_fraction >= MIN_DETECTION_FRACTION and is_prompt and all(clips)
    return Run(cameras, cores, detection_fraction, is_passed, details)


def has_no_gaps(clip: Path) -> bool:
    with av.open(clip) as container:
        steps = np.diff([packet.dts for packet in container.demux() if packet.size])
    return bool(steps.size and steps.max() < 1.5 * np.median(steps))


def find_max_cameras(
    name: str, run: Callable[[int, float], Run], cameras: int, seconds: float, tries_more: bool
) -> int:
    def run_and_print(cameras: int, seconds: float) -> Run:
        result = run(cameras, seconds)
        print(f"{name}: {result}", flush=True)
        return result

    probe = run_and_print(cameras, PROBE_SECONDS)
    cameras = max(int(USABLE_CPU_FRACTION * get_cpu_count() * probe.detection_fraction * cameras / probe.cores[1]), 1)
    too_many = None
    while cameras and not run_and_print(cameras, seconds).is_passed:
        too_many = cameras
        cameras = int(USABLE_CPU_FRACTION * cameras)
    while tries_more and cameras + 1 != too_many and run_and_print(cameras + 1, seconds).is_passed:
        cameras += 1
    return cameras


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("checkpoint", "model", "video"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--peer-exports", type=Path, required=True, help="keeps ultralytics' export for the next run")
    parser.add_argument("--set-ups", nargs="+", choices=CONFIGURATIONS, default=list(CONFIGURATIONS))
    options = parser.parse_args()
    card = ModelCard.load(options.model)
    with av.open(options.video) as video:
        stream = video.streams.video[0]
        stream.codec_context.skip_frame = "NONKEY"
        stride = round(stream.average_rate / RATE)
        letterbox = Letterbox.fit((stream.width, stream.height), card.input.size)
        frames = [letterbox.apply(keyframe) for keyframe in islice(video.decode(stream), CALIBRATION_FRAMES)]
    shared = {"imgsz": frames[0].shape[:2], "nms": None if card.head == "nms" else False}
    int8 = shared | {"format": "openvino", "quantize": 8}
    export = export_with_ultralytics(options.checkpoint, int8, frames, card.names, options.peer_exports)
    shared |= {"vid_stride": stride, "conf": card.thresholds.conf}
    with serve_camera_feeds(options.video) as feeds:
        peer = find_max_cameras(
            "ultralytics", partial(run_peer, export, shared, feeds), 3, PROBE_SECONDS, tries_more=True
        )
        for name in options.set_ups:
            settings, cameras, seconds = CONFIGURATIONS[name]
            run = partial(run_lowsight, options.model.absolute(), settings, feeds)
            lowsight_count = find_max_cameras(name, run, cameras, seconds, tries_more=False)
            ratio = lowsight_count / (peer or np.nan)
            print(f"{name}: {lowsight_count} cameras against {peer}, or {ratio:.2f}×\n", flush=True)


if __name__ == "__main__":
    main()
