"""Measure the latency from an RTSP camera to its detections, and the time to reconnect after a server restart.

    python benchmarks/live.py MODEL

Requires mediamtx and ffmpeg. The simulated camera is on loopback, and encodes each frame's index as binary stripes.
"""

import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import numpy as np
from media_server import run_media_server

from serve import Detector

WIDTH = 640
HEIGHT = 360
FRAME_RATE = 100
INDEX_BITS = 16
STRIPE_WIDTH = WIDTH // INDEX_BITS
DURATION_SECONDS = 10


def encode_frame_index(frame_index: int) -> bytes:
    """Return a greyscale frame with one vertical stripe for each bit of `frame_index`, least significant first."""
    bits = (frame_index >> np.arange(INDEX_BITS)) & 1
    return (255 * bits).astype(np.uint8).repeat(STRIPE_WIDTH).tobytes() * HEIGHT


def decode_frame_index(image: np.ndarray) -> int:
    bits = image[0, STRIPE_WIDTH // 2 :: STRIPE_WIDTH] > 127
    return int(bits @ (1 << np.arange(INDEX_BITS)))


def write_frames(encoder: subprocess.Popen, send_times: list[float]) -> None:
    """Write frames to `encoder` in real time until it exits, and append each one's `time.monotonic` to `send_times`."""
    due_time = time.monotonic()
    with suppress(BrokenPipeError), encoder.stdin as pipe:
        while True:
            due_time += 1 / FRAME_RATE
            time.sleep(max(0, due_time - time.monotonic()))
            frame = encode_frame_index(len(send_times))
            send_times.append(time.monotonic())
            pipe.write(frame)


@contextmanager
def run_camera(port: int, send_times: list[float]) -> Iterator[str]:
    """Run an RTSP server and a publisher for the duration of the context. Yield the stream's URL."""
    url = f"rtsp://127.0.0.1:{port}/camera"
    command = (
        f"ffmpeg -v quiet -f rawvideo -pix_fmt gray -s {WIDTH}x{HEIGHT} -r {FRAME_RATE} -i - -pix_fmt yuv420p "
        f"-g {FRAME_RATE} -c:v libx264 -preset ultrafast -tune zerolatency -f rtsp -rtsp_transport tcp {url}"
    )
    with run_media_server("rtsp", port), subprocess.Popen(command.split(), stdin=subprocess.PIPE) as encoder:
        writer_thread = threading.Thread(target=write_frames, args=(encoder, send_times))
        writer_thread.start()
        try:
            yield url
        finally:
            encoder.kill()
            writer_thread.join()


def main(model: str) -> None:
    detector = Detector(model)
    send_times = []
    latencies = []
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with run_camera(port, send_times) as url:
        time.sleep(2)  # Let ffmpeg start publishing.
        start_time = time.monotonic()
        results = detector.video(url)
        while time.monotonic() - start_time < DURATION_SECONDS:
            frame, _ = next(results)
            frame_index = decode_frame_index(frame.picture.to_ndarray(format="gray"))
            latencies.append(time.monotonic() - send_times[frame_index])
    print(f"Processed {len(latencies)} of {frame.index + 1} frames")
    median, p99, maximum = np.percentile(latencies, [50, 99, 100])
    print(f"Latency: median {median:.2f} s, 99th percentile {p99:.2f} s, maximum {maximum:.2f} s")

    time.sleep(3)  # The outage.
    restart_time = time.monotonic()
    with run_camera(port, send_times), closing(results):
        next(frame for frame, _ in results if frame.arrival_time > restart_time)
        print(f"Detection resumed {time.monotonic() - restart_time:.1f} s after the restart")


if __name__ == "__main__":
    main(sys.argv[1])
