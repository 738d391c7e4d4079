"""Count the visits that `watch` misses, and its false alerts, on scenes from event_scenes.py.

python benchmarks/event_simulator.py visits [--scenes 60] [--seed 1000] [--max-fps 30] [--model MODEL]
python benchmarks/event_simulator.py parked [--scenes 3] [--seed 1000] [--model MODEL]

Frames pass through the real tracker, engine and rules as a live camera's do, with restarts. Without --model, the
detector is simulated from the ground truth, with seeded jitter and dropouts. The assets come from $LOWSIGHT_DATA.
"""

import argparse
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import groupby
from pathlib import Path

import av
import numpy as np
from event_scenes import LIGHTING_MODES, PARKED_ID, Scene, SceneFrame, load_assets

from serve import Detector
from serve.apps.watch.config import CameraConfig
from serve.apps.watch.rules.camera_rules import CameraRules
from serve.detections import Detections, pairwise_iou
from serve.media.video.frame import Frame
from serve.stages.chain import StageChain

NAMES = ["person", "car"]
THRESHOLD = 0.3
# Low frame rates are both harder and cheaper to simulate.
FRAME_RATES = (1, 2, 3, 5, 1, 10, 1, 2, 3, 30)
VISITS_PER_SCENE = 10
DROPOUT_PROBABILITY = 0.1
BOX_JITTER = 0.03
MIN_TRUTH_IOU = 0.3


def simulate_detections(scene: Scene, frame: SceneFrame) -> Detections:
    """Return the ground truth with jitter and dropouts. The parked car also drops out for 12 s in every 40 s."""
    rng = np.random.default_rng([scene.seed, round(frame.time * scene.fps)])
    results = [Detections.empty()]
    for object_id, (label, box) in frame.objects.items():
        if rng.random() < DROPOUT_PROBABILITY or (object_id == PARKED_ID and frame.time % 40 > 28):
            continue
        mean_score = np.random.default_rng([scene.seed, object_id + 1, 0]).uniform(0.35, 0.9)
        score = min(rng.normal(mean_score, 0.06), 1)
        xyxy = box + rng.normal(0, BOX_JITTER, 4) * np.tile(box[2:] - box[:2], 2)
        xyxy = xyxy.clip(0, scene.size_wh * 2)
        results.append(Detections(np.float32([xyxy]), np.float32([score]), np.array([NAMES.index(label)]), [label]))
    return Detections.concatenate(results).sort_by_score()


def run_camera(model: StageChain, frames: Iterable[Frame], state: dict) -> Iterator[tuple[int, np.ndarray]]:
    """Run one `watch` process, and yield the frame index and normalised box of each alert. `state` outlives it."""
    rules = CameraRules(CameraConfig.model_validate({"url": "0", "classes": NAMES}), model)
    rules.engine.registry.load_state(state.get("regions", []))
    for frame, detections in rules.build_chain()(frames, interrupt=lambda: None):
        for transition, event in rules.update(frame, detections, float(frame.time)):
            if transition == "start":
                yield frame.index, event.tracked_object.box
    state["regions"] = rules.engine.registry.dump_state()


def score_scene(scene: Scene, model: StageChain | None = None, restart_count: int = 2) -> Counter[str]:
    """Count a scene's visits that were detected for 1 s, those missed, and the alerts that belong to no new visit."""
    truth: list[dict] = []
    detected_frames: Counter[int] = Counter()
    pending: dict[int, SceneFrame] = {}

    def match_truth(index: int, xyxy: np.ndarray) -> int | None:
        # A live track keeps its last box for 0.2 s.
        candidates = [item for objects in truth[max(index - round(0.2 * scene.fps), 0) : index + 1] for item in objects]
        overlaps = [(pairwise_iou(xyxy[None], box[None])[0, 0], object_id) for object_id, (_, box) in candidates]
        iou, object_id = max(overlaps, default=(0, None))
        return object_id if iou >= MIN_TRUTH_IOU else None

    def detect(image: av.VideoFrame, thresholds: np.ndarray) -> Detections:
        frame = pending.pop(image.pts)
        detections = model.detect(image, thresholds) if model else simulate_detections(scene, frame)
        confident = detections[detections.meets_thresholds(chain.thresholds)]
        for object_id, (label, box) in frame.objects.items():
            overlaps = pairwise_iou(box[None], confident.xyxy)[0]
            detected_frames[object_id] += bool((overlaps[np.array(confident.labels, str) == label] > 0.5).any())
        return detections[detections.meets_thresholds(thresholds)]

    def generate_frames() -> Iterator[Frame]:
        for index, frame in enumerate(scene.render_frames()):
            truth.append(list(frame.objects.items()))
            pending[index] = frame
            image = av.VideoFrame.from_ndarray(frame.rgb, format="rgb24")
            image.pts = index
            yield Frame(index, Fraction(index) / Fraction(scene.fps), image)

    chain = model or StageChain(detect, 1, NAMES, np.full(len(NAMES), THRESHOLD, np.float32), [])
    chain = replace(chain, detect=detect, workers=1)
    restart_after = np.random.default_rng(scene.seed).choice(len(scene.visits), restart_count, replace=False)
    restart_times = sorted(scene.visits[index].end + 0.5 for index in restart_after)
    alerts: Counter[int | None] = Counter()
    state: dict = {}
    for _, frames in groupby(generate_frames(), lambda frame: np.searchsorted(restart_times, float(frame.time))):
        alerts.update(match_truth(index, box * (scene.size_wh * 2)) for index, box in run_camera(chain, frames, state))

    counts = Counter({"parked car alerts": alerts[PARKED_ID], "parked cars": int(scene.parked_car is not None)})
    counts["unmatched alerts"] = alerts[None]
    for index, visit in enumerate(scene.visits):
        if detected_frames[index] >= scene.fps:
            counts["visits"] += 1
            counts["repeated alerts"] += max(alerts[index] - 1, 0)
            counts.update([] if alerts[index] else ["missed", f"missed {visit.motion}"])
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=("visits", "parked"))
    parser.add_argument("--scenes", type=int)
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--max-fps", type=int, default=30)
    options = parser.parse_args()
    assets = load_assets(Path(os.environ["LOWSIGHT_DATA"], "data"))
    model = Detector(options.model).create_chain([]) if options.model else None
    frame_rates = [fps for fps in FRAME_RATES if fps <= options.max_fps]
    totals: Counter[str] = Counter()
    for index in range(options.scenes or (60 if options.check == "visits" else 3)):
        seed = options.seed + index
        lighting = LIGHTING_MODES[index // 2 % 3 if options.check == "visits" else index % 3]
        if options.check == "visits":
            fps = frame_rates[index % len(frame_rates)]
            scene = Scene(assets, seed, fps, lighting, VISITS_PER_SCENE, has_parked_car=index % 4 < 2)
        else:  # One hour, with a visit every three minutes.
            scene = Scene(assets, seed, 1, lighting, 20, has_parked_car=True, idle_seconds=170)
        counts = score_scene(scene, model)
        print(f"Seed {seed}, {scene.fps} fps, {lighting}: {dict(+counts)}", flush=True)
        totals += counts
    print(f"Total: {dict(sorted(totals.items()))}")


if __name__ == "__main__":
    main()
