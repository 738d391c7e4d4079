"""The interface of the workers that search segments, and its local implementation."""

import threading
from pathlib import Path
from typing import Protocol

from serve.apps.search.images import search_image
from serve.apps.search.results import PartialResult
from serve.apps.search.segment_search import search_segment
from serve.apps.search.segments import Segment
from serve.base.errors import LowsightError
from serve.inference.detector import Detector


class WorkersFailedError(LowsightError):
    """The workers cannot continue with any file."""


class Workers(Protocol):
    """Searches segments and images. Up to `thread_count` threads call it at once."""

    thread_count: int

    def search(self, work: Segment | Path) -> PartialResult:
        """Search a video segment or an image file."""

    def stop(self) -> None:
        """Cancel the searches in flight, which then raise an error."""


class LocalWorkers:
    """Searches on the calling thread. Decoding and inference release the GIL."""

    def __init__(self, detector: Detector) -> None:
        self.thread_count = detector.runtime.streams
        self._detector = detector
        self._stopped = threading.Event()

    def search(self, work: Segment | Path) -> PartialResult:
        if isinstance(work, Path):
            return search_image(work, self._detector)
        return search_segment(work, self._detector, self._stopped)

    def stop(self) -> None:
        self._stopped.set()
