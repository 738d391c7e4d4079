"""Time `watch` from an object's entering a zone, in the camera, to the alert's arrival at the webhook.

PYTHONPATH=tests/support python benchmarks/watch_delay.py [--entries 200] [--rate 10]

Four RTSP cameras each show a white box that appears inside the zone, so it must also be confirmed first. The time
covers encoding, the RTSP server, decoding, tracking, the snapshot and storing the event. The model is synthetic: add a
real model's inference time.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from urllib.request import urlopen

import av
import numpy as np
from blob_model import write_blob_model
from commands import find_free_port, wait_until
from media import create_image
from media_server import run_media_server
from watch_rig import Receiver, start_watch

CAMERA_COUNT = 4
SIZE_WH = (640, 360)
# The box enters these zones in turn, so each event ends before its zone is entered again.
ZONE_COUNT = 6
SECONDS_PER_ENTRY = 1.5


def publish_camera(url: str, rate: int, entries: int, delay: float, ready: Event) -> list[tuple[str, float]]:
    """Publish a camera, and return each entry's zone and time."""
    entered = []
    with av.open(url, "w", "rtsp", options={"rtsp_transport": "tcp"}) as camera:
        options = {"preset": "ultrafast", "tune": "zerolatency", "g": str(rate)}
        stream = camera.add_stream("libx264", rate, options, width=SIZE_WH[0], height=SIZE_WH[1])
        start_time = time.monotonic() + delay
        first = rate
        for index in count():
            first += not ready.is_set()
            entry, step = divmod(index - first, round(SECONDS_PER_ENTRY * rate))
            if entry > entries:
                break
            left = 200 * (entry % 3) + 40 + 60 * step // rate
            top = 180 * (entry % ZONE_COUNT // 3) + 50
            is_shown = 0 <= entry < entries and step < rate
            rgb = create_image(SIZE_WH, (left, top, left + 30, top + 60) if is_shown else (0, 0, 0, 0))
            frame = av.VideoFrame.from_ndarray(rgb, format="rgb24")
            frame.pts = index
            time.sleep(max(start_time + index / rate - time.monotonic(), 0))
            if is_shown and step == 0:
                entered.append((str(entry % ZONE_COUNT), time.monotonic()))
            camera.mux(stream.encode(frame))
    return entered


def is_healthy(port: int) -> bool:
    with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
        return True
    time.sleep(0.5)
    return False


def measure_delays(directory: Path, rate: int, entries: int, stack: ExitStack) -> list[float]:
    status_port = find_free_port()
    ready = Event()
    port = find_free_port()
    corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    stack.enter_context(run_media_server("rtsp", port))
    receiver = stack.enter_context(Receiver())
    pool = stack.enter_context(ThreadPoolExecutor(CAMERA_COUNT))
    zones = {
        str(n): {"polygon": ((corners + divmod(n, 3)[::-1]) * (200, 180) / SIZE_WH).tolist()} for n in range(ZONE_COUNT)
    }
    cameras = {str(n): {"url": f"rtsp://127.0.0.1:{port}/{n}", "zones": zones} for n in range(CAMERA_COUNT)}
    config = {"model": str(write_blob_model(directory)), "cameras": cameras, "notify": {"webhook": receiver.url}}
    stack.enter_context(start_watch(config | {"status_port": status_port}, directory, directory / "events"))
    futures = {
        name: pool.submit(
            publish_camera,
            camera["url"],
            rate,
            entries // CAMERA_COUNT,
            int(name) * SECONDS_PER_ENTRY / CAMERA_COUNT,
            ready,
        )
        for name, camera in cameras.items()
    }
    stack.callback(ready.set)
    wait_until(lambda: is_healthy(status_port))
    ready.set()
    delays = []
    for name, entered in {name: future.result() for name, future in futures.items()}.items():
        for zone, entry_time in entered:
            alerts = [one for one in receiver.list_alerts("start") if (one["camera"], one["zone"]) == (name, zone)]
            waits = [alert["received"] - entry_time for alert in alerts]
            delays.append(min((wait for wait in waits if 0 < wait < ZONE_COUNT * SECONDS_PER_ENTRY), default=np.inf))
    return delays


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--entries", type=int, default=200)
    parser.add_argument("--rate", type=int, default=10, help="frames a second")
    args = parser.parse_args()
    with TemporaryDirectory() as temporary_directory, ExitStack() as exits:
        seconds = measure_delays(Path(temporary_directory), args.rate, args.entries, exits)
    median, high, worst = np.percentile(seconds, [50, 99, 100], method="higher")
    print(f"{len(seconds)} entries, {np.isinf(seconds).sum()} without an alert")
    print(f"Median {median:.2f} s, 99th percentile {high:.2f} s, worst {worst:.2f} s")
