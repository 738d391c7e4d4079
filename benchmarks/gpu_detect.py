"""Compare the throughput of `lowsight detect` on a checkpoint and of `yolo predict half=True`, on a CUDA GPU.

python benchmarks/gpu_detect.py WEIGHTS VIDEO [--rounds 3] [--seconds 3]
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from pipeline.bench.candidates import BASELINE_COMMAND
from pipeline.bench.quality import compute_recall
from pipeline.bench.timing import Timing, time_command
from train.model.checkpoint import load_checkpoint, save_checkpoint

# Recall is measured on the baseline's detections with at least this score.
MIN_REFERENCE_SCORE = 0.5


def time_round(weights: Path, video: Path, annotate: bool, seconds: float) -> tuple[Timing, Timing]:
    """Time Lowsight and then ultralytics, each for `seconds` after its warm-up."""
    with TemporaryDirectory() as work_directory:
        lowsight_output = Path(work_directory, "lowsight")
        baseline_output = Path(work_directory, "baseline")
        # Saving adds the class names that the YOLOv10 authors' checkpoint lacks, so both programs give the same labels.
        named_weights = Path(work_directory, "named.pt")
        save_checkpoint(load_checkpoint(weights), named_weights)
        lowsight_command = [sys.executable, "-m", "pipeline.detect", str(named_weights), str(video)]
        lowsight_command += ["--out", str(lowsight_output), "--video" if annotate else "--no-video"]
        settings = {"source": str(video), "project": str(baseline_output), "save": annotate, "half": True, "nms": False}
        baseline_command = [*BASELINE_COMMAND, "predict", str(named_weights), json.dumps(settings)]
        return (
            time_command("Lowsight", lowsight_command, lowsight_output, seconds),
            time_command("ultralytics", baseline_command, baseline_output, seconds),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path)
    parser.add_argument("video", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3)
    args = parser.parse_args()
    for output_name, annotate in (("JSONL", False), ("Annotated video", True)):
        rounds = [time_round(args.weights, args.video, annotate, args.seconds) for _ in range(args.rounds)]
        speedups = [candidate.rate / baseline.rate for candidate, baseline in rounds]
        candidate_rate = median(candidate.rate for candidate, _ in rounds)
        baseline_rate = median(baseline.rate for _, baseline in rounds)
        first_candidate, first_baseline = rounds[0]
        recall = compute_recall(first_candidate.lines, first_baseline.lines, MIN_REFERENCE_SCORE) or 0
        print(
            f"{output_name}: {candidate_rate:.0f} against {baseline_rate:.0f} frames/s, "
            f"speedup {median(speedups):.2f}× (worst round {min(speedups):.2f}×), recall {recall:.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
