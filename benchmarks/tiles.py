"""Compare the speed, recall and precision of `--tile` at 4K with supervision's InferenceSlicer.

python benchmarks/tiles.py MODEL WEIGHTS vtest.avi GT_TXT CACHE [--rounds 3] [--first-frame 400]

MODEL is an export of WEIGHTS. The slicer runs ultralytics' OpenVINO INT8 export. GT_TXT is the video's ground truth in
MOT format. CACHE is a directory for the generated clips and the baseline's export.

Each clip is a 3840×2160 grid of 20 time offsets of the video, with Gaussian noise. In the busy clip every cell plays.
In the quiet clip two cells play, and the others are frozen. Timings follow a warm-up, and include decoding.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, product
from pathlib import Path
from statistics import median
from typing import NamedTuple

import av
import numpy as np

from pipeline.bench.candidates import export_with_ultralytics
from pipeline.bench.interleaving import run_interleaved
from serve import Detector
from serve.detections import compute_box_areas, pairwise_iou
from serve.media.images import Pixels
from serve.media.video.clip import write_clip

FRAME_COUNT = 14
FRAME_RATE = 10
NOISE_STD = 2
CELL_WH = (768, 540)
COLUMN_COUNT = 5
ROW_COUNT = 4
CELL_FRAME_OFFSET = 18
PLAYING_CELLS = {"busy": range(COLUMN_COUNT * ROW_COUNT), "quiet": (6, 13)}
PERSON_CLASS_ID = 0
MATCH_IOU = 0.5

BoxesByFrame = list[np.ndarray]
"""One xyxy array for each frame. Detections are in descending order of score."""


class Measurement(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    boxes: BoxesByFrame


def iter_cells(scene: str, first_frame: int, frame_index: int) -> Iterator[tuple[int, int, int]]:
    """Yield the source frame index, left and top of each grid cell in the clip's frame `frame_index`."""
    for cell_index, (row, column) in enumerate(product(range(ROW_COUNT), range(COLUMN_COUNT))):
        source_index = first_frame + CELL_FRAME_OFFSET * cell_index
        if cell_index in PLAYING_CELLS[scene]:
            source_index += frame_index
        yield source_index, column * CELL_WH[0], row * CELL_WH[1]


def render_grid_frames(video: Path, scene: str, first_frame: int) -> Iterator[Pixels]:
    with av.open(video) as container:
        source_frames = list(container.decode(video=0))
    rng = np.random.default_rng(0)
    width, height = CELL_WH
    for frame_index in range(FRAME_COUNT):
        noise = NOISE_STD * rng.standard_normal((ROW_COUNT * height, COLUMN_COUNT * width, 1), np.float32)
        rgb = noise.repeat(3, axis=2)
        for source_index, left, top in iter_cells(scene, first_frame, frame_index):
            cell_image = source_frames[source_index].to_ndarray(format="rgb24")[:height]
            rgb[top : top + height, left : left + width] += cell_image
        yield rgb.round().clip(0, 255).astype(np.uint8)


def read_ground_truth(path: Path, scene: str, first_frame: int) -> BoxesByFrame:
    """Return the boxes in grid coordinates, clipped to their cell. Drop those that lose at least half their area."""
    rows = np.loadtxt(path, delimiter=",")
    xyxy = rows[:, 2:6]
    xyxy[:, 2:] += xyxy[:, :2]
    clipped_xyxy = xyxy.clip(0, CELL_WH * 2)
    is_visible = compute_box_areas(clipped_xyxy) > compute_box_areas(xyxy) / 2
    source_indices = rows[:, 0] - 1  # MOT frame numbers start at 1.
    ground_truth = []
    for frame_index in range(FRAME_COUNT):
        cell_boxes = [
            clipped_xyxy[is_visible & (source_indices == source_index)] + (left, top, left, top)
            for source_index, left, top in iter_cells(scene, first_frame, frame_index)
        ]
        ground_truth.append(np.vstack(cell_boxes))
    return ground_truth


def detect_with_lowsight(detector: Detector, clip: Path, frame_count: int) -> BoxesByFrame:
    results = islice(detector.video(clip), frame_count)
    return [detections.xyxy[detections.class_ids == PERSON_CLASS_ID] for _, detections in results]


def create_slicer(export_path: Path, detector: Detector) -> Callable[[Path, int], BoxesByFrame]:
    """Return a function that detects people with InferenceSlicer's defaults: 640 px tiles with 100 px of overlap."""
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")
    sys.modules["openvino_telemetry"] = None
    import supervision
    from ultralytics import YOLO

    model = YOLO(export_path, task="detect")
    predict = partial(model, conf=detector.conf, imgsz=detector.card.input.size, verbose=False)
    slicer = supervision.InferenceSlicer(lambda bgr: supervision.Detections.from_ultralytics(predict(bgr)[0]))

    def detect_with_slicer(clip: Path, frame_count: int) -> BoxesByFrame:
        results = map(slicer, islice(supervision.get_video_frames_generator(str(clip)), frame_count))
        people = (detections[detections.class_id == PERSON_CLASS_ID] for detections in results)
        return [detections.xyxy[np.argsort(-detections.confidence)] for detections in people]

    return detect_with_slicer


def compute_recall_and_precision(ground_truth: BoxesByFrame, detections: BoxesByFrame) -> tuple[float, float]:
    """Match boxes greedily at `MATCH_IOU`. A second detection of one person is a false positive."""
    true_positive_count = 0
    for expected_xyxy, detected_xyxy in zip(ground_truth, detections, strict=True):
        iou = pairwise_iou(detected_xyxy, expected_xyxy)
        for row in iou:
            if row.max() >= MATCH_IOU:
                iou[:, row.argmax()] = 0
                true_positive_count += 1
    recall = true_positive_count / sum(map(len, ground_truth))
    precision = true_positive_count / max(1, sum(map(len, detections)))
    return recall, precision


def time_detection(detect_people: Callable[[Path, int], BoxesByFrame], clip: Path) -> Measurement:
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    boxes = detect_people(clip, FRAME_COUNT)
    return Measurement(time.perf_counter() - wall_start, time.process_time() - cpu_start, boxes)


def print_results(results: dict[str, list[Measurement]], ground_truth: BoxesByFrame) -> None:
    """Print each method's speed and accuracy, and the speedup of the first method over the second."""
    for name, measurements in results.items():
        frame_rate = FRAME_COUNT / median(measurement.wall_seconds for measurement in measurements)
        cpu_seconds = median(measurement.cpu_seconds for measurement in measurements) / FRAME_COUNT
        recall, precision = compute_recall_and_precision(ground_truth, measurements[0].boxes)
        print(
            f"  {name}: {frame_rate:.2f} frames/s, {cpu_seconds:.2f} CPU s per frame, "
            f"recall {recall:.1%}, precision {precision:.1%}"
        )
    pairs = zip(*results.values(), strict=True)
    speedups = [baseline.wall_seconds / candidate.wall_seconds for candidate, baseline in pairs]
    print(f"  Speedup: {median(speedups):.2f}× (worst round {min(speedups):.2f}×)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "weights", "video", "labels", "cache"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--first-frame", type=int, default=400, help="Lowsight's settings were tuned with 0")
    args = parser.parse_args()
    detector = Detector(args.model, tile=True)
    with av.open(args.video) as container:
        calibration_frames = islice(container.decode(video=0), 0, 384, 12)
        calibration_images = [frame.to_ndarray(format="rgb24") for frame in calibration_frames]
    settings = {
        "format": "openvino",
        "quantize": 8,
        "imgsz": detector.card.input.size,
        "nms": None if detector.card.head == "nms" else False,
    }
    export_path = export_with_ultralytics(args.weights, settings, calibration_images, detector.names, args.cache)
    methods = {
        "Lowsight --tile": partial(detect_with_lowsight, detector),
        "InferenceSlicer": create_slicer(export_path, detector),
    }
    for scene in PLAYING_CELLS:
        clip = args.cache / f"{scene}-{args.first_frame}.mp4"
        if not clip.exists():
            write_clip(clip, render_grid_frames(args.video, scene, args.first_frame), FRAME_RATE)
        for detect_people in methods.values():
            detect_people(clip, 1)  # Warm-up.
        tasks = {name: partial(time_detection, detect_people, clip) for name, detect_people in methods.items()}
        results = run_interleaved(tasks, args.rounds, scene)
        ground_truth = read_ground_truth(args.labels, scene, args.first_frame)
        print(f"The {scene} clip, {sum(map(len, ground_truth))} ground-truth boxes")
        print_results(results, ground_truth)


if __name__ == "__main__":
    main()
