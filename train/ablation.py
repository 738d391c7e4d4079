"""`ablate`: train recipes × seeds, score each, and tabulate them with intervals."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from serve.base.console import log
from serve.base.counts import format_count
from serve.base.errors import LowsightError
from serve.base.files import require_empty_directory, write_json
from train.ablation_tables import MEASURES, Comparison, build_table, compute_interval, plan_comparisons
from train.config import CONFIG_FILE, TrainConfig, read_run_settings
from train.data.dataset import Split
from train.data.reading import read_dataset
from train.evaluation import evaluate
from train.fit.run import run_training
from train.model.weights import BEST_FILE
from train.recipes import Settings, resolve_config
from train.reports.page import write_page
from train.run_directory import METRICS_FILE, TrainingResult, is_finished
from train.scoring.models import open_model

RUNS_DIRECTORY = "runs"


def ablate(settings: Settings, names: Sequence[str], seeds: int, out: Path) -> dict[str, Any]:
    """Compare the recipes and tables in `names`, and return the contents of table.json.

    Finished runs in `out` are kept, and an interrupted one is resumed.
    """
    if not (out / RUNS_DIRECTORY).is_dir():
        require_empty_directory(out)
    base_config = resolve_config(settings)
    if len(base_config.data) > 1:
        raise LowsightError(f"ablate takes one dataset, got {len(base_config.data)}. Run it once for each.")
    overrides: Settings = {"average_with_earlier": False}  # No effect, but stored ablations must compare equal.
    if not read_dataset(base_config.data[0], base_config.labels).get_split("test"):
        overrides["train_on_held_out"] = False  # The held-out frames then score every model.
    comparisons = [_drop_equal_recipes(comparison, settings, overrides) for comparison in plan_comparisons(names)]
    runs: dict[str, list[dict[str, Any]]] = {recipe: [] for each in comparisons for recipe in each.recipes}
    planned = {}
    # Seeds are the outer loop, so that an interrupted ablation has equally many runs of each recipe.
    for seed, recipe in product(range(seeds), runs):
        directory = out / RUNS_DIRECTORY / f"{recipe}-seed{seed}"
        config = resolve_config(settings | {"recipe": recipe, "seed": seed}, overrides)
        if (directory / CONFIG_FILE).exists() and resolve_config(read_run_settings(directory), overrides) != config:
            raise LowsightError(f"{directory} was trained with other settings. Repeat those, or choose another --out.")
        planned[directory] = config
    for number, (directory, config) in enumerate(planned.items(), 1):
        log.info("Run %d of %d: %s, seed %d", number, len(planned), config.recipe, config.seed)
        runs[config.recipe].append(_train_and_score(config, directory))

    results = [result for results in runs.values() for result in results]
    scored_on = results[0]["scored_on"]
    if reverted_count := sum(result["got_worse"] for result in results):
        scored_on += f" ({format_count(reverted_count, 'run')} kept the initial weights, which scored higher)"
    measures = {
        recipe: {key: compute_interval([result[key] for result in runs[recipe]]) for key in MEASURES} for recipe in runs
    }
    statistics = f"Means over {seeds} seeds with 95% intervals" if seeds > 1 else "One seed, so no intervals"
    summary = {
        "scored_on": scored_on,
        "seeds": seeds,
        "method": f"{statistics}, scored on {scored_on}. Gains are paired by seed. "
        "Degraded means gamma 1.8 and a blur of σ 0.8.",
        "recipes": measures,
        "tables": [build_table(comparison, measures) for comparison in comparisons],
    }
    write_json(out / "table.json", summary)
    write_page(out / "report.html", "ablation.html", **summary)
    return summary


def _drop_equal_recipes(comparison: Comparison, settings: Settings, overrides: Settings) -> Comparison:
    """Keep only the first of any recipes that `settings` and `overrides` make equal."""
    recipes_by_config: dict[str, str] = {}
    for recipe in comparison.recipes:
        config = resolve_config(settings | {"recipe": recipe}, overrides).model_dump_json(exclude={"recipe"})
        first_recipe = recipes_by_config.setdefault(config, recipe)
        if first_recipe != recipe:
            log.warning("Skipped %s: with this dataset and these settings, it equals %s.", recipe, first_recipe)
    return replace(comparison, recipes=list(recipes_by_config.values()))


def _train_and_score(config: TrainConfig, directory: Path) -> dict[str, Any]:
    """Train and evaluate the run in `directory`, skipping finished steps, and return its measures."""
    result = TrainingResult.read(directory) if is_finished(directory) else run_training(config, directory, resume=True)
    training = result.metrics
    evaluation_directory = directory / "evaluation"
    if not evaluation_directory.exists():
        split: Split | None = "test" if training["images"]["test"] else None
        model = open_model(directory / BEST_FILE)
        evaluate([model], config.data[0], evaluation_directory, split, ["article"], labels=config.labels)
    scores = json.loads((evaluation_directory / METRICS_FILE).read_bytes())
    degraded = scores["degraded"]["article"]
    return scores | {
        "got_worse": training["got_worse"],
        "degraded_map50": degraded["map50"],
        "degraded_map50_95": degraded["map50_95"],
        "degraded_slender_map50": degraded["by_slenderness"]["slender"]["map50"],
        "late_box_loss_std": training["late_box_loss_std"],
    }
