"""Compare the speed of `lowsight train` and `yolo train`, each with its defaults, on the same images.

    python benchmarks/training_speed.py FOLD WEIGHTS [--epochs 4] [--our-epochs N] [--imgsz 320] [--rounds 1]

FOLD is a fold directory that folds.py wrote. ultralytics gets every core, and caches its images in memory.
"""

import argparse
import csv
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from serve.base.environment import get_cpu_count


class TrainingSpeed(NamedTuple):
    wall_seconds: float
    """For the whole command, including start-up."""
    images_per_second: float
    """Over all epochs but the first."""


def time_python(*arguments: object) -> float:
    """Return the wall time in seconds of one Python process."""
    start_time = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start_time


def time_lowsight(data: Path, weights: Path, output_directory: Path, epochs: int, imgsz: int) -> TrainingSpeed:
    options = ["--data", data, "--weights", weights, "--out", output_directory, "--epochs", epochs, "--imgsz", imgsz]
    wall_seconds = time_python("-m", "pipeline.train", *options)
    metrics = json.loads((output_directory / "metrics.json").read_bytes())
    epoch_seconds = [epoch["seconds"] for epoch in metrics["epochs"][1:]]
    return TrainingSpeed(wall_seconds, metrics["images"]["train"] * len(epoch_seconds) / sum(epoch_seconds))


def time_stock(data: Path, weights: Path, output_directory: Path, epochs: int, imgsz: int) -> TrainingSpeed:
    script = Path(__file__).with_name("stock_run.py")
    options = ["--epochs", epochs, "--imgsz", imgsz, "--threads", get_cpu_count(), "--cache", "ram"]
    wall_seconds = time_python(script, data / "data.yaml", weights, output_directory, *options)
    with (output_directory / "train/results.csv").open() as file:
        end_times = [float(row["time"]) for row in csv.DictReader(file)]
    image_count = len(list((data / "images/train").iterdir()))
    return TrainingSpeed(wall_seconds, image_count * (len(end_times) - 1) / (end_times[-1] - end_times[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fold", type=Path)
    parser.add_argument("weights", type=Path)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--our-epochs", type=int, help="Lowsight's epoch count, if it differs from --epochs")
    parser.add_argument("--imgsz", type=int, default=320)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    lowsight_epochs = args.our_epochs or args.epochs
    for _ in range(args.rounds):
        with TemporaryDirectory() as work_directory:
            # With an explicit validation split, both trainers see the same images in every epoch.
            data = shutil.copytree(args.fold / "stock", Path(work_directory, "data"))
            candidate = time_lowsight(data, args.weights, Path(work_directory, "lowsight"), lowsight_epochs, args.imgsz)
            baseline = time_stock(data, args.weights, Path(work_directory, "stock"), args.epochs, args.imgsz)
        print(
            f"Wall time: {candidate.wall_seconds:.0f} s against {baseline.wall_seconds:.0f} s, "
            f"{baseline.wall_seconds / candidate.wall_seconds:.2f}×. "
            f"Images/s: {candidate.images_per_second:.1f} against {baseline.images_per_second:.1f}, "
            f"{candidate.images_per_second / baseline.images_per_second:.2f}×.",
            flush=True,
        )


if __name__ == "__main__":
    main()
