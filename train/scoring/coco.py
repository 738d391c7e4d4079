"""mAP by the COCO rules, from faster-coco-eval."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from serve.detections import Detections
from serve.model.letterbox import MAX_DETECTIONS
from train.data.dataset import ANY_CLASS, Sample


@dataclass(frozen=True)
class AveragePrecision:
    """`precision` is indexed by IoU threshold, recall step and class. A class with no labelled box is NaN."""

    precision: np.ndarray

    @property
    def ap50(self) -> np.ndarray:
        return self.precision[0].mean(axis=0)

    @property
    def ap50_95(self) -> np.ndarray:
        return self.precision.mean(axis=(0, 1))

    @property
    def map50(self) -> float:
        return float(np.nanmean(self.ap50))

    @property
    def map50_95(self) -> float:
        return float(np.nanmean(self.ap50_95))


def compute_average_precision(
    samples: Sequence[Sample], predictions: Sequence[Detections], class_count: int
) -> AveragePrecision:
    """Score `predictions`, one entry for each of `samples`, against their labels."""
    labels = [
        # COCO ignores a box by marking it as a crowd region. A DontCare region applies to every class.
        _build_annotation(image_id, category, box, iscrowd=int(ignored))
        for image_id, sample in enumerate(samples)
        for box, class_id, ignored in zip(sample.xyxy.tolist(), sample.class_ids.tolist(), sample.ignored, strict=True)
        for category in (range(class_count) if class_id == ANY_CLASS else [class_id])
    ]
    results = [
        _build_annotation(image_id, class_id, box, score=score)
        for image_id, detections in enumerate(predictions)
        for box, class_id, score in zip(
            detections.xyxy.tolist(), detections.class_ids.tolist(), detections.scores.tolist(), strict=True
        )
        if class_id not in samples[image_id].unlabelled_classes
    ]
    ground_truth = _build_coco(labels, len(samples), class_count)
    predicted = _build_coco(results, len(samples), class_count)
    evaluation = COCOeval_faster(ground_truth, predicted, "bbox", print_function=lambda *_: None)
    evaluation.params.maxDets = [MAX_DETECTIONS]
    evaluation.params.areaRng = [[0, 1e12]]
    evaluation.params.areaRngLbl = ["all"]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0, 0]
    return AveragePrecision(np.where(precision < 0, np.nan, precision))


def to_xywh(xyxy: Sequence[float]) -> list[float]:
    """Convert a box's corners to COCO's left, top, width and height."""
    return [xyxy[0], xyxy[1], xyxy[2] - xyxy[0], xyxy[3] - xyxy[1]]


def _build_annotation(image_id: int, class_id: int, xyxy: Sequence[float], **fields: float) -> dict[str, Any]:
    xywh = to_xywh(xyxy)
    return {"image_id": image_id, "category_id": class_id, "bbox": xywh, "area": xywh[2] * xywh[3], **fields}


def _build_coco(annotations: list[dict[str, Any]], image_count: int, class_count: int) -> COCO:
    for annotation_id, annotation in enumerate(annotations, 1):
        annotation["id"] = annotation_id
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image_id} for image_id in range(image_count)],
        "categories": [{"id": class_id} for class_id in range(class_count)],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco
