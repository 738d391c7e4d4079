"""Scoring models on a run's validation set."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from serve.detections import Detections, pairwise_iou
from serve.model.card import HeadResult, Thresholds, Tuning
from serve.model.decoding import HEADS, Head
from train.config import TrainConfig
from train.data.dataset import Dataset
from train.history import ClassResult, ExampleImage
from train.model.checkpoint import Checkpoint
from train.model.runtime import prepare_for_detection
from train.reports.figures import render_frame, render_labelled_frame
from train.scoring import breakdowns
from train.scoring.coco import AveragePrecision, compute_average_precision
from train.scoring.matches import MATCH_IOU, Matches, match_detections
from train.scoring.predictor import Predictor
from train.scoring.significance import BootstrapScores, compute_weighted_map50
from train.scoring.thresholds import NMS_IOU, choose_thresholds

DEFAULT_HEAD: Head = "nms"
# The results of a model that has not been scored: only the NMS IoU differs from the defaults.
UNSCORED_HEADS = dict.fromkeys(HEADS, HeadResult(thresholds=Thresholds(nms_iou=NMS_IOU)))
EXAMPLE_COUNT = 4
EXAMPLE_SIDE = 480
# A confusion is reported if it affects at least this count and this fraction of a class's objects.
MIN_CONFUSION_COUNT = 3
MIN_CONFUSION_FRACTION = 0.1


def get_initial_head(config: TrainConfig) -> Head:
    """Return the head that a run uses unless model selection chooses the other."""
    return DEFAULT_HEAD if config.head == "auto" else config.head


@dataclass(frozen=True)
class ScoredDetections:
    """The detections of one model and head on the validation set, with their metrics."""

    detections: list[Detections]
    precision: AveragePrecision
    matches: Matches
    resampled: BootstrapScores
    result: HeadResult
    thresholds: np.ndarray

    def filter_detections(self, image_index: int) -> Detections:
        """Return the detections in the image at `image_index` that reach their class's threshold."""
        detections = self.detections[image_index]
        return detections[detections.scores >= self.thresholds[detections.class_ids]]


class Validator:
    """Runs models on the validation set, with the same preprocessing and decoding as deployment."""

    def __init__(self, dataset: Dataset, blocks: np.ndarray, imgsz: int, device: torch.device) -> None:
        self.dataset = dataset
        self.blocks = blocks
        self.imgsz = imgsz
        self.device = device
        self._predictor = Predictor(dataset, imgsz)

    def compute_map(self, model: Checkpoint, head: Head) -> HeadResult:
        """Compute mAP only, for the log and the training curve."""
        precision = compute_average_precision(
            self.dataset.samples, self._run_detection(model, head), len(self.dataset.names)
        )
        return HeadResult(map50=precision.map50, map50_95=precision.map50_95)

    def compute_weighted_map50(self, model: Checkpoint, head: Head) -> float:
        """Compute mAP50 with rare classes down-weighted."""
        return compute_weighted_map50(match_detections(self.dataset.samples, self._run_detection(model, head)))

    def break_down_results(self, tuned: ScoredDetections, initial: ScoredDetections | None) -> dict[str, Any]:
        """Return the fields of `ValidationResult` that hold results by class, size and contrast, and example images."""
        return {
            "by_class": self._compute_class_results(tuned, initial),
            "by_size": breakdowns.score_by_size(tuned.matches),
            "by_contrast": breakdowns.score_by_contrast(tuned.matches, self.dataset.samples, self._predictor.images),
            "examples": self._draw_examples(tuned, initial),
        }

    def score_head(self, model: Checkpoint, head: Head, default_conf: float) -> ScoredDetections:
        """Score one head with bootstrap resampling, and choose its thresholds starting from `default_conf`."""
        samples = self.dataset.samples
        names = self.dataset.names
        detections = self._run_detection(model, head)
        precision = compute_average_precision(samples, detections, len(names))
        matches = match_detections(samples, detections)
        thresholds = choose_thresholds(matches, self.blocks, names, default_conf)
        result = HeadResult(thresholds=thresholds, map50=precision.map50, map50_95=precision.map50_95)
        by_class = np.array([thresholds.by_class[name] for name in names])
        return ScoredDetections(detections, precision, matches, BootstrapScores(matches, self.blocks), result, by_class)

    def _run_detection(self, model: Checkpoint, head: Head) -> list[Detections]:
        tuning = Tuning(imgsz=self.imgsz, head=head, heads=UNSCORED_HEADS)
        return self._predictor(prepare_for_detection(replace(model, tuning=tuning), device=self.device))

    def _compute_class_results(
        self, tuned: ScoredDetections, initial: ScoredDetections | None
    ) -> dict[str, ClassResult]:
        names = self.dataset.names
        confusion_counts = self._count_confusions(tuned)
        results = {}
        for name, row in breakdowns.score_by_class(tuned.precision, tuned.matches, names, tuned.thresholds).items():
            class_id = names.index(name)
            confusions = [(n, predicted) for (actual, predicted), n in confusion_counts.items() if actual == class_id]
            count, confused_id = max(confusions, default=(0, 0))
            results[name] = ClassResult(
                untuned_map50=float(initial.precision.ap50[class_id]) if initial else None,
                confused_with=names[confused_id]
                if count >= max(MIN_CONFUSION_COUNT, MIN_CONFUSION_FRACTION * row["boxes"])
                else None,
                **row,
            )
        return results

    def _count_confusions(self, scored: ScoredDetections) -> Counter[tuple[int, int]]:
        """Count the objects whose best detection has the wrong class, by actual and predicted class id."""
        counts: Counter[tuple[int, int]] = Counter()
        for image_index, sample in enumerate(self.dataset.samples):
            detections = scored.filter_detections(image_index)
            counted = ~sample.ignored
            is_match = pairwise_iou(sample.xyxy[counted], detections.xyxy) >= MATCH_IOU
            for actual, boxes in zip(sample.class_ids[counted].tolist(), is_match, strict=True):
                if boxes.any() and (predicted := int(detections.class_ids[boxes.argmax()])) != actual:
                    counts[actual, predicted] += 1
        return counts

    def _draw_examples(self, tuned: ScoredDetections, initial: ScoredDetections | None) -> list[ExampleImage]:
        """Draw evenly spaced validation images, so that the choice favours neither model."""
        samples = self.dataset.samples
        labelled_indices = [image_index for image_index, sample in enumerate(samples) if len(sample.xyxy)]
        return [
            ExampleImage(
                name=samples[image_index].path.name,
                labels=render_labelled_frame(samples[image_index], self.dataset.names, EXAMPLE_SIDE),
                untuned=render_frame(samples[image_index], initial.filter_detections(image_index), EXAMPLE_SIDE)
                if initial
                else None,
                tuned=render_frame(samples[image_index], tuned.filter_detections(image_index), EXAMPLE_SIDE),
            )
            for image_index in labelled_indices[:: max(1, len(labelled_indices) // EXAMPLE_COUNT)][:EXAMPLE_COUNT]
        ]
