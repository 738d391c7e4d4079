"""Measure how far `detect --track`, `search` and `watch` agree on the same recordings.

python benchmarks/event_agreement.py MODEL [VIDEO...] [--scenes 12] [--seed 2000] [--simulated-detector]

Without a VIDEO, scenes from event_scenes.py are encoded as H.264 with a keyframe every 2 s. An event of at least 3 s
agrees if both other commands have an event of its own with the same label that starts and ends within 1.5 s of it.
"""

import argparse
import os
from collections import Counter
from contextlib import nullcontext
from itertools import permutations
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import av
from event_scenes import LIGHTING_MODES, Scene, load_assets
from event_simulator import NAMES, VISITS_PER_SCENE, simulate_detections

from pipeline.search import search
from pipeline.watch import watch
from serve import Detections, Detector
from serve.apps.detect.job import run_detection
from serve.events.event import Event
from serve.events.table import read_events

MIN_SECONDS = 3
TOLERANCE_SECONDS = 1.5
FRAME_RATES = (2, 5, 3, 10)


def encode_scene(scene: Scene, path: Path) -> list[Detections]:
    """Write `scene` to `path`, and return each frame's simulated detections."""
    detections = []
    with av.open(path, "w") as container:
        options = {"g": str(2 * scene.fps), "sc_threshold": "0", "preset": "superfast", "threads": "1"}
        stream = container.add_stream("libx264", rate=scene.fps, options=options)
        stream.width, stream.height = scene.size_wh
        for frame in scene.render_frames():
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.rgb, format="rgb24")))
            detections.append(simulate_detections(scene, frame))
        container.mux(stream.encode(None))
    return detections


def run_commands(model: Path, video: Path, directory: Path) -> dict[str, list[Event]]:
    run_detection(Detector(model, classes=NAMES), [str(video)], directory / "detect", annotate=False, track=True)
    search(model, video, directory / "search", NAMES)
    camera = f"{{url: {video.resolve()}, classes: {NAMES}}}"
    (directory / "cameras.yaml").write_text(f"{{model: {model.resolve()}, status_port: 0, cameras: {{a: {camera}}}}}")
    watch(directory / "cameras.yaml", directory / "watch")
    return {command: read_events(directory / command) for command in ("detect", "search", "watch")}


def count_agreement(events: dict[str, list[Event]]) -> Counter[str]:
    """Count the long events of all commands and those that agree, and print the others."""
    matches: Counter[tuple[str, Event]] = Counter()
    for command, other_command in permutations(events, 2):
        unmatched = list(events[other_command])
        for event in events[command]:
            for other in unmatched:
                error = max(abs(event.first_time - other.first_time), abs(event.last_time - other.last_time))
                if other.label == event.label and error <= TOLERANCE_SECONDS:
                    matches[command, event] += 1
                    unmatched.remove(other)
                    break
    counts: Counter[str] = Counter()
    for command, rows in events.items():
        for event in (event for event in rows if event.last_time - event.first_time >= MIN_SECONDS):
            counts.update(events=1, agreed=int(matches[command, event] == 2))
            if matches[command, event] < 2:
                print(f"  {command}: {event}")
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a model directory with the COCO classes")
    parser.add_argument("videos", type=Path, nargs="*")
    parser.add_argument("--scenes", type=int, default=12)
    parser.add_argument("--seed", type=int, default=2000)
    parser.add_argument("--simulated-detector", action="store_true", help="replace the model with the ground truth")
    options = parser.parse_args()
    assets = None if options.videos else load_assets(Path(os.environ["LOWSIGHT_DATA"], "data"))
    totals: Counter[str] = Counter()
    for index, video in enumerate(options.videos or [None] * options.scenes):
        with TemporaryDirectory() as directory:
            replacement = nullcontext()
            if not video:
                fps = FRAME_RATES[index % len(FRAME_RATES)]
                lighting = LIGHTING_MODES[index % len(LIGHTING_MODES)]
                scene = Scene(assets, options.seed + index, fps, lighting, VISITS_PER_SCENE, index // 3 % 2 == 0)
                detections = encode_scene(scene, video := Path(directory, "scene.mp4"))
                if options.simulated_detector:
                    replacement = patch.object(Detector, "detect", create_replay(detections, fps))
            with replacement:
                totals += count_agreement(run_commands(options.model, video, Path(directory)))
        print(f"Recording {index + 1}: {totals['agreed']} of {totals['events']} events agree so far", flush=True)


def create_replay(detections: list[Detections], fps: int):
    """Return a replacement for `Detector.detect` that looks each frame up by its time."""

    def detect(detector: Detector, image: av.VideoFrame, *_, thresholds, **__) -> Detections:
        result = detections[round(image.time * fps)][:]
        result.class_ids[:] = [list(detector.names).index(label) for label in result.labels]
        return result[result.meets_thresholds(thresholds)]

    return detect


if __name__ == "__main__":
    main()
