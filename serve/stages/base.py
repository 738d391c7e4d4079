"""The interface of the stages, which act before, around or after the model."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve.detections import Detections
from serve.media.video.frame import Frame
from serve.model.letterbox import InputSize
from serve.stages.regions.views import Region

FrameResults = Generator[tuple[Frame, Detections], None, None]
"""A video's frames in order, each with its detections. Closing it stops the work."""


@dataclass(frozen=True)
class StageContext:
    """A stage's parameters for one video."""

    names: Sequence[str]
    thresholds: NDArray[np.float32]
    """The minimum score of this stage's output, indexed by class id."""
    is_live: bool
    reported_thresholds: NDArray[np.float32]
    """The user's thresholds. A later stage may need lower scores too."""
    input_size: InputSize
    in_flight: int
    """`before` is never more than this many frames ahead of the innermost stage's `after`."""


@dataclass(frozen=True, kw_only=True)
class FramePart(Frame):
    """A request to run the model on one region of a frame. The boxes are in the frame's pixels."""

    region: Region


class Stage:
    """The identity stage. Subclass it, and override the methods that you need.

    One stage serves every video of a job, some at the same time. Keep what belongs to one video in the local
    variables of `before` and `after`, which are called once for each video and are best written as generators.
    """

    threshold_ratio = 1.0
    """Below 1, the stage also receives detections down to this fraction of `StageContext.thresholds`."""

    def __init__(self, setting: Any = True) -> None:
        self.setting = setting

    def before(self, frames: Iterable[Frame], context: StageContext) -> Iterable[Frame]:
        """Mark, transform or drop frames before inference."""
        return frames

    def detect(self, model: Callable[[Frame], Detections], frame: Frame) -> Detections:
        """Call the model for one frame: once, several times or not at all. Runs on several threads at once."""
        return model(frame)

    def after(self, results: FrameResults, context: StageContext) -> FrameResults:
        """Transform the results, which come in order. A stage may delay frames unless `context.is_live`."""
        return results
