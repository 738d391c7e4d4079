"""Interleaved timing of the candidates on one source, and the table of results."""

import shutil
from collections.abc import Sequence
from functools import partial
from operator import truediv
from pathlib import Path
from statistics import median
from typing import Any

from pipeline.bench.candidates import LOWSIGHT_NAME, Candidate
from pipeline.bench.interleaving import run_interleaved
from pipeline.bench.quality import compute_psnr, compute_recall
from pipeline.bench.timing import Timing, time_command
from pipeline.cli import print_table
from serve.media.video.containers import VIDEO_SUFFIXES

BenchResults = dict[str, dict[str, Any]]
COLUMNS = ["", "Frames/s", "Range", "Speed-up", "Worst", "First result", "Peak memory", "Recall", "PSNR"]


def compare_candidates(
    candidates: Sequence[Candidate],
    source: Path,
    annotate: bool,
    rounds: int,
    seconds: float,
    reference_score: float,
    work_directory: Path,
) -> BenchResults:
    """Time `candidates` on `source` in interleaved rounds, and measure the quality of their output.

    The first candidate is Lowsight. Recall is relative to the second one's detections from `reference_score` up.
    """
    psnr_by_name: dict[str, float] = {}

    def run_once(candidate: Candidate) -> Timing:
        name = candidate.name
        output_directory = work_directory / "out"
        command = candidate.build_command(source, output_directory, annotate)
        timing = time_command(name, command, output_directory, seconds)
        for path in output_directory.rglob("*"):
            if path.suffix in VIDEO_SUFFIXES and name not in psnr_by_name:
                psnr_by_name[name] = compute_psnr(path, source)
        shutil.rmtree(output_directory)
        return timing

    functions = {candidate.name: partial(run_once, candidate) for candidate in candidates}
    timings = run_interleaved(functions, rounds, f"Timing {source.name}")
    lowsight_lines, baseline_lines, *_ = (runs[0].lines for runs in timings.values())
    results = {}
    for name, runs in timings.items():
        # Motion gating is compared with all detections of ungated Lowsight.
        reference = (lowsight_lines, 0.0) if name.startswith(f"{LOWSIGHT_NAME} ") else (baseline_lines, reference_score)
        stages = [line["milliseconds"] for line in runs[0].lines if "milliseconds" in line]
        results[name] = {
            "rate": median(run.rate for run in runs),
            "rates": [run.rate for run in runs],
            "first_seconds": median(run.first_seconds for run in runs),
            "peak_megabytes": median(run.peak_bytes for run in runs) / 1e6,
            "kept": compute_recall(runs[0].lines, *reference),
            "psnr": psnr_by_name.get(name),
            "milliseconds": {key: median(line[key] for line in stages) for key in stages[0]} if stages else None,
        }
    return results


def print_results(title: str, results: BenchResults) -> None:
    """Print one job's results as a table, followed by each candidate's time per stage."""
    table = [COLUMNS]
    for name, result in results.items():
        rates = result["rates"]
        speedups = [
            results[LOWSIGHT_NAME]["rate"] / result["rate"],
            min(map(truediv, results[LOWSIGHT_NAME]["rates"], rates)),
        ]
        row = [name, f"{result['rate']:.1f}", f"{min(rates):.1f}–{max(rates):.1f}"]
        row += ["" if name.startswith(LOWSIGHT_NAME) else f"{speedup:.2f}×" for speedup in speedups]
        row += [f"{result['first_seconds']:.2f} s", f"{result['peak_megabytes']:.0f} MB"]
        row.append("–" if result["kept"] is None else f"{result['kept']:.1%}")
        row.append("–" if result["psnr"] is None else f"{result['psnr']:.1f} dB")
        table.append(row)
    print(f"\n{title}\n")
    print_table(table)
    for name, result in results.items():
        if stages := result["milliseconds"]:
            print(f"{name}, ms per frame:", ", ".join(f"{stage} {ms:.1f}" for stage, ms in stages.items()))
