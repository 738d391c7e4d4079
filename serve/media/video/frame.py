"""The frame type that video readers yield."""

from dataclasses import dataclass
from fractions import Fraction

import av


@dataclass(frozen=True)
class Frame:
    """One frame of a video or stream, with its index and time."""

    index: int
    time: Fraction
    """Seconds from the first frame."""
    picture: av.VideoFrame
    arrival_time: float | None = None
    """For a live source, the `time.monotonic` value at which the frame was received."""
    dropped: int = 0
    """The number of live frames dropped since the previous frame."""
    skipped: bool = False
    """True if motion gating skipped inference for this frame."""
