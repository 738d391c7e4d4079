"""The result of a detection job."""

import errno
import time
from dataclasses import dataclass, field
from pathlib import Path

from serve.base.counts import format_count
from serve.base.errors import LowsightError
from serve.detections import Detections
from serve.events.event import Event
from serve.events.table import read_events
from serve.media.sources import Source
from serve.media.video.frame import Frame
from serve.sinks.jsonl import DETECTIONS_FILE

MAX_REASONS_IF_ALL_FAIL = 10
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


@dataclass
class SourceSummary:
    """The counts for one video, stream or image."""

    name: str
    frames: int = 0
    detections: int = 0
    skipped: int = 0
    """Static frames on which the model did not run."""
    dropped: int = 0
    """Live frames dropped because inference was too slow."""
    seconds: float = 0.0
    max_age: float | None = None
    """The maximum latency from a live frame's arrival to its result, in seconds."""
    error: str | None = None
    """Why the source could not be read to its end."""
    _start_time: float = field(default_factory=time.monotonic, repr=False, compare=False)

    def add(self, frame: Frame | None, detections: Detections) -> None:
        """Count one result. For an image, `frame` is None."""
        now = time.monotonic()
        self.frames += 1
        self.detections += len(detections)
        self.seconds = now - self._start_time
        if frame:
            self.skipped += frame.skipped
            self.dropped += frame.dropped
            if frame.arrival_time is not None:
                self.max_age = max(self.max_age or 0, now - frame.arrival_time)

    def __str__(self) -> str:
        rate = self.frames / self.seconds if self.seconds else 0
        counts = f"{format_count(self.detections, 'detection')} in {format_count(self.frames, 'frame')}"
        text = f"{self.name}: {counts}, {rate:.1f} frames a second"
        if self.skipped:
            text += f"; the model skipped {format_count(self.skipped, 'still frame')}"
        return text if self.max_age is None else f"{text}; {self.dropped} dropped, none older than {self.max_age:.2f} s"


@dataclass(frozen=True)
class DetectionResult:
    """The output directory of `detect`, and a summary of each source."""

    out: Path
    sources: list[SourceSummary]

    @property
    def detections_file(self) -> Path:
        """The JSONL file with a line for every frame."""
        return self.out / DETECTIONS_FILE

    @property
    def events(self) -> list[Event]:
        """The rows of events.csv. There are none without tracking."""
        return read_events(self.out)

    @property
    def failures(self) -> list[str]:
        """The reason for each source that could not be read."""
        return [source.error for source in self.sources if source.error]


class SourcesFailedError(LowsightError):
    """Raised after a job in which some sources could not be read. `result` describes all of them."""

    def __init__(self, result: DetectionResult) -> None:
        self.result = result
        failures = result.failures
        total = len(result.sources)
        if len(failures) < total:
            lines = [f"{len(failures)} of {total} sources could not be read. The rest are in {result.out}.", *failures]
            super().__init__("\n  ".join(lines))
        else:
            more = [f"None of the {total} sources could be read."] if total > MAX_REASONS_IF_ALL_FAIL else []
            super().__init__("\n".join(failures[:MAX_REASONS_IF_ALL_FAIL] + more))


def describe_failure(source: Source, error: Exception) -> str:
    """Return the message for `error` in `source`. Re-raise a disk error, which would affect every source."""
    if isinstance(error, LowsightError):
        return str(error)
    if isinstance(error, OSError) and error.errno in DISK_ERRORS:
        raise error
    # A library's message about a stream may hold its address, and so its password.
    details = getattr(error, "strerror", None) or (str(error) if isinstance(source.location, Path) else "")
    return f"Cannot finish {source.name}: {details or 'it failed'} ({type(error).__name__})."
