"""The interface of the sinks, which receive a job's results."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import datetime, timezone
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

from serve.detections import Detections
from serve.media.images import Pixels
from serve.media.sources import Source
from serve.media.video.frame import Frame
from serve.media.video.live import Reader

FrameWriter = Callable[[Frame, Detections], None]


@dataclass(frozen=True)
class OutputConfig:
    """A job's output settings."""

    folder: Path
    annotate: bool = True
    has_streams: bool = False
    stages: Mapping[str, Any] = field(default_factory=dict)
    """The job's stage keywords, such as `{"track": True}`."""
    segment_seconds: float | None = None
    """The length of each of a stream's recordings. By default, 60 s."""
    suppress_stationary: bool = True
    """With tracking, whether a stationary object that is detected again is kept out of events.csv."""


@dataclass
class OpenVideo:
    """The video or stream that is being processed."""

    source: Source
    reader: Reader
    recording: Path | None = None
    """The final name of the annotated file that holds the current frame."""
    recording_start: Fraction = Fraction(0)
    """The time in the source at which that file starts."""


class Sink(AbstractContextManager["Sink"]):
    """A sink that writes nothing. Subclass it, and override the parts that you need.

    One sink serves a whole job. Each stream runs on its own thread, so lock any state that videos share.
    """

    def __init__(self, config: OutputConfig) -> None:
        self.config = config

    @classmethod
    def is_enabled(cls, config: OutputConfig) -> bool:
        """Return whether a job with `config` uses the sink."""
        return True

    def add(self, source: Source, frame: Frame | None, detections: Detections) -> None:
        """Receive the next result of `source`. For an image, `frame` is None."""

    def open_video(self, video: OpenVideo) -> AbstractContextManager[FrameWriter]:
        """Provide the function that receives a video's results. Override it to keep per-video state."""
        return nullcontext(partial(self.add, video.source))

    def add_pixels(self, source: Source, read_rgb: Callable[[], Pixels], detections: Detections) -> None:
        """Process an image's pixels before `add`. Runs on several threads at once, in any order."""

    def close(self, is_complete: bool) -> None:
        """Finish the output. `is_complete` is False if the job was interrupted or could not write."""

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self.close(is_complete=error_type is None)


def get_arrival_time(frame: Frame) -> datetime | None:
    """Return the UTC time at which a live `frame` was received, or None for a file's frame."""
    if frame.arrival_time is None:
        return None
    return datetime.fromtimestamp(time.time() - (time.monotonic() - frame.arrival_time), timezone.utc)
