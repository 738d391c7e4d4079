"""Tabulate the result files that accuracy.py wrote.

python benchmarks/accuracy_table.py RESULTS
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any

from pipeline.cli import print_table
from train.data.dataset import FULL_WEIGHT_BOX_COUNT

BASELINES = ("untuned", "stock-defaults", "stock-adamw")
RunResult = dict[str, Any]
ResultsByContender = dict[str, list[RunResult]]


def compute_map(result: RunResult, metric: str = "map50", min_box_count: int = FULL_WEIGHT_BOX_COUNT) -> float:
    """Return the mean of `metric`, in percent, over the classes with at least `min_box_count` test boxes."""
    return 100 * mean(row[metric] for row in result["by_class"].values() if row["boxes"] >= min_box_count)


def compute_mean_map50(results: list[RunResult]) -> float:
    return mean(map(compute_map, results))


def compute_gains(candidates: list[RunResult], baselines: list[RunResult], **map_options: Any) -> list[float]:
    """Return each candidate run's mAP minus the mean mAP of the baseline runs on the same fold."""
    baseline_scores = defaultdict(list)
    for result in baselines:
        baseline_scores[result["fold"]].append(compute_map(result, **map_options))
    return [
        compute_map(result, **map_options) - mean(baseline_scores[result["fold"]])
        for result in candidates
        if result["fold"] in baseline_scores
    ]


def select_stock_checkpoint(results: list[RunResult]) -> list[RunResult]:
    """Return the scores of best.pt or last.pt, whichever has the higher mean test mAP50. Only stock runs have both."""
    last_results = [result | result["last"] for result in results if "last" in result]
    return max(results, last_results or results, key=compute_mean_map50)


def print_tables(results_directory: Path) -> None:
    """Print the comparisons with the baselines and between recipes, for each epoch count and input size."""
    results: Any = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for path in sorted(results_directory.glob("*.json")):
        result = json.loads(path.read_bytes())
        results[result["epochs"], result["imgsz"]][result["dataset"]][result["contender"]].append(result)
    for (epochs, imgsz), by_dataset in results.items():
        for by_contender in by_dataset.values():
            for contender, runs in by_contender.items():
                by_contender[contender] = select_stock_checkpoint(runs)
        print(f"\n{epochs or 'Default'} epochs at {imgsz} px")
        _print_baseline_table(by_dataset)
        _print_recipe_table(by_dataset)


def _print_baseline_table(by_dataset: dict[str, ResultsByContender]) -> None:
    """Print the default recipe's gain over each dataset's best baseline."""
    contenders = (*BASELINES, "default")
    table = [["Dataset", *BASELINES, "Lowsight", "Runs", "Gain", "Worst run", "Gain, all classes", "Gain, mAP50-95"]]
    gain_rows = []
    for dataset, runs in by_dataset.items():
        scores = {name: compute_mean_map50(runs[name]) for name in contenders if runs[name]}
        baseline_scores = {name: scores[name] for name in BASELINES if name in scores}
        if "default" not in scores or not baseline_scores:
            continue
        candidates = runs["default"]
        baselines = runs[max(baseline_scores, key=baseline_scores.get)]
        gains = compute_gains(candidates, baselines)
        all_class_gain = mean(compute_gains(candidates, baselines, min_box_count=1))
        map50_95_gain = mean(compute_gains(candidates, baselines, metric="map50_95"))
        gain_row = [mean(gains), min(gains), all_class_gain, map50_95_gain]
        gain_rows.append(gain_row)
        score_cells = [f"{scores[name]:.1f}" if name in scores else "" for name in contenders]
        table.append([dataset, *score_cells, str(len(candidates)), *_format_gains(gain_row)])
    if gain_rows:
        mean_gains, worst_gains, all_class_gains, map50_95_gains = zip(*gain_rows, strict=True)
        summary = [mean(mean_gains), min(worst_gains), mean(all_class_gains), mean(map50_95_gains)]
        empty_cells = [""] * (len(contenders) + 1)
        print_table([*table, ["All", *empty_cells, *_format_gains(summary)]])


def _print_recipe_table(by_dataset: dict[str, ResultsByContender]) -> None:
    """Print every other contender's gain over the default recipe."""
    gains_by_recipe = defaultdict(list)
    for runs in by_dataset.values():
        for recipe in set(runs) - {*BASELINES, "default"}:
            gains_by_recipe[recipe] += compute_gains(runs[recipe], runs["default"])
    rows = [
        [recipe, str(len(gains)), *_format_gains([mean(gains), min(gains), max(gains)])]
        for recipe, gains in gains_by_recipe.items()
        if gains
    ]
    if rows:
        print_table([["Contender", "Runs", "Gain over default", "Worst", "Best"], *rows])


def _format_gains(gains: list[float]) -> list[str]:
    return [f"{gain:+.1f}" for gain in gains]


if __name__ == "__main__":
    print_tables(Path(sys.argv[1]))
