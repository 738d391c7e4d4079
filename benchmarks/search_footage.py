"""Make 1080p recordings in which real people are in view a tenth of the time, at known times.

python benchmarks/search_footage.py vtest.avi gt.txt OUT --keyframes SECONDS [--files N] [--people odd|even]

The scene is the empty plaza of PETS 2009 S2L1, under fresh sensor noise. Every 30 s holds one visit of 3 s, at a random
time: one labelled walker, cut out of the original, who comes into view and leaves it as if through a doorway. To save
encoding, a key-frame interval without a visitor is one of a few that are encoded once. OUT/visits.json has the times.
"""

import argparse
import io
from fractions import Fraction
from functools import cache
from pathlib import Path

import av
import cv2
import numpy as np

from serve.base.files import require_empty_directory, write_json
from serve.detections import compute_pairwise_intersection

RATE = 25
SOURCE_RATE = 7
SIZE_WH = (1920, 1080)
ZOOM = 2.5
TOP = 100
VISIT_SECONDS = 3
DOORWAY_SECONDS = 0.4
SECONDS_PER_VISIT = 30
VISITS_PER_FILE = 9
NOISE_LEVELS = 2.5
EMPTY_INTERVALS = 4
# 4 Mbit/s, as is usual for a camera. The noise takes all of it, so a visitor does not make the packets larger.
X264 = {"preset": "superfast", "x264-params": "keyint=infinite:scenecut=0:crf=21:vbv-maxrate=4000:vbv-bufsize=2000"}


class Plaza:
    """Draws the plaza, empty or with one of its walkers."""

    def __init__(self, video: Path, labels: Path, parity: int, rng: np.random.Generator) -> None:
        with av.open(video) as container:
            self._frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        self._empty = np.median(self._frames[::20], axis=0).astype(np.uint8)
        self._background = cv2.resize(self._empty[TOP : TOP + 432], SIZE_WH, interpolation=cv2.INTER_CUBIC)
        grain = cv2.resize(rng.standard_normal((8 * 540, 960), np.float32), None, fx=2, fy=2)
        self._noise = (NOISE_LEVELS * grain / grain.std()).round().astype(np.int16).ravel()
        self._rng = rng
        rows = np.loadtxt(labels, delimiter=",")
        boxes = np.hstack([rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]])
        clear = {}
        for (frame, track), box in zip(rows[:, :2].astype(int).tolist(), boxes, strict=True):
            is_alone = (compute_pairwise_intersection(box[None], boxes[rows[:, 0] == frame]) > 0).sum() == 1
            if is_alone and track % 2 == parity and (box[:2] > (12, TOP + 12)).all() and (box[2:] < (756, 520)).all():
                clear[track, frame - 1] = box
        steps = range(VISIT_SECONDS * SOURCE_RATE + 1)
        self.walks = [
            [(first + step, clear[track, first + step]) for step in steps]
            for track, first in clear
            if all((track, first + step) in clear for step in steps)
        ]

    def render_frame(self, walk: list | None, seconds: float) -> av.VideoFrame:
        rgb = self._background
        if walk and 0 <= seconds < VISIT_SECONDS:
            self._paste(rgb := rgb.copy(), walk, seconds)
        yuv = cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)
        start = self._rng.integers(7 * 1920 * 1080)
        yuv[:1080] = cv2.add(yuv[:1080], self._noise[start : start + 1920 * 1080].reshape(1080, -1), dtype=cv2.CV_8U)
        return av.VideoFrame.from_ndarray(yuv, format="yuv420p")

    def _paste(self, rgb: np.ndarray, walk: list, seconds: float) -> None:
        step, fraction = divmod(seconds * SOURCE_RATE, 1)
        (frame, box) = walk[int(step)]
        (_, following) = walk[int(step) + 1]
        left, top, right, bottom = (box + np.array([-5, -5, 5, 5])).round().astype(int)
        person = self._frames[frame][top:bottom, left:right]
        empty = self._empty[top:bottom, left:right]
        alpha = cv2.blur((cv2.absdiff(person, empty).max(axis=2) > 20).astype(np.float32), (3, 3))
        in_view = min(1, seconds / DOORWAY_SECONDS, (VISIT_SECONDS - seconds) / DOORWAY_SECONDS)
        alpha[:, round(in_view * alpha.shape[1]) :] = 0
        person, alpha = (cv2.resize(part, None, fx=ZOOM, fy=ZOOM) for part in (person, alpha))
        x, y = (ZOOM * ((left, top - TOP) + fraction * (following - box)[:2])).round().astype(int).clip(0)
        target = rgb[y : y + len(person), x : x + person.shape[1]]
        height, width = target.shape[:2]
        target[:] = target + alpha[:height, :width, None] * (person[:height, :width].astype(np.float32) - target)


def encode_gop(plaza: Plaza, seconds: int, visits: list[tuple[float, list]]) -> bytes:
    """One keyframe and the frames that depend on it. A visit's time counts from that keyframe."""
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", rate=RATE, options=X264)
        (stream.width, stream.height) = SIZE_WH
        stream.thread_count = 1
        for number in range(seconds * RATE):
            start, walk = max((v for v in visits if v[0] <= number / RATE), key=lambda v: v[0], default=(0, None))
            frame = plaza.render_frame(walk, number / RATE - start)
            frame.pts = number
            frame.time_base = Fraction(1, RATE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def concatenate_gops(path: Path, parts: list[bytes], seconds: int) -> None:
    with av.open(path, "w") as joined:
        for number, part in enumerate(parts):
            with av.open(io.BytesIO(part)) as container:
                if not number:
                    stream = joined.add_stream_from_template(container.streams.video[0])
                for packet in container.demux():
                    if packet.size:
                        shift = int(number * seconds / packet.time_base)
                        packet.pts = packet.pts + shift
                        packet.dts = packet.dts + shift
                        packet.stream = stream
                        joined.mux(packet)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("video", "labels", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--keyframes", type=int, required=True, help="seconds between keyframes")
    parser.add_argument("--files", type=int, default=3)
    parser.add_argument("--people", choices=["odd", "even"], default="odd", help="settings were chosen on even ids")
    parser.add_argument("--camera", action="store_true", help="use no B-frames, as live cameras do not")
    options = parser.parse_args()
    if options.camera:
        X264["bf"] = "0"
    require_empty_directory(options.out)
    options.out.mkdir(parents=True, exist_ok=True)
    seconds = options.keyframes
    is_odd = options.people == "odd"
    rng = np.random.default_rng([seconds, is_odd])
    plaza = Plaza(options.video, options.labels, is_odd, rng)
    times = {}
    empty = cache(lambda _: encode_gop(plaza, seconds, []))
    for number in range(options.files):
        starts = SECONDS_PER_VISIT * np.arange(VISITS_PER_FILE) + rng.uniform(3, 23, VISITS_PER_FILE).round(2)
        visits = [(start, plaza.walks[rng.integers(len(plaza.walks))]) for start in starts]
        parts = []
        for key in range(0, SECONDS_PER_VISIT * VISITS_PER_FILE, seconds):
            interval_visits = [(start - key, walk) for start, walk in visits if -VISIT_SECONDS < start - key < seconds]
            parts.append(
                encode_gop(plaza, seconds, interval_visits) if interval_visits else empty(rng.integers(EMPTY_INTERVALS))
            )
        concatenate_gops(options.out / (name := f"{number}.mp4"), parts, seconds)
        times[name] = [[start, start + VISIT_SECONDS] for start in starts.tolist()]
        write_json(options.out / "visits.json", times)


if __name__ == "__main__":
    main()
