"""Compare a Lowsight export with a stock ultralytics model at 640 px, in mAP50 and in throughput from video to JSONL.

python benchmarks/tuned_speed.py MODEL STOCK.pt TEST_SET VIDEO --cache DIR [--calibration FRAMES]

MODEL is a model directory, or a run directory, which is exported with `--imgsz auto`. STOCK.pt gets ultralytics'
fastest export, OpenVINO INT8 at the frames' aspect ratio, once for each head. --cache stores the exports and the
baselines' detections.
"""

import argparse
import hashlib
import json
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from export.frames import sample_frames
from export.precision.calibration import CALIBRATION_FRAMES
from pipeline.bench.candidates import (
    LOWSIGHT_NAME,
    Candidate,
    create_baseline,
    create_lowsight_candidate,
    export_with_ultralytics,
)
from pipeline.bench.comparison import BenchResults, compare_candidates
from pipeline.cli import print_table
from pipeline.export import export
from pipeline.models import find_model
from serve.base.files import compute_sha256
from serve.detections import Detections
from serve.media.resize import get_image_size
from serve.media.video.reader import VideoReader
from serve.model.card import CARD_FILE, ModelCard
from serve.model.decoding import EVALUATION_CONF
from serve.model.letterbox import Letterbox
from train.data.dataset import FULL_WEIGHT_BOX_COUNT, Sample
from train.data.inspection import inspect
from train.model.checkpoint import load_checkpoint, save_checkpoint
from train.scoring.matches import match_detections
from train.scoring.models import open_model
from train.scoring.predictor import ClassRemapper, Predictor
from train.scoring.scoring_set import select_scoring_set
from train.scoring.significance import BootstrapScores

BASELINE_IMGSZ = 640
# The value of ultralytics' `nms` argument that selects each head.
NMS_ARGUMENTS = {"NMS": None, "NMS-free": False}


def compute_cache_key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def resolve_model_directory(model: Path, cache_directory: Path) -> Path:
    """Return the model directory that `model` names. A checkpoint is exported into `cache_directory` first."""
    path = find_model(model)
    if path.is_dir():
        return path
    model_directory = cache_directory / f"lowsight-{compute_cache_key(compute_sha256(path))}"
    if not (model_directory / CARD_FILE).exists():
        export(path, model_directory, imgsz="auto")
    return model_directory


@dataclass(frozen=True)
class StockBaseline:
    """One head of a stock checkpoint, exported and run by ultralytics."""

    weights: Path
    head: str
    calibration_source: Path
    cache_directory: Path

    def create_candidate(self, source_wh: tuple[int, int], **settings: float) -> Candidate:
        input_hw = Letterbox.fit(source_wh, BASELINE_IMGSZ).input_wh[::-1]
        settings = settings | {"imgsz": input_hw, "nms": NMS_ARGUMENTS[self.head]}
        return create_baseline(f"INT8, {self.head}", self._export_model(input_hw), settings)

    def detect_samples(self, samples: list[Sample]) -> tuple[list[str], list[Detections]]:
        """Return the class names and each sample's detections. The export's shape fits the most common image size."""
        modal_wh = Counter(sample.size_wh for sample in samples).most_common(1)[0][0]
        digests = [sample.digest for sample in samples]
        cache_key = compute_cache_key(
            compute_sha256(self.weights), self.head, self.calibration_source.resolve(), digests
        )
        output_directory = self.cache_directory / f"detections-{cache_key}"
        if not output_directory.exists():
            with TemporaryDirectory(dir=self.cache_directory) as work_directory:
                image_directory = Path(work_directory, "images")
                image_directory.mkdir()
                for index, sample in enumerate(samples):
                    (image_directory / f"{index:06}{sample.path.suffix}").symlink_to(sample.path.absolute())
                staging_directory = Path(work_directory, "out")
                candidate = self.create_candidate(modal_wh, conf=EVALUATION_CONF)
                command = candidate.build_command(image_directory, staging_directory, False)
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
                staging_directory.rename(output_directory)
        class_names = load_checkpoint(self.weights).names
        lines = (output_directory / "detections.jsonl").read_text(encoding="utf-8").splitlines()
        return class_names, [_parse_detections(line, class_names) for line in lines]

    def _export_model(self, input_hw: tuple[int, int]) -> Path:
        checkpoint = load_checkpoint(self.weights)
        named_weights = self.cache_directory / f"stock-{compute_cache_key(compute_sha256(self.weights))}.pt"
        if not named_weights.exists():
            save_checkpoint(checkpoint, named_weights)  # The YOLOv10 authors' checkpoints have numeric class names.
        images = [frame.pixels for frame in sample_frames(self.calibration_source, input_hw, CALIBRATION_FRAMES)]
        settings = {"format": "openvino", "quantize": 8, "imgsz": list(input_hw), "nms": NMS_ARGUMENTS[self.head]}
        return export_with_ultralytics(named_weights, settings, images, checkpoint.names, self.cache_directory)


def _parse_detections(jsonl_line: str, class_names: list[str]) -> Detections:
    records = json.loads(jsonl_line)["detections"]
    xyxy = np.array([record["xyxy"] for record in records], np.float32).reshape(-1, 4)
    scores = np.array([record["score"] for record in records], np.float32)
    labels = [record["label"] for record in records]
    class_ids = np.array([class_names.index(label) for label in labels], int)
    return Detections(xyxy, scores, class_ids, labels)


def evaluate_models(
    model_directory: Path, baselines: list[StockBaseline], data: Path, split: str | None
) -> list[BootstrapScores]:
    """Return the scores of Lowsight's export and then of each baseline, on the same images."""
    model = open_model(model_directory)
    test_set = select_scoring_set(inspect([data], model.tuning.labels), [model], split)
    dataset = test_set.dataset
    print(f"mAP50 is on {len(dataset.samples)} images of {data.name}: {test_set.description}.")
    print(
        f"Weighted mAP50 weights a class with fewer than {FULL_WEIGHT_BOX_COUNT} boxes in proportion to its box count."
    )
    predictions = [(model.names, Predictor(dataset, model.size)(model.load()))]
    predictions += [baseline.detect_samples(dataset.samples) for baseline in baselines]
    scores = []
    for class_names, detections in predictions:
        mapped_detections = list(map(ClassRemapper("A model", class_names, dataset), detections))
        scores.append(BootstrapScores(match_detections(dataset.samples, mapped_detections), test_set.blocks))
    return scores


def print_results(timings: BenchResults, scores: dict[str, BootstrapScores]) -> None:
    """Print each model's mAP50 and frame rate, and Lowsight's gain and speedup over each baseline."""
    rows = [["", "mAP50", "Weighted", "Lowsight's gain, 95% CI", "Frames/s", "Speedup", "Worst round"]]
    for name, timing in timings.items():
        row = [name, f"{100 * scores[name].unweighted[0]:.1f}", f"{100 * scores[name].weighted[0]:.1f}"]
        if name == LOWSIGHT_NAME:
            rows.append([*row, "", f"{timing['rate']:.1f}", "", ""])
            continue
        speedup = timings[LOWSIGHT_NAME]["rate"] / timing["rate"]
        worst_speedup = min(np.divide(timings[LOWSIGHT_NAME]["rates"], timing["rates"]))
        gain_interval = scores[LOWSIGHT_NAME].compute_gain_over(scores[name]).interval or ()
        gain_text = " to ".join(f"{100 * bound:+.1f}" for bound in gain_interval)
        rows.append([*row, gain_text, f"{timing['rate']:.1f}", f"{speedup:.2f}×", f"{worst_speedup:.2f}×"])
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "stock", "test_set", "video"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--calibration", type=Path, help="the stock model's training images; default: the video")
    parser.add_argument("--split", choices=["val", "test", "all"], help="a split that neither model was selected on")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4)
    args = parser.parse_args()
    cache_directory = args.cache.absolute()
    cache_directory.mkdir(parents=True, exist_ok=True)

    model_directory = resolve_model_directory(args.model, cache_directory)
    calibration_source = args.calibration or args.video
    baselines = [StockBaseline(args.stock, head, calibration_source, cache_directory) for head in NMS_ARGUMENTS]
    scores = evaluate_models(model_directory, baselines, args.test_set, args.split)
    with VideoReader(args.video) as reader:
        width, height = get_image_size(next(iter(reader)).picture)
    candidates = [create_lowsight_candidate([sys.executable, "-m", "lowsight", "detect"], model_directory)]
    candidates += [baseline.create_candidate((width, height)) for baseline in baselines]
    with TemporaryDirectory() as work_directory:
        timings = compare_candidates(candidates, args.video, False, args.rounds, args.seconds, 1, Path(work_directory))

    card = ModelCard.load(model_directory)
    print(f"{args.video.name} ({width}×{height}) to JSONL.")
    print(f"Lowsight: {card.precision} at {card.input.size} px. Stock: {BASELINE_IMGSZ} px.")
    print_results(timings, dict(zip(timings, scores, strict=True)))


if __name__ == "__main__":
    main()
