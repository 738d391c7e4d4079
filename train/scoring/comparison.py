"""`evaluate --against`: comparing a model with a baseline, on the same frames and on the classes that both have."""

from dataclasses import replace
from typing import Any

import numpy as np

from serve.detections import Detections
from serve.model.class_names import match_classes
from serve.model.decoding import apply_nms
from serve.model.letterbox import InputSize
from train.data.dataset import ANY_CLASS, Dataset, count_objects
from train.scoring.coco import AveragePrecision, compute_average_precision
from train.scoring.matches import match_detections
from train.scoring.models import ScoredModel
from train.scoring.predictor import Predictor, remap_classes
from train.scoring.scoring_set import ScoringSet
from train.scoring.significance import BootstrapScores, estimate_difference
from train.scoring.thresholds import NMS_IOU


def compare_models(
    model: ScoredModel, predictions: list[Detections], baseline: ScoredModel, scoring_set: ScoringSet, tile: bool
) -> dict[str, Any]:
    """Run `baseline`, compare it with the `predictions` of `model`, and return the `against` entry of metrics.json."""
    dataset, class_ids = _keep_shared_classes(scoring_set.dataset, model, baseline)
    all_counts = count_objects(scoring_set.dataset.samples, scoring_set.dataset.names)
    result: dict[str, Any] = {
        "model": baseline.label,
        "head": baseline.head,
        "imgsz": baseline.size,
        "left_out": [name for name, new_id in zip(all_counts, class_ids, strict=True) if new_id < 0 < all_counts[name]],
    }
    counts = count_objects(dataset.samples, dataset.names)
    if not any(counts.values()):
        conclusion = f"{model.label} and {baseline.label} share no labelled class, so they cannot be compared."
        return result | {"verdict": "unclear", "conclusion": conclusion, "by_class": {}}

    def score_predictions(results: list[Detections], new_ids: np.ndarray) -> tuple[AveragePrecision, BootstrapScores]:
        results = [_merge_classes(detections, new_ids, dataset.names) for detections in results]
        bootstrap = BootstrapScores(match_detections(dataset.samples, results), scoring_set.blocks)
        return compute_average_precision(dataset.samples, results, len(dataset.names)), bootstrap

    precision, bootstrap = score_predictions(predictions, class_ids)
    baseline_precision, baseline_bootstrap = score_predictions(
        Predictor(dataset, baseline.size, tile)(baseline.load()), _map_baseline_classes(dataset.names, model, baseline)
    )
    gain = estimate_difference(bootstrap.unweighted - baseline_bootstrap.unweighted, scoring_set.blocks)
    # The weighted mAP50 must agree, so that a class with few boxes cannot decide the verdict.
    weighted_verdict = bootstrap.compute_gain_over(baseline_bootstrap).verdict
    result |= {
        "map50": baseline_precision.map50,
        "map50_95": baseline_precision.map50_95,
        "own_map50": precision.map50,
        "map50_gain": precision.map50 - baseline_precision.map50,
        "map50_gain_interval": gain.interval,
        "verdict": gain.verdict if weighted_verdict == gain.verdict else "unclear",
        "by_class": {
            name: {"boxes": count, "own_map50": float(precision.ap50[i]), "map50": float(baseline_precision.ap50[i])}
            for i, (name, count) in enumerate(counts.items())
            if count
        },
    }
    return result | {"conclusion": _format_conclusion(model, baseline, result)}


def _keep_shared_classes(dataset: Dataset, model: ScoredModel, baseline: ScoredModel) -> tuple[Dataset, np.ndarray]:
    """Return `dataset` with only the classes that both models have, and the new id of each old class, or -1.

    Classes that map to one baseline class, as pedestrian and people do for a COCO model, are merged. Objects of the
    other classes become ignore regions, so they affect neither score.
    """
    model_ids = match_classes(dataset.names, model.names)
    names_by_baseline_id: dict[int, str] = {}
    new_ids = np.full(len(dataset.names) + 1, ANY_CLASS)  # The last entry maps ANY_CLASS, which is -1, to itself.
    for class_id, baseline_id in enumerate(match_classes(dataset.names, baseline.names)):
        if baseline_id is not None and model_ids[class_id] is not None:
            names_by_baseline_id.setdefault(baseline_id, dataset.names[class_id])
            new_ids[class_id] = list(names_by_baseline_id).index(baseline_id)
    samples = [
        replace(sample, class_ids=new_ids[sample.class_ids], ignored=sample.ignored | (new_ids[sample.class_ids] < 0))
        for sample in dataset.samples
    ]
    return replace(dataset, names=list(names_by_baseline_id.values()), samples=samples), new_ids[:-1]


def _map_baseline_classes(names: list[str], model: ScoredModel, baseline: ScoredModel) -> np.ndarray:
    """Return each baseline class's index in `names`, or -1. Classes that map to one class of `model` are merged."""
    indices = {model_id: index for index, model_id in enumerate(match_classes(names, model.names))}
    class_ids = np.array([indices.get(model_id, -1) for model_id in match_classes(baseline.names, model.names)])
    class_ids[np.array(match_classes(names, baseline.names))] = np.arange(len(names))
    return class_ids


def _merge_classes(detections: Detections, class_ids: np.ndarray, names: list[str]) -> Detections:
    detections = remap_classes(detections, class_ids, names)
    if len(names) == (class_ids >= 0).sum():
        return detections
    # Merging classes can leave two boxes of one class on one object.
    rows = np.column_stack([detections.xyxy, detections.scores, detections.class_ids, np.arange(len(detections))])
    return detections[apply_nms(rows, NMS_IOU)[:, 6].astype(int)]


def _format_conclusion(model: ScoredModel, baseline: ScoredModel, result: dict[str, Any]) -> str:
    verdict = {
        "better": f"{model.label} is better than {baseline.label}",
        "worse": f"{baseline.label} is better than {model.label}",
        "unclear": "These frames cannot tell which model is better",
    }[result["verdict"]]
    scope = "On their shared classes, " if result["left_out"] else ""
    size = _format_size(model.size)
    baseline_size = _format_size(baseline.size)
    text = (
        f"{verdict}. {scope}mAP50 is {100 * result['own_map50']:.1f} for {model.label} and "
        f"{100 * result['map50']:.1f} for {baseline.label}, "
    )
    if size == baseline_size:
        text += f"both at {size} px."
    else:
        text += f"at {size} and {baseline_size} px. To compare at one size, export both with the same --imgsz."
    for compared in (model, baseline):
        if compared.tuning.recipe and compared.size != compared.tuning.imgsz:
            text += f" {compared.label} was trained at {compared.tuning.imgsz} px."
    if result["left_out"]:
        text += f" Not compared: {', '.join(result['left_out'])}."
    return text


def _format_size(size: InputSize) -> str:
    return str(size) if isinstance(size, int) else f"{size[0]}x{size[1]}"
