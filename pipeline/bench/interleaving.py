"""Interleaved timing, so that drift in machine speed affects all candidates equally. `benchmarks/` also uses it."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from serve.base.console import show_progress

Result = TypeVar("Result")


def run_interleaved(
    functions: Mapping[str, Callable[[], Result]], rounds: int, description: str = "Timing"
) -> dict[str, list[Result]]:
    """Call each of `functions` once per round, and return its results by name."""
    results: dict[str, list[Result]] = {name: [] for name in functions}
    with show_progress(description, rounds * len(functions)) as advance:
        for name in list(functions) * rounds:
            results[name].append(functions[name]())
            advance()
    return results


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall-clock seconds of one call of `function`."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time
