"""External timing of a command by polling its JSONL output, so that all candidates are measured identically."""

import json
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import psutil

from serve.base.errors import LowsightError

WARMUP_FRAMES = 15
POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Timing:
    """The measurements of one run of a command."""

    first_seconds: float
    rate: float
    """Frames per second after the warm-up."""
    peak_bytes: int
    lines: list[dict[str, Any]]


def time_command(name: str, command: list[str], output_directory: Path, seconds: float) -> Timing:
    """Time a command that writes detections into `output_directory`. It is stopped `seconds` after its warm-up."""
    start_time = time.time()
    peak_bytes = 0
    text = b""
    samples: list[tuple[float, int]] = []  # (time, cumulative line count)
    with (
        TemporaryFile() as stderr_file,
        psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=stderr_file) as process,
    ):
        has_ended = is_timed_out = False
        while not (has_ended or is_timed_out):
            time.sleep(POLL_SECONDS)
            has_ended = process.poll() is not None
            with suppress(psutil.Error):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            for file in output_directory.glob("detections*.jsonl"):
                with suppress(FileNotFoundError), file.open("rb") as lines:  # It is renamed at the end.
                    lines.seek(len(text))
                    if chunk := lines.read():
                        text += chunk
                        samples.append((time.time(), chunk.count(b"\n") + (samples[-1][1] if samples else 0)))
            warm_sample = next((point for point in samples if point[1] >= WARMUP_FRAMES), None)
            is_timed_out = warm_sample is not None and samples[-1][0] - warm_sample[0] > seconds
        if not has_ended:
            process.send_signal(signal.SIGINT)
        if process.wait() and has_ended:
            stderr_file.seek(0)
            last_line = stderr_file.read().decode(errors="replace").strip().splitlines()[-1]
            raise LowsightError(f"{name} failed: {last_line}")
    if warm_sample is None or warm_sample == samples[-1]:
        raise LowsightError("The video is too short to time. Use one with at least 100 frames.")
    rate = (samples[-1][1] - warm_sample[1]) / (samples[-1][0] - warm_sample[0])
    return Timing(samples[0][0] - start_time, rate, peak_bytes, [json.loads(line) for line in text.split(b"\n")[:-1]])
