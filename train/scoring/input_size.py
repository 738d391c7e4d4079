"""`export --imgsz auto`: finding the smallest input size that costs at most one point of mAP50."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from serve.base.console import log
from serve.base.counts import format_count
from serve.model.card import HeadResult, Thresholds, Tuning
from serve.model.class_names import match_classes
from serve.model.decoding import Head
from serve.model.letterbox import MIN_SIDE, STRIDE, round_up_side
from train.data.dataset import Dataset
from train.data.inspection import inspect
from train.model.weights import find_validated_weights
from train.scoring.coco import compute_average_precision
from train.scoring.matches import Matches, match_detections
from train.scoring.models import ScoredModel, open_model
from train.scoring.predictor import ClassRemapper, Predictor
from train.scoring.scoring_set import remap_dataset_classes
from train.scoring.significance import BootstrapScores, assign_frame_blocks, compute_margin
from train.scoring.thresholds import choose_thresholds

MAX_MAP50_DROP = 0.01
MIN_FRAMES = 20
MIN_BOXES = 50
MAX_FRAMES = 400
# Below this mAP50, every size would pass, because there is almost nothing to lose.
MIN_MAP50 = 0.1


@dataclass(frozen=True)
class SizeChoice:
    """The chosen longer side in pixels, the measurements behind it, and the run's tuning at that size."""

    size: int
    summary: str
    tuning: Tuning
    measurements: dict[str, Any]

    def to_json(self) -> dict[str, Any]:
        """Convert to this choice's entry in verify.json."""
        return {"size": self.size, "summary": self.summary, **self.measurements}


@dataclass(frozen=True)
class AccuracyDrop:
    """The mAP50 that a smaller input size loses. The field names are keys in verify.json."""

    plain: float
    weighted: float
    """The drop in weighted mAP50, in which classes with few boxes count less."""
    weighted_at_most: float
    """The one-sided 95% upper bound of `weighted`, from a block bootstrap."""

    @classmethod
    def from_scores(cls, reference: BootstrapScores, smaller: BootstrapScores) -> "AccuracyDrop":
        """Compare two scores that were bootstrapped with the same blocks."""
        drops = reference.weighted - smaller.weighted
        margin = compute_margin(drops, reference.blocks, quantile=0.95)
        return cls(float(reference.unweighted[0] - smaller.unweighted[0]), float(drops[0]), float(drops[0] + margin))

    @property
    def is_acceptable(self) -> bool:
        return max(self.plain, self.weighted_at_most) <= MAX_MAP50_DROP

    def __str__(self) -> str:
        measured = max(self.plain, self.weighted)
        if measured > MAX_MAP50_DROP:
            return f"loses {100 * measured:.1f} points"
        return f"is within that limit, but the 95% upper bound of its loss is {100 * self.weighted_at_most:.1f} points"


def choose_input_size(checkpoint: Path, head: Head, data: list[Path]) -> SizeChoice:
    """Score decreasing input sizes on held-out frames of `data`, and return the smallest acceptable one.

    The search stops at the first size whose measured drop is too large, so no smaller size can pass by chance.
    """
    shipped = open_model(checkpoint).with_settings(head, None)
    trained_size = round_up_side(shipped.tuning.imgsz)
    inspection = inspect(data, shipped.tuning.labels)
    candidates = [shipped]
    if validated_path := find_validated_weights(checkpoint):
        candidates.append(open_model(validated_path).with_settings(head, None))
    model = max(candidates, key=lambda candidate: len(_select_held_out(candidate, inspection.dataset)))
    indices = _select_held_out(model, inspection.dataset)
    dataset = remap_dataset_classes(shipped.names, shipped.tuning, inspection.dataset)
    dataset = replace(dataset, samples=[dataset.samples[index] for index in indices])
    box_count = sum(int((~sample.ignored).sum()) for sample in dataset.samples)
    measurements: dict[str, Any] = {"weights": model.path.name, "frames": len(indices), "boxes": box_count, "tried": {}}

    def keep_trained_size(reason: str) -> SizeChoice:
        return SizeChoice(trained_size, f"Kept {trained_size} px: {reason}", shipped.tuning, measurements)

    if len(indices) < MIN_FRAMES or box_count < MIN_BOXES:
        actual = f"{format_count(len(indices), 'frame')} with {format_count(box_count, 'box', 'boxes')}"
        return keep_trained_size(
            f"auto needs {MIN_FRAMES} held-out frames with {MIN_BOXES} boxes, got {actual}. Add to --data."
        )
    blocks = assign_frame_blocks(inspection.groups, indices)
    remap = ClassRemapper("The model", model.names, dataset)

    def score_size(size: int) -> tuple[HeadResult, Matches]:
        log.info("Scoring at %d px", size)
        predictions = list(map(remap, Predictor(dataset, size)(model.with_settings(None, size).load())))
        precision = compute_average_precision(dataset.samples, predictions, len(dataset.names))
        result = HeadResult(map50=precision.map50, map50_95=precision.map50_95)
        return result, match_detections(dataset.samples, predictions)

    result, matches = score_size(trained_size)
    reference = BootstrapScores(matches, blocks)
    measurements["map50_as_trained"] = result.map50
    if reference.weighted[0] < MIN_MAP50:
        return keep_trained_size(f"comparing sizes needs a weighted mAP50 of {MIN_MAP50:.0%} at that size.")
    accepted = None
    rejection = ""
    step = STRIDE * max(1, round(trained_size / 10 / STRIDE))
    for size in range(trained_size - step, MIN_SIDE - 1, -step):
        result, matches = score_size(size)
        drop = AccuracyDrop.from_scores(reference, BootstrapScores(matches, blocks))
        measurements["tried"][str(size)] = {"map50": result.map50, **asdict(drop)}
        if drop.is_acceptable:
            accepted = size, result, matches
            rejection = ""
        else:
            rejection = rejection or f" {size} px {drop}."
        if drop.weighted > MAX_MAP50_DROP:
            break
    limit = f"at most 1 mAP50 on {len(indices)} frames that {model.path.name} has not trained on.{rejection}"
    if accepted is None:
        return keep_trained_size(f"no smaller size was shown to cost {limit}")
    size, result, matches = accepted
    result = result.model_copy(update={"thresholds": _refit_thresholds(shipped, matches, blocks, dataset.names)})
    tuning = shipped.tuning.model_copy(update={"heads": shipped.tuning.heads | {head: result}})
    return SizeChoice(size, f"Chose {size} px instead of {trained_size}: it costs {limit}", tuning, measurements)


def _select_held_out(model: ScoredModel, dataset: Dataset) -> list[int]:
    """Return the indices of up to `MAX_FRAMES` frames that `model` has not trained on, outside the test split."""
    samples = dataset.samples
    trained_digests = {*model.tuning.trained_on, *model.tuning.adapted_on}
    usable = {s.digest: index for index, s in enumerate(samples) if s.split != "test" and not s.model_labelled}
    indices = sorted(index for digest, index in usable.items() if digest not in trained_digests)
    if not trained_digests:  # Third-party weights record no training frames, and may have used the training split.
        indices = [index for index in indices if samples[index].split == "val"] or indices
    return indices[:: max(1, math.ceil(len(indices) / MAX_FRAMES))]


def _refit_thresholds(model: ScoredModel, matches: Matches, blocks: np.ndarray, names: list[str]) -> Thresholds:
    """Choose the thresholds of the labelled classes again, because scores shift with the input size."""
    old = model.tuning.get_head_result(model.head).thresholds
    new = choose_thresholds(matches, blocks, names, old.conf)
    by_class = {
        model.names[model_id]: new.by_class[names[class_id]]
        for class_id, model_id in enumerate(match_classes(names, model.names))
        if model_id is not None and class_id in matches.labels.class_id
    }
    conf = new.conf if len(by_class) == len(model.names) else old.conf
    return old.model_copy(update={"conf": conf, "by_class": old.by_class | by_class})
