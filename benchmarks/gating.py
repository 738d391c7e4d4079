"""Compare `detect --skip-still` with ultralytics' fastest export, from video to JSONL, and measure its recall.

python benchmarks/gating.py MODEL WEIGHTS VIDEO CACHE [--rounds 3]

MODEL is an export of WEIGHTS. CACHE is a directory for the baseline's export. Recall is relative to the detections of
`detect` without motion gating.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from export.frames import sample_frames
from export.precision.calibration import CALIBRATION_FRAMES
from pipeline.bench.candidates import Candidate, create_baselines, create_lowsight_candidate
from pipeline.bench.interleaving import run_interleaved
from pipeline.bench.quality import compute_recall
from pipeline.bench.timing import Timing, time_command
from serve.model.card import ModelCard

DETECT_COMMAND = [sys.executable, "-m", "pipeline.detect"]
# Long enough that every run processes the whole video.
TIME_LIMIT_SECONDS = 3600


def time_candidate(candidate: Candidate, video: Path) -> Timing:
    with TemporaryDirectory() as work_directory:
        output_directory = Path(work_directory, "out")
        command = candidate.build_command(video, output_directory, False)
        return time_command(candidate.name, command, output_directory, TIME_LIMIT_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "weights", "video", "cache"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    card = ModelCard.load(args.model)
    calibration_images = [frame.pixels for frame in sample_frames(args.video, card.input.size, CALIBRATION_FRAMES)]
    (baseline,) = create_baselines(args.weights, card, calibration_images, True, args.cache)
    gated = create_lowsight_candidate(DETECT_COMMAND, args.model, "--skip-still")
    ungated = create_lowsight_candidate(DETECT_COMMAND, args.model)
    # The warm-up compiles and caches the model for each crop shape, as a user's first run does.
    warmup = time_candidate(gated, args.video)
    reference = time_candidate(ungated, args.video)
    tasks = {candidate.name: partial(time_candidate, candidate, args.video) for candidate in (gated, baseline)}
    results = run_interleaved(tasks, args.rounds)

    print(f"{ungated.name}, without gating: {reference.rate:.1f} frames/s in one run")
    print(f"{gated.name}, warm-up run: {warmup.rate:.1f} frames/s")
    for name, timings in results.items():
        print(f"{name}: {median(timing.rate for timing in timings):.1f} frames/s")
    speedups = [timing.rate / baseline_timing.rate for timing, baseline_timing in zip(*results.values(), strict=True)]
    print(f"Speedup: {median(speedups):.2f}× (worst round {min(speedups):.2f}×)")
    recall = min(compute_recall(timing.lines, reference.lines, 0) for timing in results[gated.name])
    precision = min(compute_recall(reference.lines, timing.lines, 0) for timing in results[gated.name])
    reference_count = sum(len(record["detections"]) for record in reference.lines)
    print(f"Worst round: recall {recall:.1%} of {reference_count} ungated detections, precision {precision:.1%}")


if __name__ == "__main__":
    main()
