"""The report of a training run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from serve.model.decoding import HEADS
from train.data.dataset import FULL_WEIGHT_BOX_COUNT, Problem
from train.history import ValidationResult
from train.reports.figures import plot_lines
from train.reports.page import write_page

LOSS_CHARTS = {"box_loss": "Box loss", "class_loss": "Class loss"}
ADAPTIVE_CHARTS = {
    "box_loss_std": "Standard deviation of the box loss between batches",
    "k": "Knee k",
    "share_past_knee": "Fraction of boxes past the knee",
    "gamma": "Focusing exponent γ",
    "p_hat": "Mean probability of positives, p̂",
}


def write_run_report(
    path: Path, metrics: dict[str, Any], validation: ValidationResult, problems: Sequence[Problem]
) -> None:
    """Write the page. Its numbers are those in `metrics`; `validation` gives only its images and its colour."""
    head = metrics["head"]
    epochs = metrics["epochs"]
    numbers = [epoch["number"] for epoch in epochs]

    def draw_training_chart(key: str, title: str) -> dict[str, str]:
        lines = {str(name): (numbers, [epoch["training"][name][key] for epoch in epochs]) for name in HEADS}
        return plot_lines(title, "Epoch", lines)

    scored_epochs = [epoch for epoch in epochs if head in epoch["validation"]]
    scores = {epoch["number"]: 100 * (epoch["validation"][head]["map50"] or 0) for epoch in scored_epochs}
    progress = plot_lines("Validation mAP50", "Epoch", {head: (list(scores), list(scores.values()))})
    write_page(
        path,
        "run.html",
        m=metrics,
        is_worse=validation.is_worse,
        is_better=validation.gain is not None and validation.gain.verdict == "better",
        examples=validation.examples,
        problems=problems,
        min_box_count=FULL_WEIGHT_BOX_COUNT,
        charts=[progress, *(draw_training_chart(*chart) for chart in LOSS_CHARTS.items())],
        adaptive_charts=[draw_training_chart(*chart) for chart in ADAPTIVE_CHARTS.items()],
    )
