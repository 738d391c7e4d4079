"""Persistence of a camera's stationary regions across restarts."""

import time
from contextlib import closing
from pathlib import Path
from typing import Any

from serve.apps.watch.storage.database import Database, build_state_update
from serve.apps.watch.storage.directory import lock_directory
from serve.events.rules.stationary import StationaryRegistry

CHECK_INTERVAL_SECONDS = 10
# A region's pixels change with every frame, so they are written rarely, to limit flash wear.
REFRESH_INTERVAL_SECONDS = 600


class RegionStore:
    """Loads `registry` from the database, and writes it back."""

    def __init__(self, camera: str, database: Database, registry: StationaryRegistry) -> None:
        self._key = f"stationary/{camera}"
        self._database = database
        self._registry = registry
        self._saved: list[dict[str, Any]] = database.load_state(self._key, [])
        self._checked_at = self._saved_at = time.monotonic()
        registry.load_state(self._saved)

    def save(self, force: bool = False) -> None:
        """Write the regions if one was added or removed, or is stale. Without `force`, check at most every 10 s."""
        if not force and time.monotonic() - self._checked_at < CHECK_INTERVAL_SECONDS:
            return
        self._checked_at = time.monotonic()
        state = self._registry.dump_state()
        is_stale = self._checked_at - self._saved_at > REFRESH_INTERVAL_SECONDS and state != self._saved
        if is_stale or _list_identities(state) != _list_identities(self._saved):
            self._database.write(build_state_update(self._key, state))
            self._saved = state
            self._saved_at = self._checked_at


def clear_regions(output_directory: Path) -> None:
    """Delete the stored regions of every camera."""
    with lock_directory(output_directory), closing(Database(output_directory)) as database:
        database.write(("DELETE FROM state WHERE key GLOB 'stationary/*'", ()))


def _list_identities(state: list[dict[str, Any]]) -> list[tuple[list[float], list[str]]]:
    return sorted((region["box"], region["rules"]) for region in state)
