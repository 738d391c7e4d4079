"""The stored record of one object's time in view."""

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True, slots=True)
class Event:
    """One row of events.csv. Times are in seconds from the source's first frame; paths are relative to the table."""

    source: str
    """The file or camera."""
    track: int = 0
    label: str = ""
    first_time: float = 0
    last_time: float = 0
    best_time: float = 0
    best_score: float = 0
    snapshot: str = ""
    first_clock: datetime | None = None
    """The local date and time of `first_time`. Only streams have it."""
    last_clock: datetime | None = None
    recording: str | None = None
    """The annotated video in which the event starts."""
    recording_time: float | None = None
    """The event's start within `recording`, in seconds."""
    reason: str | None = None
    """Why it was suppressed. Only the rows of suppressed.csv have one."""

    @property
    def title(self) -> str:
        """The class and the track id."""
        return f"{self.label} #{self.track}"

    @property
    def thumbnail(self) -> str:
        """The path of the crop that the page shows."""
        return self.snapshot

    @property
    def period(self) -> str:
        """When the object was in view: the date and time of day for a stream, and the position in a file."""
        if self.first_clock and self.last_clock:
            return f"{self.first_clock:%Y-%m-%d %H:%M:%S} to {self.last_clock:%H:%M:%S}"
        return f"{format_time(self.first_time)} to {format_time(self.last_time)}"

    def __str__(self) -> str:
        return f"{self.title}, {self.period}"


def format_time(seconds: float) -> str:
    """Format a position in a video as 01:02.3, or from an hour on as 1:01:02.3."""
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}".removeprefix("0:")
