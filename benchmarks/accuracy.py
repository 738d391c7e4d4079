"""Cross-validate Lowsight against stock ultralytics, with the same postprocessing and evaluator for both.

    python benchmarks/accuracy.py WEIGHTS FOLDS... --out RESULTS [--contenders ...] [--seeds 2] [--jobs 2]

Each FOLDS is a directory that folds.py wrote. A contender is untuned, stock-defaults, stock-adamw or a Lowsight recipe.
A stock name with the suffix -all also trains on the validation split. Each run writes one JSON file to RESULTS, and
runs that have a file are skipped: use a new directory after changing the code.
"""

import argparse
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, astuple, dataclass, replace
from multiprocessing import get_context
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from accuracy_table import print_tables
from stock_run import train_stock

from serve.base.files import write_json
from serve.model.card import HeadResult, Thresholds, Tuning
from serve.model.decoding import DEFAULT_CONF
from train.data.reading import read_dataset
from train.fit.run import run_training
from train.fit.schedule import compute_default_epochs
from train.model.checkpoint import Checkpoint, load_checkpoint
from train.model.network import build_model
from train.model.runtime import prepare_for_detection
from train.recipes import resolve_config
from train.scoring import breakdowns
from train.scoring.coco import compute_average_precision
from train.scoring.matches import match_detections
from train.scoring.predictor import ClassRemapper, Predictor
from train.scoring.thresholds import NMS_IOU

# These speed ultralytics up when several runs share a machine.
STOCK_OPTIONS = {"workers": 0, "cache": "ram", "amp": False, "deterministic": False}
RECORDED_METRICS = ("head", "tuned_share", "got_worse", "map50", "derived")


@dataclass(frozen=True)
class RunSpec:
    """The parameters of one training run. They are also the keys of its result file."""

    dataset: str
    fold: str
    contender: str
    seed: int
    epochs: int | None
    imgsz: int

    @property
    def file_name(self) -> str:
        return "_".join(str(value) for value in astuple(self)) + ".json"


def measure_run(spec: RunSpec, fold_directory: Path, weights: Path, output_directory: Path) -> None:
    """Train one contender on a fold's training set, and write its test scores to `output_directory`."""
    test_set = read_dataset(fold_directory / "test")
    training_set = read_dataset(fold_directory / "frames")
    epochs = spec.epochs or compute_default_epochs(len(training_set.samples))
    options = {"epochs": epochs, "imgsz": spec.imgsz, "seed": spec.seed}
    predictor = Predictor(test_set, spec.imgsz)
    extra_fields = {}
    with TemporaryDirectory() as temporary_path:
        work_directory = Path(temporary_path)
        if spec.contender == "untuned":
            checkpoint = build_untuned_baseline(load_checkpoint(weights), training_set.names, spec.imgsz)
        elif spec.contender.startswith("stock-"):
            data_yaml = shutil.copytree(fold_directory / "stock", work_directory / "data") / "data.yaml"
            if spec.contender.endswith("-all"):
                data_yaml.write_text(data_yaml.read_text().replace("train: images/train", "train: images"))
            preset = spec.contender.split("-")[1]
            best_path = train_stock_baseline(data_yaml, weights, work_directory, preset, **options)
            checkpoint = select_nms_head(load_checkpoint(best_path), spec.imgsz)
            last_checkpoint = select_nms_head(load_checkpoint(best_path.with_name("last.pt")), spec.imgsz)
            extra_fields = {"last": _evaluate_checkpoint(last_checkpoint, predictor)}
        else:
            settings = {"data": fold_directory / "frames", "weights": str(weights), "recipe": spec.contender}
            result = run_training(resolve_config(settings, options), work_directory / "run")
            checkpoint = load_checkpoint(result.weights)
            extra_fields = {key: result.metrics[key] for key in RECORDED_METRICS}
        scores = _evaluate_checkpoint(checkpoint, predictor)
        write_json(output_directory / spec.file_name, asdict(spec) | extra_fields | scores)


def train_stock_baseline(data_yaml: Path, weights: Path, output_directory: Path, preset: str, **options: int) -> Path:
    """Fine-tune `weights` with ultralytics and one of stock_run.py's presets. Return the path of its best.pt."""
    # ultralytics transfers COCO classes by name, and the YOLOv10 authors' checkpoints have no class names.
    initial = load_checkpoint(weights)
    initial.model.names = dict(enumerate(initial.names))
    named_weights = output_directory / "yolov10n.pt"
    torch.save({"model": initial.model, "train_args": {}}, named_weights)
    return train_stock(data_yaml, named_weights, output_directory, preset, **options, **STOCK_OPTIONS)


def build_untuned_baseline(initial: Checkpoint, class_names: list[str], imgsz: int) -> Checkpoint:
    """Build a checkpoint for `class_names` from the initial weights, without training."""
    return select_nms_head(replace(initial, model=build_model(initial, class_names), names=class_names), imgsz)


def select_nms_head(checkpoint: Checkpoint, imgsz: int) -> Checkpoint:
    """Return a copy that uses the NMS head, which is the more accurate one for stock, with Lowsight's IoU threshold."""
    heads = {"nms": HeadResult(thresholds=Thresholds(nms_iou=NMS_IOU))}
    return replace(checkpoint, path=None, tuning=Tuning(imgsz=imgsz, head="nms", heads=heads))


def _evaluate_checkpoint(checkpoint: Checkpoint, predictor: Predictor) -> dict[str, Any]:
    """Return per-class scores, and F1 at the checkpoint's thresholds, the default one and the test-optimal one."""
    test_set = predictor.dataset
    model = prepare_for_detection(checkpoint)
    detections = list(map(ClassRemapper("The model", checkpoint.names, test_set), predictor(model)))
    precision = compute_average_precision(test_set.samples, detections, len(test_set.names))
    matches = match_detections(test_set.samples, detections)
    class_thresholds = breakdowns.get_class_thresholds(model.card.thresholds, checkpoint.names, test_set.names)
    f1_thresholds = {"own": class_thresholds, "usual": DEFAULT_CONF, "best": matches.find_best_threshold()}
    return {
        "by_class": breakdowns.score_by_class(precision, matches, test_set.names, class_thresholds),
        "f1": {name: breakdowns.score_at_threshold(matches, conf)["f1"] for name, conf in f1_thresholds.items()},
    }


def _pin_worker_to_core(core_queue: SimpleQueue) -> None:
    os.sched_setaffinity(0, [core_queue.get()])
    torch.set_num_threads(1)


def measure_pending_runs(
    fold_directories: dict[RunSpec, Path], weights: Path, output_directory: Path, worker_count: int
) -> None:
    """Measure the runs that have no result file, in `worker_count` processes that are pinned to one core each."""
    context = get_context("spawn")
    core_queue = context.SimpleQueue()
    cores = sorted(os.sched_getaffinity(0))
    for worker_index in range(worker_count):
        core_queue.put(cores[worker_index % len(cores)])
    with ProcessPoolExecutor(worker_count, context, _pin_worker_to_core, (core_queue,)) as pool:
        futures = [
            pool.submit(measure_run, spec, fold_directory, weights, output_directory)
            for spec, fold_directory in fold_directories.items()
            if not (output_directory / spec.file_name).exists()
        ]
        for future in futures:
            future.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights", type=Path)
    parser.add_argument("folds", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--contenders", default="untuned,stock-defaults,stock-adamw,default")
    parser.add_argument("--epochs", type=int, default=10, help="0 gives every contender Lowsight's default epoch count")
    parser.add_argument("--imgsz", type=int, default=320)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    fold_directories = {
        RunSpec(dataset.name, fold.name, contender, seed, args.epochs or None, args.imgsz): fold
        for seed in range(args.seeds)
        for contender in args.contenders.split(",")
        for dataset in args.folds
        for fold in sorted(dataset.iterdir())
        if seed == 0 or contender != "untuned"
    }
    measure_pending_runs(fold_directories, args.weights, args.out, args.jobs)
    print_tables(args.out)


if __name__ == "__main__":
    main()
