"""Compare the wall time of `lowsight evaluate` and `yolo val`, including start-up, in interleaved rounds.

python benchmarks/evaluate_speed.py DATA MODEL ULTRALYTICS_EXPORT IMGSZ

DATA is the stock/ directory of a fold that folds.py wrote.
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from pipeline.bench.interleaving import measure_seconds, run_interleaved

ROUND_COUNT = 3
YOLO_ENTRY_POINT = (
    "import sys; sys.modules['openvino_telemetry'] = None; from ultralytics.cfg import entrypoint; entrypoint()"
)


def time_python(arguments: list[str], output_option: str) -> float:
    """Return the wall time in seconds of one Python process, which gets a temporary directory as `output_option`."""
    with TemporaryDirectory() as output_directory:
        command = [sys.executable, *arguments, f"{output_option}={output_directory}"]
        environment = os.environ | {"YOLO_OFFLINE": "1"}
        return measure_seconds(lambda: subprocess.run(command, check=True, capture_output=True, env=environment))


def main(data: str, model: str, baseline_model: str, imgsz: str) -> None:
    lowsight_arguments = ["-m", "pipeline.evaluate", model, "--data", data, "--split", "val", "--no-degraded"]
    baseline_options = [f"model={baseline_model}", f"data={Path(data, 'data.yaml')}", "split=val", f"imgsz={imgsz}"]
    tasks = {
        "Lowsight": partial(time_python, lowsight_arguments, "--out"),
        "ultralytics": partial(time_python, ["-c", YOLO_ENTRY_POINT, "detect", "val", *baseline_options], "project"),
    }
    durations = run_interleaved(tasks, ROUND_COUNT)
    for name, seconds in durations.items():
        speedup = median(seconds) / median(durations["Lowsight"])
        print(f"{name}: {median(seconds):.1f} s; Lowsight's speedup is {speedup:.2f}×")


if __name__ == "__main__":
    main(*sys.argv[1:])
