"""Counters of data that was dropped, not written or deleted early, for the log, /health and the metrics."""

import math
import threading
import time
from dataclasses import dataclass
from typing import Any

from serve.base.console import log

# Each kind and cause is logged at most once in this interval, and fails the health check for as long.
REPORT_INTERVAL_SECONDS = 60


@dataclass
class _Total:
    count: int = 0
    detail: str = ""
    reported_at: float = -math.inf
    logged_at: float = -math.inf


class DataLossLog:
    """Counts losses since the process started. Thread-safe."""

    def __init__(self) -> None:
        self._totals: dict[tuple[str, str], _Total] = {}
        self._lock = threading.Lock()

    def report(self, kind: str, cause: str, detail: str, count: int = 1) -> None:
        """Add `count` lost items. `kind` and `cause` are metric labels, such as "clips" and "low_disk"."""
        with self._lock:
            total = self._totals.setdefault((kind, cause), _Total())
            total.count += count
            total.detail = detail
            total.reported_at = now = time.monotonic()
            if now - total.logged_at >= REPORT_INTERVAL_SECONDS:
                total.logged_at = now
                log.warning("Lost %s (%s, %d so far): %s.", kind, cause, total.count, detail.rstrip("."))

    def get_totals(self) -> list[dict[str, Any]]:
        """Return the count and the latest detail for each kind and cause."""
        with self._lock:
            return [
                {"kind": kind, "cause": cause, "count": total.count, "latest": total.detail}
                for (kind, cause), total in self._totals.items()
            ]

    def get_problems(self) -> list[str]:
        """Describe the recent losses. `size_limit` is excluded, since the user configured it."""
        with self._lock:
            return [
                f"lost {kind} ({cause}): {total.detail}"
                for (kind, cause), total in self._totals.items()
                if cause != "size_limit" and time.monotonic() - total.reported_at < REPORT_INTERVAL_SECONDS
            ]
