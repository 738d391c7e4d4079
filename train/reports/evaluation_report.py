"""`evaluate`'s report.html."""

from pathlib import Path
from typing import Any

import numpy as np

from serve.detections import Detections
from train.data.dataset import Dataset
from train.reports.figures import plot_lines, render_frame, render_labelled_frame
from train.reports.page import write_page
from train.scoring.breakdowns import score_at_threshold
from train.scoring.coco import AveragePrecision
from train.scoring.matches import RECALL_STEPS, Matches

MAX_CHARTED_CLASSES = 8


def write_evaluation_report(
    path: Path,
    metrics: dict[str, Any],
    dataset: Dataset,
    predictions: list[Detections],
    precision: AveragePrecision,
    matches: Matches,
    class_thresholds: np.ndarray,
) -> None:
    """Write the page, whose numbers all come from `metrics`. `class_thresholds` has one entry for each class."""
    by_class = metrics["by_class"]
    charted_classes = sorted(by_class, key=lambda name: -by_class[name]["boxes"])[:MAX_CHARTED_CLASSES]
    curves = {name: (RECALL_STEPS, precision.precision[0, :, dataset.names.index(name)]) for name in charted_classes}
    thresholds = np.linspace(0.02, 0.98, 49)
    sweep = [score_at_threshold(matches, conf) for conf in thresholds]
    by_threshold = {key: (thresholds, [point[key] for point in sweep]) for key in ("precision", "recall", "f1")}
    charts = [plot_lines("Precision at IoU 0.5", "Recall", curves), plot_lines("By threshold", "Score", by_threshold)]

    def draw_frame(index: int) -> dict[str, str]:
        sample = dataset.samples[index]
        reported = predictions[index][predictions[index].meets_thresholds(class_thresholds.astype(np.float32))]
        return {"labels": render_labelled_frame(sample, dataset.names), "detections": render_frame(sample, reported)}

    images = [draw_frame(entry["index"]) for entry in metrics["worst_frames"]]
    write_page(path, "evaluation.html", metrics=metrics, problems=dataset.problems, charts=charts, images=images)
