"""Check `watch`'s rules on real footage, processed as a live stream: line counts, and repeated alerts.

python benchmarks/watch_rules.py MODEL lines VIDEO GT_TXT FPS
python benchmarks/watch_rules.py MODEL parked PHOTO [--minutes 60]
python benchmarks/watch_rules.py MODEL alerts VIDEO [--class NAME] [--stride 1] [--first-frame 0]

`lines` compares crossings with those of MOT labels. `parked` puts a photo of a parked car under simulated headlights.
"""

import argparse
from collections import Counter
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import islice, pairwise
from pathlib import Path

import av
import numpy as np

from serve import Detector
from serve.apps.watch.config import CameraConfig
from serve.apps.watch.rules.camera_rules import CameraRules
from serve.detections import NO_TRACK_ID
from serve.events.tracked_object import EventBuilder
from serve.media.inputs import load_rgb
from serve.media.video.frame import Frame
from serve.media.video.reader import VideoReader
from serve.stages.chain import StageChain

# For each line, the axis that it intersects and the coordinate on it.
LINES = {"x = 0.4": (0, 0.4), "x = 0.7": (0, 0.7), "y = 0.5": (1, 0.5)}
PARKED_RATE = 2
PARKED_SIDE = 480
NIGHT_GAIN = 0.04
SECONDS_BETWEEN_CARS = 60
SECONDS_BETWEEN_EXPOSURES = 120
NOISE_LEVELS = 4


def run_rules(model: StageChain, frames: Iterable[Frame], **settings: object) -> tuple[list[EventBuilder], int]:
    """Return the zone events and crossings that would alert, and the track count."""
    rules = CameraRules(CameraConfig.model_validate({"url": "0"} | settings), model)
    events = []
    tracks = set()
    for frame, detections in rules.build_chain()(frames, interrupt=lambda: None):
        tracks.update(detections.track_ids.tolist())
        transitions = rules.update(frame, detections, float(frame.time))
        events += [event for transition, event in transitions if transition in ("start", "cross")]
    return events, len(tracks - {NO_TRACK_ID})


def count_crossings(model: StageChain, frames: Iterable[Frame], labels: Path, size_wh: tuple[int, int]) -> None:
    lines = {
        str(number): {"from": np.roll([coordinate, 0], axis).tolist(), "to": np.roll([coordinate, 1], axis).tolist()}
        for number, (axis, coordinate) in enumerate(LINES.values())
    }
    counted = Counter(event.rule for event in run_rules(model, frames, lines=lines, classes=["person"])[0])
    rows = np.loadtxt(labels, delimiter=",")
    feet = (rows[:, 2:4] + rows[:, 4:6] * (0.5, 1)) / size_wh
    for number, (name, (axis, coordinate)) in enumerate(LINES.items()):
        sides = (feet[rows[:, 1] == track, axis] > coordinate for track in np.unique(rows[:, 1]))
        labelled_count = sum(before != after for side in sides for before, after in pairwise(side))
        count = counted[str(number)]
        print(f"{name}: {count} counted, {labelled_count} labelled ({count / labelled_count - 1:+.1%})")


def simulate_headlights(photo: Path, seconds: float) -> Iterator[Frame]:
    """Yield dark, noisy frames of `photo`, with random headlight sweeps and exposure changes."""
    rgb = load_rgb(photo, PARKED_SIDE).astype(np.float32)
    rng = np.random.default_rng(0)
    x_coordinates = np.linspace(0, 1, rgb.shape[1], dtype=np.float32)[:, None]
    exposure = 1.0
    beam = []
    for index in range(round(seconds * PARKED_RATE)):
        if rng.random() < 1 / (SECONDS_BETWEEN_EXPOSURES * PARKED_RATE):
            exposure = rng.uniform(0.5, 2)
        if not beam and rng.random() < 1 / (SECONDS_BETWEEN_CARS * PARKED_RATE):
            centres = np.linspace(-0.3, 1.3, round(rng.uniform(3, 10) * PARKED_RATE))[:: rng.choice([-1, 1])]
            strength = rng.uniform(0.4, 1.3)
            width = rng.uniform(0.15, 0.6)
            beam = [strength * np.exp(-(((x_coordinates - centre) / width) ** 2)) for centre in centres]
        lit = rgb * exposure * (NIGHT_GAIN + (beam.pop() if beam else 0))
        pixels = (lit + NOISE_LEVELS * rng.standard_normal(rgb.shape, np.float32)).clip(0, 255).astype(np.uint8)
        yield Frame(index, Fraction(index, PARKED_RATE), av.VideoFrame.from_ndarray(pixels, format="rgb24"))


def list_alerts(model: StageChain, frames: Iterable[Frame], classes: list[str] | None) -> None:
    events, tracks = run_rules(model, frames, classes=classes)
    print(f"{len(events)} alerts from {tracks} tracks")
    for event in events:
        box = event.tracked_object.box.round(2)
        print(f"  {event.tracked_object.label}, {event.first_time:.1f} to {event.last_time:.1f} s, last at {box}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("check", choices=("lines", "parked", "alerts"))
    parser.add_argument("footage", type=Path)
    parser.add_argument("labels", type=Path, nargs="?")
    parser.add_argument("rate", type=Fraction, nargs="?")
    parser.add_argument("--class", dest="classes", action="append")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--stride", type=int, default=1)
    parser.add_argument("--first-frame", type=int, default=0)
    args = parser.parse_args()
    chain = Detector(args.model).create_chain([])
    if args.check == "parked":
        list_alerts(chain, simulate_headlights(args.footage, 60 * args.minutes), args.classes)
    elif args.check == "alerts":
        frames = islice(VideoReader(args.footage), args.first_frame, None, args.stride)
        list_alerts(chain, frames, args.classes)
    else:
        first = next(iter(VideoReader(args.footage))).picture
        timed = (Frame(frame.index, frame.index / args.rate, frame.picture) for frame in VideoReader(args.footage))
        count_crossings(chain, timed, args.labels, (first.width, first.height))
