"""Profile the CPU work of GPU training: batch preparation, validation without the forward pass, and saving.

    python benchmarks/training_host.py FOLD WEIGHTS [--imgsz 640]

FOLD is a fold directory that folds.py wrote. WEIGHTS should be fine-tuned on it, so that validation matches a realistic
number of boxes. No GPU is used. Results are CPU time on one thread, as the median of five rounds.
"""

import argparse
import cProfile
import pstats
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import process_time
from timeit import repeat
from unittest.mock import patch

import cv2
import torch

from train.fit import batches
from train.fit.run import TrainingRun
from train.model.hardware import initialize_hardware
from train.model.runtime import CheckpointRuntime
from train.recipes import resolve_config

OPENCV_CALLS = ("<warpAffine>", "<cvtColor>", "<LUT>", "<flip>")
ROUND_COUNT = 5


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    """Return the median CPU time of `ROUND_COUNT` calls, after one warm-up call."""
    return median(repeat(function, timer=process_time, number=1, repeat=1 + ROUND_COUNT)[1:])


def time_batch_preparation(run: TrainingRun) -> None:
    def iterate_batches() -> None:
        for _ in run.trainer.batches.iterate_epoch(1):
            pass

    # cProfile attributes time correctly only if the batches are built on the calling thread.
    with patch.object(batches, "prefetch_map", lambda build_batch, requests, _: map(build_batch, requests)):
        total_seconds = measure_cpu_seconds(iterate_batches)
        with cProfile.Profile(process_time) as profile:
            iterate_batches()
    calls = pstats.Stats(profile).get_stats_profile().func_profiles
    opencv_seconds = sum(calls[name].tottime for name in OPENCV_CALLS if name in calls)
    print(f"One epoch's batches: {total_seconds:.2f} s, with {opencv_seconds:.2f} s in OpenCV, which releases the GIL")


def time_validation(run: TrainingRun) -> None:
    forward = CheckpointRuntime.forward
    output_cache = {}

    def forward_with_cache(runtime: CheckpointRuntime, image: torch.Tensor) -> torch.Tensor:
        key = image[::16, ::16].numpy().tobytes()
        if key not in output_cache:
            output_cache[key] = forward(runtime, image)
        return output_cache[key]

    with patch.object(CheckpointRuntime, "forward", forward_with_cache):
        seconds = measure_cpu_seconds(lambda: run.validator.compute_map(run._build_checkpoint(), "nms"))
    print(f"Validating {len(run.validator.dataset.samples)} images, without the forward pass: {seconds:.2f} s")


def time_saving(run: TrainingRun) -> None:
    # One training step creates the optimiser's moments, which are part of the saved state.
    run.trainer.train_step(next(run.trainer.batches.iterate_epoch(0)))
    run.trainer.optimiser.finish_batch(0, 0)
    print(f"Saving: {measure_cpu_seconds(run._save_state):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fold", type=Path)
    parser.add_argument("weights")
    parser.add_argument("--imgsz", type=int, default=640)
    args = parser.parse_args()
    config = resolve_config({"data": args.fold / "stock", "weights": args.weights, "imgsz": args.imgsz})
    with initialize_hardware("cpu", "fp32") as hardware, TemporaryDirectory() as output_directory:
        torch.set_num_threads(1)
        cv2.setNumThreads(1)
        run = TrainingRun.from_config(config, hardware, Path(output_directory), None)
        time_batch_preparation(run)
        time_validation(run)
        time_saving(run)


if __name__ == "__main__":
    main()
