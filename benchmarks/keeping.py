"""Measure the recall of people with `--keep person`, and its effect on mAP50 for the dataset's classes.

python benchmarks/keeping.py WEIGHTS DATA PHOTOS VIDEO [--seed 0]

DATA needs a validation split. PHOTOS is passed to --rehearse. VIDEO shows people, and is used only for evaluation.
"""

import argparse
import json
from itertools import islice
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import lowsight
from serve.detections import pairwise_iou
from train.data.dataset import FULL_WEIGHT_BOX_COUNT
from train.model.runtime import load_for_detection

MIN_REFERENCE_SCORE = 0.5
MATCH_IOU = 0.5
FRAME_STRIDE = 6


def measure_person_recall(initial_weights: Path, tuned_weights: Path, video: Path, imgsz: int) -> tuple[float, int]:
    """Return the tuned model's recall of the initial model's confident person detections, and their count."""
    initial_model = load_for_detection(initial_weights, "nms", imgsz)
    initial_detector = lowsight.Detector(initial_model, MIN_REFERENCE_SCORE, classes=["person"])
    tuned_detector = lowsight.Detector(tuned_weights, classes=["person"])
    matched_count = 0
    expected_count = 0
    for frame, expected in islice(initial_detector.video(video), 0, None, FRAME_STRIDE):
        iou = pairwise_iou(expected.xyxy, tuned_detector(frame.picture).xyxy)
        matched_count += int((iou >= MATCH_IOU).any(axis=1).sum())
        expected_count += len(expected)
    return matched_count / expected_count, expected_count


def measure_run(args: argparse.Namespace, keep_person: bool) -> dict[str, float]:
    """Train once. Return mAP50 over the classes with at least 20 boxes and, with `keep_person`, the person recall."""
    options = {"weights": args.weights, "epochs": args.epochs, "imgsz": args.imgsz, "seed": args.seed}
    if keep_person:
        options |= {"keep": "person", "rehearse": args.photos}
    with TemporaryDirectory() as work_directory:
        run = lowsight.train(args.data, Path(work_directory, "run"), **options)
        class_scores = [
            row["map50"] for row in run.metrics["by_class"].values() if row["boxes"] >= FULL_WEIGHT_BOX_COUNT
        ]
        result = {"map50": mean(class_scores)}
        if keep_person:
            recall, person_count = measure_person_recall(args.weights, run.weights, args.video, args.imgsz)
            result |= {"people_kept": recall, "people": person_count}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("weights", "data", "photos", "video"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--imgsz", type=int, default=320)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print("Without --keep", json.dumps(measure_run(args, keep_person=False)))
    print("--keep person", json.dumps(measure_run(args, keep_person=True)))


if __name__ == "__main__":
    main()
