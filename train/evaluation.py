"""`evaluate`: score a model on a dataset, and write its metrics, predictions and report."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from serve.base.console import log
from serve.base.counts import format_count
from serve.base.files import create_directory_atomically, write_json
from serve.detections import Detections
from serve.model.decoding import Head
from serve.model.letterbox import InputSize
from train.config import Condition
from train.data.dataset import Dataset, Split
from train.data.inspection import inspect, log_problems
from train.reports.evaluation_report import write_evaluation_report
from train.scoring import breakdowns
from train.scoring.coco import AveragePrecision, compute_average_precision, to_xywh
from train.scoring.comparison import compare_models
from train.scoring.matches import Matches, match_detections
from train.scoring.models import ScoredModel, align_settings
from train.scoring.predictor import ClassRemapper, Predictor
from train.scoring.scoring_set import select_held_out_weights, select_scoring_set
from train.scoring.significance import BootstrapScores
from train.scoring.threshold_table import build_threshold_table


@dataclass(frozen=True)
class EvaluationResult:
    """A model's scores, from 0 to 1. `folder` is the output directory."""

    folder: Path
    map50: float
    map50_95: float
    by_class: dict[str, float]
    """The AP50 of each class that has labelled boxes."""
    conclusion: str | None
    """With a baseline model, a few sentences that say which is better."""
    metrics: dict[str, Any] = field(repr=False)
    """Everything in metrics.json."""

    @property
    def report(self) -> Path:
        """The path of the HTML report."""
        return self.folder / "report.html"


def evaluate(
    models: Sequence[ScoredModel],
    data: Path,
    out: Path,
    split: Split | Literal["all"] | None = None,
    conditions: Sequence[Condition] = (),
    head: Head | None = None,
    size: InputSize | None = None,
    labels: str | None = None,
    tile: bool = False,
) -> EvaluationResult:
    """Score `models[0]` on clean frames and on copies degraded by each of `conditions`. `models[1]` is a baseline."""
    inspection = inspect([data], labels)
    log_problems(inspection.dataset.problems)
    models = [select_held_out_weights(model, inspection.dataset, split) for model in models]
    if len(models) > 1:
        model, baseline = align_settings(models[0], models[1], head, size)
    else:
        model = models[0].with_settings(head, size)
        baseline = None
    scoring_set = select_scoring_set(inspection, models, split)
    dataset = scoring_set.dataset
    loaded_model = model.load()
    predictor = Predictor(dataset, model.size, tile)
    remap = ClassRemapper(model.label, model.names, dataset)

    def score_condition(condition: Condition | None) -> tuple[list[Detections], AveragePrecision, Matches]:
        predictions = list(map(remap, predictor(loaded_model, condition)))
        precision = compute_average_precision(dataset.samples, predictions, len(dataset.names))
        return predictions, precision, match_detections(dataset.samples, predictions)

    predictions, precision, matches = score_condition(None)
    thresholds = breakdowns.get_class_thresholds(loaded_model.card.thresholds, model.names, dataset.names)
    metrics = {
        "model": model.label,
        "head": model.head,
        "imgsz": model.size,
        "tile": tile,
        "scored_on": scoring_set.description,
        "images": len(dataset.samples),
        "boxes": len(matches.labels.image_index),
        **_summarize_scores(precision, matches),
        "map50_interval": BootstrapScores(matches, scoring_set.blocks).interval,
        "by_class": breakdowns.score_by_class(precision, matches, dataset.names, thresholds),
        "by_size": breakdowns.score_by_size(matches),
        "by_contrast": breakdowns.score_by_contrast(matches, dataset.samples, predictor.images),
        **build_threshold_table(matches, dataset.names, loaded_model.card.thresholds.conf, thresholds),
        "worst_frames": breakdowns.list_worst_frames(matches, dataset.samples, thresholds),
        "degraded": {condition: _summarize_scores(*score_condition(condition)[1:]) for condition in conditions},
        "problems": [asdict(problem) for problem in dataset.problems],
    }
    if baseline:
        metrics["against"] = compare_models(model, predictions, baseline, scoring_set, tile)

    with create_directory_atomically(out) as directory:
        write_json(directory / "predictions.json", _to_coco_results(dataset, predictions), indent=None)
        write_evaluation_report(
            directory / "report.html", metrics, dataset, predictions, precision, matches, thresholds
        )
        write_json(directory / "metrics.json", metrics)
    by_class = {name: row["map50"] for name, row in metrics["by_class"].items()}
    conclusion = metrics["against"]["conclusion"] if baseline else None
    result = EvaluationResult(out, precision.map50, precision.map50_95, by_class, conclusion, metrics)
    scores = f"mAP50 {result.map50:.1%}, mAP50-95 {result.map50_95:.1%}"
    image_count = format_count(len(dataset.samples), "image")
    log.info("%s: %s on %s (%s).", model.label, scores, image_count, scoring_set.description)
    if conclusion:
        log.info("%s", conclusion)
    log.info("Wrote %s", result.report)
    return result


def _summarize_scores(precision: AveragePrecision, matches: Matches) -> dict[str, Any]:
    by_slenderness = breakdowns.score_by_slenderness(matches)
    return {"map50": precision.map50, "map50_95": precision.map50_95, "by_slenderness": by_slenderness}


def _to_coco_results(dataset: Dataset, predictions: list[Detections]) -> list[dict[str, Any]]:
    """Convert to COCO's results format. Without COCO ids, an image's id is its file's stem and classes count from 0."""
    return [
        {
            "image_id": sample.path.stem if sample.coco_id is None else sample.coco_id,
            "file_name": sample.path.name,
            "category_id": dataset.coco_ids.get(label, class_id),
            "label": label,
            "bbox": [round(value, 2) for value in to_xywh(box)],
            "score": round(score, 5),
        }
        for sample, detections in zip(dataset.samples, predictions, strict=True)
        for box, score, class_id, label in zip(
            detections.xyxy.tolist(),
            detections.scores.tolist(),
            detections.class_ids.tolist(),
            detections.labels,
            strict=True,
        )
    ]
