"""The event engine, configured for one camera."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from serve.apps.watch.config import CameraConfig
from serve.apps.watch.rules.daylight import Daylight
from serve.apps.watch.rules.roi import RegionOfInterest
from serve.detections import Detections
from serve.events.engine import EventEngine
from serve.events.rules.lines import Line
from serve.events.rules.zones import Zone
from serve.events.sample import FrameSample
from serve.events.tracked_object import Transition
from serve.media.video.frame import Frame
from serve.stages import create_stages
from serve.stages.base import Stage
from serve.stages.chain import StageChain
from serve.stages.clock import Clock


class CameraRules:
    """Applies a camera's zones, lines and day and night thresholds to its tracked frames.

    Args:
        model: the model's chain, without stages.
    """

    def __init__(self, config: CameraConfig, model: StageChain) -> None:
        self._config = config
        self._model = model
        self._clock = Clock()
        self._day_thresholds, self._night_thresholds = (
            model.thresholds if conf is None else np.full_like(model.thresholds, conf)
            for conf in (config.conf.day, config.conf.night)
        )
        self.daylight = Daylight()
        self.engine = EventEngine(
            [Zone(name, zone.polygon, zone.classes, zone.min_seconds) for name, zone in config.zones.items()],
            [Line(name, line.start, line.end, line.classes, line.directions) for name, line in config.lines.items()],
            config.ignore,
            config.suppress_stationary,
        )

    def build_chain(self, stages: Sequence[Stage] = ()) -> StageChain:
        """Return the chain whose results `update` takes. It tracks the rules' classes at the lower threshold."""
        is_selected = [
            any(not rule.classes or name in rule.classes for rule in self._config.rules) for name in self._model.names
        ]
        thresholds = np.where(is_selected, np.minimum(self._day_thresholds, self._night_thresholds), np.inf).astype(
            np.float32
        )
        stages = [*stages, *create_stages(tile=self._config.tile, skip_still=self._config.skip_still, track=True)]
        bounds = RegionOfInterest(self._config, self._model.input_size)
        return replace(self._model, thresholds=thresholds, stages=[bounds, *stages])

    def update(self, frame: Frame, detections: Detections, time: float) -> list[Transition]:
        """Process the next frame. `time` is in seconds on any one clock."""
        self._clock.advance(time)
        self.daylight.update(frame.picture, time)
        thresholds = self._night_thresholds if self.daylight.is_night else self._day_thresholds
        sample = FrameSample.from_frame(frame, detections, time, self._clock.follows_gap, thresholds)
        return self.engine.update(sample)
