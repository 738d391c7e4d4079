"""Latency check: the exported model may be at most 10% slower than stock YOLOv10."""

import math
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import numpy as np

from export.checks.result import CheckResult, Status
from serve.media.images import Pixels
from serve.media.resize import get_image_size
from serve.runtimes import Runtime

MAX_RATIO = 1.10
# 99% of a normal distribution lies within this many standard deviations.
Z_99 = 2.576
WARMUP_RUNS = 3
PAIRS_PER_ROUND = 30
ROUNDS_PER_LOAD = 4
# Memory placement changes a graph's latency by a few percent, so inconclusive timings are repeated after a reload.
MAX_LOADS = 3

InferenceCall = Callable[[], object]
Clock = Callable[[], float]


def check_latency(
    load_model: Callable[[], InferenceCall],
    load_baseline: Callable[[], InferenceCall],
    clock: Clock = time.perf_counter,
) -> CheckResult:
    """Compare two models' latency by the 99% confidence interval of the median ratio.

    The check passes if the interval is below `MAX_RATIO`, fails if it is above, and is otherwise unclear.
    Until it passes, both models are reloaded and timed again. Timings are pooled over all loads.
    """
    seconds: list[list[float]] = []
    for _ in range(MAX_LOADS):
        pairs = _iter_timing_pairs(load_model(), load_baseline(), clock)
        for _ in range(ROUNDS_PER_LOAD):
            seconds += islice(pairs, PAIRS_PER_ROUND)
            result = _evaluate_timings(np.array(seconds))
            if result.passed:
                return result
            if result.failed:
                break
    return result


def create_inference_call(runtime: Runtime, frame: Pixels) -> InferenceCall:
    """Compile `runtime` for the size of `frame`, and return a function that runs it once."""
    # A threshold of 1.0 excludes box decoding, whose cost depends on the weights.
    return partial(runtime.session(get_image_size(frame), streams=1), frame, 1.0)


def _iter_timing_pairs(model: InferenceCall, baseline: InferenceCall, clock: Clock) -> Iterator[list[float]]:
    """Yield the seconds of one run of each model. They run consecutively, so system load affects both equally."""
    for _ in range(WARMUP_RUNS):
        model()
        baseline()
    rng = random.Random(0)  # A fixed alternation could alias with periodic load.
    while True:
        pair = [0.0, 0.0]
        for index in rng.sample((0, 1), 2):
            start_time = clock()
            (model, baseline)[index]()
            pair[index] = clock() - start_time
        yield pair


def _evaluate_timings(seconds: np.ndarray) -> CheckResult:
    low, ratio, high = compute_median_interval(seconds[:, 0] / seconds[:, 1])
    model_ms, baseline_ms = (1000 * np.median(seconds, axis=0)).tolist()
    summary = f"{ratio:.2f}× stock YOLOv10's time (99% interval {low:.2f} to {high:.2f}), {model_ms:.1f} ms per frame"
    status: Status = "passed" if high <= MAX_RATIO else "failed"
    if low <= MAX_RATIO < high:
        status = "unclear"
        summary += f"; the interval includes the limit of {MAX_RATIO:.2f}×. Run `lowsight verify` on an idle machine"
    figures = {
        "ratio": ratio,
        "interval": [low, high],
        "confidence": 0.99,
        "max_ratio": MAX_RATIO,
        "conclusive": status != "unclear",
        "pairs": len(seconds),
        "model_ms": model_ms,
        "baseline_ms": baseline_ms,
    }
    return CheckResult(status, summary, figures)


def compute_median_interval(ratios: np.ndarray) -> tuple[float, float, float]:
    """Return (lower bound, median, upper bound) of the median's distribution-free 99% confidence interval."""
    sorted_ratios = np.sort(ratios)
    rank = max(0, math.floor((len(ratios) - Z_99 * math.sqrt(len(ratios))) / 2) - 1)
    return float(sorted_ratios[rank]), float(np.median(sorted_ratios)), float(sorted_ratios[-1 - rank])
