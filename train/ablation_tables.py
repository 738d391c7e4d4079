"""The tables that `ablate` prints: their rows, baselines, published figures and statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import stats

from train.recipes import DESCRIPTIONS, TABLES

Cell = dict[str, Any]
"""A measure's `mean`, the `margin` of its 95% interval, and its `values` for each seed."""

MEASURES = {
    "map50": "mAP50",
    "map50_95": "mAP50-95",
    "degraded_map50": "Degraded mAP50",
    "degraded_map50_95": "Degraded mAP50-95",
    "degraded_slender_map50": "Degraded slender mAP50",
    "late_box_loss_std": "Late box-loss std",
}
# Each is a measure's difference from the baseline, paired by seed.
GAINS = {"gain": "map50", "degraded_gain": "degraded_map50"}


@dataclass(frozen=True)
class TableLayout:
    """The columns of a table, and the figures that its paper states, by recipe and column."""

    title: str
    columns: tuple[str, ...] = (*MEASURES, "gain")
    published: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    note: str = ""


_ARTICLE_COLUMNS = (
    "degraded_map50",
    "degraded_gain",
    "degraded_map50_95",
    "degraded_slender_map50",
    "late_box_loss_std",
    "gain",
)
_ARTICLE_FIGURES = {
    "ciou": ("35.2", "", "19.3", "31.0", "0.37", ""),
    "distance": ("36.4", "+1.2", "20.1", "32.1", "0.27", ""),
    "aspect": ("35.9", "+0.7", "19.8", "32.8", "0.31", ""),
    "both": ("37.4", "+2.2", "21.1", "34.6", "0.21", "within 0.1"),
    "both-no-warm-up": ("", "about +1.2", "", "", "", ""),
}
_LAYOUTS = {
    "article": TableLayout(
        "Smooth CIoU: the article's table",
        _ARTICLE_COLUMNS,
        {recipe: dict(zip(_ARTICLE_COLUMNS, row, strict=True)) for recipe, row in _ARTICLE_FIGURES.items()},
        "The article's figures are in parentheses. It names no dataset, so compare the gains, not the scores. "
        "Every row clips the box branches' gradients at norm 10.",
    ),
    "afl": TableLayout(
        "Adaptive Focal Loss: the table of Xiao, Kong, Zong and Yang",
        ("map50", "gain", "map50_95"),
        {
            "adaptive-alpha": {"gain": "above 0"},
            "adaptive-gamma": {"gain": "above 0"},
            "adaptive-both": {"gain": "+3.45 on VOC2007, +1.87 on VOC2012"},
        },
        "The figures in the paper's text are in parentheses. The loss is reconstructed from that text.",
    ),
    "ingredients": TableLayout("The ingredients of the default recipe"),
}


@dataclass(frozen=True)
class Comparison:
    """The recipes of one table. The first is the baseline."""

    layout: TableLayout
    recipes: list[str]


def plan_comparisons(names: Sequence[str]) -> list[Comparison]:
    """Return one comparison for each table in `names`, and one more for the single recipes among them."""
    names = list(dict.fromkeys(names))
    comparisons = [Comparison(_LAYOUTS[name], TABLES[name]) for name in names if name in TABLES]
    if recipes := [name for name in names if name not in TABLES]:
        comparisons.append(Comparison(TableLayout("Recipes"), recipes))
    return comparisons


def compute_interval(values: Sequence[float | None]) -> Cell:
    """Return the mean of the values that are not None, and the half-width of Student's 95% interval for it."""
    present = np.array([value for value in values if value is not None])
    margin = stats.t.ppf(0.975, len(present) - 1) * stats.sem(present) if len(present) > 1 else None
    return {"mean": present.mean() if len(present) else None, "margin": margin, "values": list(values)}


def build_table(comparison: Comparison, measures: Mapping[str, Mapping[str, Cell]]) -> dict[str, Any]:
    """Return a table as table.json stores it, given each recipe's measures. The page and the terminal show `text`."""
    layout = comparison.layout
    baseline = comparison.recipes[0]
    rows: dict[str, dict[str, Any]] = {}
    for recipe in comparison.recipes:
        rows[recipe] = {
            "description": DESCRIPTIONS[recipe],
            "published": {key: text for key, text in layout.published.get(recipe, {}).items() if text},
        }
        for gain, measure in GAINS.items():
            differences = np.subtract(measures[recipe][measure]["values"], measures[baseline][measure]["values"])
            rows[recipe][gain] = compute_interval(differences.tolist() if recipe != baseline else [])
    headings = MEASURES | {gain: f"{MEASURES[measure]} over {baseline}" for gain, measure in GAINS.items()}
    text = [["Recipe", *(headings[key] for key in layout.columns)]]
    for recipe, row in rows.items():
        cells = {**measures[recipe], **row}
        text.append([recipe, *(_format_cell(key, cells[key], row["published"].get(key)) for key in layout.columns)])
    return {"title": layout.title, "baseline": baseline, "note": layout.note, "rows": rows, "text": text}


def _format_cell(key: str, cell: Cell, published: str | None) -> str:
    scale, digits = (1, 3) if key == "late_box_loss_std" else (100, 1)
    sign = "+" if key in GAINS else ""
    text = "–" if cell["mean"] is None else f"{scale * cell['mean']:{sign}.{digits}f}"
    if cell["margin"] is not None:
        text += f" ± {scale * cell['margin']:.{digits}f}"
    return f"{text} ({published})" if published else text
