"""Measure precision and F1 by confidence threshold on darkened copies of labelled photos.

python benchmarks/untuned_threshold.py COCO_JSON IMAGES MODEL_DIRECTORY...

The head and the threshold of the quickstart's pretrained model were selected from these results.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from export.precision.calibration import underexpose
from serve import Detector
from serve.detections import Detections, pairwise_iou
from serve.media.images import read_image
from train.degradations import degrade

THRESHOLDS = (0.05, 0.1, 0.15, 0.2, 0.25)
MATCH_IOU = 0.5


def count_true_positives(detections: Detections, xyxy: np.ndarray, labels: list[str]) -> int:
    """Match detections to the ground truth (`xyxy`, `labels`) one to one, in descending order of score."""
    is_same_class = np.array(detections.labels, str)[:, None] == np.array(labels, str)
    iou = pairwise_iou(detections.xyxy, xyxy) * is_same_class
    match_count = 0
    for row in iou:
        if row.max(initial=0) > MATCH_IOU:
            match_count += 1
            iou[:, row.argmax()] = 0
    return match_count


def main(annotation_path: Path, image_directory: Path, *model_directories: Path) -> None:
    coco = json.loads(annotation_path.read_bytes())
    class_names = {category["id"]: category["name"] for category in coco["categories"]}
    detectors = {model: Detector(model, min(THRESHOLDS)) for model in model_directories}
    counts = defaultdict(lambda: np.zeros(3))
    for seed, entry in enumerate(coco["images"][::2]):
        boxes = [box for box in coco["annotations"] if box["image_id"] == entry["id"] and not box.get("iscrowd")]
        xyxy = np.array([box["bbox"] for box in boxes], float).reshape(-1, 4)
        xyxy[:, 2:] += xyxy[:, :2]
        labels = [class_names[box["category_id"]] for box in boxes]
        rgb = read_image(image_directory / Path(entry["file_name"]).name)
        for condition, image in (("dark", underexpose(rgb, seed)), ("night", degrade(rgb, "night", seed=seed))):
            for model, detector in detectors.items():
                all_detections = detector(image)
                for threshold in THRESHOLDS:
                    detections = all_detections[all_detections.scores >= threshold]
                    match_count = count_true_positives(detections, xyxy, labels)
                    counts[model, threshold, condition] += match_count, len(detections), len(labels)
    for key, (match_count, detection_count, label_count) in sorted(counts.items()):
        precision = match_count / detection_count
        f1 = 2 * match_count / (detection_count + label_count)
        print(*key, f"precision {precision:.2f}, F1 {f1:.3f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
