"""Measure self-training on unlabelled footage, for one set, method and seed.

    python benchmarks/footage.py SET METHOD --seed 0 --inputs DIRECTORY... --weights yolov10n.pt --out RESULTS
    python benchmarks/footage.py --table RESULTS

Datasets are looked up by name in the --inputs directories. Test images are disjoint from the footage, and in a video
they come after it. The methods:

    none    the footage and the class names, with no labels
    label   the footage, and labels for 30 frames that `lowsight label` selects
    even    the footage, and labels for 30 evenly spaced frames
    alone   the 30 frames of `label` without the footage, for the same number of steps
    stock   stock ultralytics on all labels, for 10 epochs
"""

import argparse
import hashlib
import json
import resource
import shutil
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from accuracy import build_untuned_baseline, select_nms_head, train_stock_baseline
from folds import write_coco_dataset, write_stock_dataset

from pipeline.label import label
from pipeline.train import train
from serve.base.files import create_file_atomically, write_json
from serve.detections import Detections
from serve.media.video.burst_sampling import get_evenly_spaced_indices
from train.data.classes import merge_datasets
from train.data.dataset import FULL_WEIGHT_BOX_COUNT, Dataset, Sample, count_objects
from train.data.reading import read_dataset
from train.data.time_order import get_natural_sort_key
from train.footage import teacher
from train.model.checkpoint import Checkpoint, load_checkpoint
from train.model.runtime import prepare_for_detection
from train.scoring.coco import compute_average_precision
from train.scoring.predictor import ClassRemapper, Predictor

METHODS = ("none", "label", "even", "alone", "stock")
LABELLED_FRAME_COUNT = 30
FOOTAGE_FRACTION = 0.7
# Approximate optimiser steps in one epoch on `LABELLED_FRAME_COUNT` frames.
EPOCH_STEPS_WITHOUT_FOOTAGE = 3.6
EPOCH_STEPS_WITH_FOOTAGE = 6.6


@dataclass(frozen=True)
class Scenario:
    """The evaluated dataset, optional daytime footage of the same site, and the classes that method `none` uses."""

    dataset: str
    daytime_dataset: str | None = None
    class_names: tuple[str, ...] = ()


SCENARIOS = {
    "highway": Scenario("highway-night", "highway-day"),
    "highway-night": Scenario("highway-night"),
    "highway-day": Scenario("highway-day"),
    "toll": Scenario("toll-night", "toll-day", ("car", "bus", "truck", "motorcycle")),
    "toll-night": Scenario("toll-night", class_names=("car", "bus", "truck", "motorcycle")),
    "aquarium": Scenario("aquarium"),
    "seabed": Scenario("seabed"),
    "fog": Scenario("dawn-fog"),
    "clear": Scenario("coco-clear", class_names=("person", "car", "chair", "bottle", "cup")),
}


def split_chronologically(samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Return the footage and the test samples: the train/val split if there is one, else a split in file name order."""
    samples = sorted(samples, key=lambda sample: get_natural_sort_key(sample.path.name))
    training_samples = [sample for sample in samples if sample.split == "train"]
    validation_samples = [sample for sample in samples if sample.split == "val"]
    if training_samples and validation_samples:
        return training_samples, validation_samples
    split_index = round(FOOTAGE_FRACTION * len(samples))
    return samples[:split_index], samples[split_index:]


def evaluate_checkpoint(checkpoint: Checkpoint, test_set: Dataset, imgsz: int) -> dict[str, Any]:
    """Return mAP50 over the classes with at least 20 test boxes, mAP50 over all labelled classes, and each AP50."""
    class_mapper = ClassRemapper("The model", checkpoint.names, test_set)
    box_counts = count_objects(test_set.samples, test_set.names)
    detections = list(map(class_mapper, Predictor(test_set, imgsz)(prepare_for_detection(checkpoint, size=imgsz))))
    ap50 = 100 * compute_average_precision(test_set.samples, detections, len(test_set.names)).ap50
    by_class = {name: round(float(ap), 1) for name, ap in zip(test_set.names, ap50, strict=True) if box_counts[name]}
    frequent_class_scores = [ap for name, ap in by_class.items() if box_counts[name] >= FULL_WEIGHT_BOX_COUNT]
    map50 = mean(frequent_class_scores or by_class.values())
    return {"map50": round(map50, 1), "map50_all": round(float(np.nanmean(ap50)), 1), "by_class": by_class}


def measure_scenario(args: argparse.Namespace, work_directory: Path) -> dict[str, Any]:
    """Train with `args.method` on `args.set`, and return the content of the result file."""
    scenario = SCENARIOS[args.set]
    dataset = _find_dataset(scenario.dataset, args.inputs)
    if scenario.class_names and args.method == "none":
        dataset = merge_datasets([dataset], dict.fromkeys(set(dataset.names) - set(scenario.class_names)))
    footage_samples, test_samples = split_chronologically(dataset.samples)
    if args.develop:
        unsplit_samples = [replace(sample, split=None) for sample in footage_samples]
        footage_samples, test_samples = split_chronologically(unsplit_samples)
    recordings = {"main": footage_samples}
    if scenario.daytime_dataset:
        daytime_dataset = _find_dataset(scenario.daytime_dataset, args.inputs)
        recordings["day"] = daytime_dataset.get_split("train") or daytime_dataset.samples
    for name, samples in recordings.items():
        recording_directory = work_directory / "footage" / name
        recording_directory.mkdir(parents=True)
        for sample in samples[:: args.every]:
            shutil.copyfile(sample.path, recording_directory / sample.path.name)

    start_time = time.perf_counter()
    train_model = _train_stock if args.method == "stock" else _train_lowsight
    checkpoint, run_metrics = train_model(footage_samples, dataset.names, args, work_directory)
    seconds = round(time.perf_counter() - start_time)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    test_set = replace(dataset, samples=test_samples[:: args.every])
    untuned = build_untuned_baseline(load_checkpoint(args.weights), test_set.names, args.imgsz)
    return {
        **evaluate_checkpoint(checkpoint, test_set, args.imgsz),
        "untuned": evaluate_checkpoint(untuned, test_set, args.imgsz),
        "boxes": count_objects(test_set.samples, test_set.names),
        "seconds": seconds,
        "peak_mb": peak_mb,
        **run_metrics,
    }


def _find_dataset(name: str, directories: list[Path]) -> Dataset:
    return read_dataset(next(directory / name for directory in directories if (directory / name).exists()))


def _train_lowsight(
    samples: list[Sample], class_names: list[str], args: argparse.Namespace, work_directory: Path
) -> tuple[Checkpoint, dict[str, Any]]:
    """Run `lowsight train`. Return the checkpoint, and the metrics that the result file records."""
    options = {"weights": args.weights, "imgsz": args.imgsz, "seed": args.seed, "out": work_directory / "run"}
    if args.method == "none":
        self_training_steps = args.steps
        options |= {"classes": class_names, "teacher": args.teacher}
    else:
        labelled_samples = _select_labelled_samples(samples, class_names, args, work_directory)
        write_coco_dataset(labelled_samples, class_names, work_directory / "labelled")
        self_training_steps = args.steps // 2
        if args.method == "alone":
            epochs = args.steps / EPOCH_STEPS_WITHOUT_FOOTAGE
        else:
            epochs = args.steps / 2 / EPOCH_STEPS_WITH_FOOTAGE
        options |= {"data": work_directory / "labelled", "epochs": max(2, round(epochs))}
    config_path = work_directory / "settings.yaml"
    write_json(config_path, {"adaptation": {"steps": self_training_steps}} | json.loads(args.settings))
    footage_directory = None if args.method == "alone" else work_directory / "footage"
    result = train(footage=footage_directory, config=config_path, **options)
    return load_checkpoint(result.weights), {key: result.metrics.get(key) for key in ("verdict", "footage")}


def _select_labelled_samples(
    samples: list[Sample], class_names: list[str], args: argparse.Namespace, work_directory: Path
) -> list[Sample]:
    """Return the samples that a user would label. The dataset's ground truth stands in for the user's labels."""
    if args.method == "even":
        return [samples[index] for index in get_evenly_spaced_indices(len(samples), LABELLED_FRAME_COUNT)]
    # Avoid the open-vocabulary teacher unless the initial weights have none of the classes.
    pretrained_names = load_checkpoint(args.weights).names
    known_names = [name for name in class_names if name.lower() in pretrained_names]
    options = {"model": args.weights, "classes": known_names or class_names, "frames": LABELLED_FRAME_COUNT}
    result = label(work_directory / "footage" / "main", work_directory / "selected", **options)
    file_names = {Path(frame["origin"]).name for frame in json.loads((result.folder / "frames.json").read_bytes())}
    return [sample for sample in samples if sample.path.name in file_names]


def _train_stock(
    samples: list[Sample], class_names: list[str], args: argparse.Namespace, work_directory: Path
) -> tuple[Checkpoint, dict[str, Any]]:
    """Train ultralytics on all labels. Return the checkpoint, and no metrics."""
    write_coco_dataset(samples[:: args.every], class_names, work_directory / "all")
    write_stock_dataset(work_directory / "all", work_directory / "stock")
    options = {"epochs": 10 if args.every == 1 else 1, "imgsz": args.imgsz, "seed": args.seed}
    best_path = train_stock_baseline(
        work_directory / "stock/data.yaml", args.weights, work_directory, "adamw", **options
    )
    return select_nms_head(load_checkpoint(best_path), args.imgsz), {}


def install_teacher_cache(cache_directory: Path) -> None:
    """Cache the open-vocabulary teacher's detections on disk, so that further seeds neither load nor run it."""
    load_teacher = cache(teacher.OpenVocabularyDetector)

    def create_cached_teacher(
        model_name: str, class_names: list[str], device: torch.device
    ) -> Callable[[np.ndarray], Detections]:
        def detect_objects(rgb: np.ndarray) -> Detections:
            digest = hashlib.sha256(repr((model_name, class_names)).encode() + rgb.tobytes()).hexdigest()
            cache_path = cache_directory / f"{digest[:24]}.npz"
            if not cache_path.exists():
                detections = load_teacher(model_name, tuple(class_names), device)(rgb)
                with create_file_atomically(cache_path) as temporary_path:
                    np.savez(temporary_path, detections.xyxy, detections.scores, detections.class_ids)
            xyxy, scores, class_ids = np.load(cache_path).values()
            return Detections(xyxy, scores, class_ids, [class_names[class_id] for class_id in class_ids])

        return detect_objects

    teacher.OpenVocabularyDetector = create_cached_teacher


def print_results(results_directory: Path) -> None:
    """Print the mean and the lowest mAP50 over seeds, for each set and method."""
    runs_by_case = defaultdict(list)
    for path in sorted(results_directory.glob("*.json")):
        runs_by_case[path.stem.rpartition("_")[0]].append(json.loads(path.read_bytes()))
    print("| Case | Seeds | Untuned | Mean mAP50 | Worst | Mean over all classes |\n|---|---|---|---|---|---|")
    for name, runs in runs_by_case.items():
        scores = [run["map50"] for run in runs]
        values = runs[0]["untuned"]["map50"], mean(scores), min(scores), mean(run["map50_all"] for run in runs)
        print(f"| {name} | {len(runs)} |", *(f"{value:.1f} |" for value in values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("set", nargs="?", choices=SCENARIOS)
    parser.add_argument("method", nargs="?", choices=METHODS)
    parser.add_argument("--table", type=Path)
    parser.add_argument("--inputs", type=Path, nargs="+")
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--teacher")
    parser.add_argument("--teacher-cache", type=Path, help="cache directory for the teacher's detections")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--imgsz", type=int, default=320)
    parser.add_argument("--steps", type=int, default=900, help="total optimiser steps, at a batch size of 8")
    parser.add_argument("--settings", default="{}", help="additional training settings, as JSON")
    parser.add_argument("--every", type=int, default=1, help="frame stride, for a smoke test")
    parser.add_argument("--develop", action="store_true", help="evaluate on the last 30%% of the footage, for tuning")
    args = parser.parse_args()
    if args.teacher_cache:
        install_teacher_cache(args.teacher_cache)
    if not args.table:
        with TemporaryDirectory() as work_directory:
            result = measure_scenario(args, Path(work_directory))
        suffix = "".join(f"-{option}" for option in ("teacher", "develop") if getattr(args, option))
        write_json(args.out / f"{args.set}_{args.method}{suffix}_{args.seed}.json", result | {"steps": args.steps})
    print_results(args.table or args.out)


if __name__ == "__main__":
    main()
