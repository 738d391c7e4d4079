"""Mapping of a file's timestamps to a strictly increasing timeline that starts at 0."""

from fractions import Fraction
from typing import Any

# A smaller backward step is jitter.
MIN_DISCONTINUITY_SECONDS = Fraction(1, 4)
# FFmpeg treats a large backward step in MPEG timestamps as a 33-bit wraparound, and adds 26.5 hours.
MIN_WRAP_SECONDS = 6 * 3600


def to_fraction(rational: Any) -> Fraction | None:
    """Convert PyAV's rational, or return None if it is unset: None in PyAV 17, and a zero term in PyAV 19."""
    return Fraction(rational) if rational else None


def is_discontinuity(step: Fraction, format_name: str) -> bool:
    """Return True if a timestamp difference of `step` seconds marks the start of a concatenated recording."""
    return step < -MIN_DISCONTINUITY_SECONDS or (format_name in ("mpegts", "mpeg") and step > MIN_WRAP_SECONDS)


class VideoClock:
    """Assigns monotonic timestamps to frames, and records each discontinuity so that audio can be aligned."""

    def __init__(self, time_base: Fraction, rate: Fraction, format_name: str) -> None:
        self._time_base = time_base
        self._format_name = format_name
        self._frame_duration = max(1, round(1 / rate / time_base))
        self._offset = self._pts = 0
        self.offsets: list[Fraction] = []
        """For each concatenated segment so far, the seconds to subtract from its timestamps."""

    @property
    def time(self) -> Fraction:
        """The latest frame's time, in seconds."""
        return self._pts * self._time_base

    def advance_pts(self, stored_pts: int | None) -> int:
        """Return the next frame's timestamp, given `stored_pts` from the file. Both are in `time_base` units."""
        if not self.offsets:
            self._offset = stored_pts or 0
            self.offsets.append(self._offset * self._time_base)
        elif stored_pts is None:
            self._pts += self._frame_duration
        else:
            step = stored_pts - self._offset - self._pts
            starts_segment = is_discontinuity(step * self._time_base, self._format_name)
            self._pts += self._frame_duration if starts_segment or step <= 0 else step
            self._offset = stored_pts - self._pts
            if starts_segment:
                self.offsets.append(self._offset * self._time_base)
        return self._pts
