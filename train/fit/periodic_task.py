"""Limiting the time that a run spends on scoring and saving between epochs."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

# The interval after a task is this multiple of its duration, up to the maximum.
INTERVAL_PER_TASK_SECOND = 30
MAX_INTERVAL_SECONDS = 300


class PeriodicTask:
    """A task that is due at once, and then after an interval proportional to its last duration."""

    def __init__(self) -> None:
        self._due_at = monotonic()

    @property
    def is_due(self) -> bool:
        return monotonic() >= self._due_at

    @contextmanager
    def measure_duration(self) -> Iterator[None]:
        """Time the task in the `with` block, and schedule its next run."""
        start_time = monotonic()
        yield
        end_time = monotonic()
        self._due_at = end_time + min((end_time - start_time) * INTERVAL_PER_TASK_SECOND, MAX_INTERVAL_SECONDS)
