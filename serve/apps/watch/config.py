"""The settings in cameras.yaml."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from serve.apps.watch.config_types import (
    BrokerAddress,
    CameraLocation,
    Classes,
    Name,
    NormalizedPoint,
    Polygon,
    Polygons,
    Score,
    WebhookAddress,
)
from serve.events.clips import DEFAULT_MAX_SECONDS
from serve.events.rules.geometry import FULL_FRAME


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_null_keys(cls, value: Any) -> Any:
        """Drop the keys whose value is null, as when the lines under them are commented out."""
        if isinstance(value, dict):
            return {key: item for key, item in value.items() if item is not None or key not in cls.model_fields}
        if value is None or isinstance(value, cls):
            return value or {}
        keys = ", ".join(field.alias or name for name, field in cls.model_fields.items())
        raise ValueError(f"write its settings as `key: value`, with the keys {keys}")


class ZoneConfig(_Section):
    """An area in which an object starts an event."""

    polygon: Polygon
    classes: Classes | None = None
    min_seconds: float = Field(default=0, ge=0)


class LineConfig(_Section):
    """A line whose crossings are counted. Left and right are those of someone who walks from `from` to `to`."""

    start: NormalizedPoint = Field(alias="from")
    end: NormalizedPoint = Field(alias="to")
    classes: Classes | None = None
    direction: Literal["left", "right", "both"] = "both"

    @model_validator(mode="after")
    def _check_length(self) -> "LineConfig":
        if self.start == self.end:
            raise ValueError("`from` and `to` must be different points")
        return self

    @property
    def directions(self) -> list[str]:
        """The sides towards which a crossing counts."""
        return ["left", "right"] if self.direction == "both" else [self.direction]


class DayNightThresholds(_Section):
    """Confidence thresholds for alerts. None selects the model's thresholds."""

    day: Score | None = None
    night: Score | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, value: Any) -> Any:
        return {"day": value, "night": value} if isinstance(value, int | float | str) else value


class CameraConfig(_Section):
    """One camera and its rules."""

    url: CameraLocation
    zones: dict[Name, ZoneConfig] = {}
    lines: dict[Name, LineConfig] = {}
    ignore: Polygons = []
    classes: Classes | None = None
    """The default for zones and lines without `classes`."""
    conf: DayNightThresholds = DayNightThresholds()
    tile: bool = False
    lost_seconds: float = Field(default=5, ge=1)
    fps: float | None = Field(default=None, ge=1)
    """The maximum detection rate. By default, the model's throughput limits it."""
    skip_still: bool = False
    keyframes_when_still: bool = False
    suppress_stationary: bool = True
    """Whether a track is suppressed if the pixels show the same stationary object as before."""

    @model_validator(mode="after")
    def _apply_defaults(self) -> "CameraConfig":
        if not self.zones and not self.lines:
            self.zones = {"picture": ZoneConfig(polygon=FULL_FRAME)}
        for rule in self.rules:
            rule.classes = rule.classes or self.classes
        return self

    @property
    def rules(self) -> list[ZoneConfig | LineConfig]:
        """The zones and the lines."""
        return [*self.zones.values(), *self.lines.values()]


class NotifyConfig(_Section):
    """The alert receivers."""

    webhook: WebhookAddress | None = None
    mqtt: BrokerAddress | None = None


class RetainConfig(_Section):
    """The retention limits for events, snapshots and clips."""

    days: float = Field(default=7, gt=0)
    gigabytes: float = Field(default=20, gt=0)
    clip_seconds: float = Field(default=DEFAULT_MAX_SECONDS, gt=0)
    """The maximum time for which a clip follows one event."""
    training_frames: bool = True
    """Whether to sample frames into footage/."""


class WatchConfig(_Section):
    """All of cameras.yaml. Validate it with a context of the model's class `names` and the file's `folder`."""

    model: str
    cameras: dict[Name, CameraConfig] = Field(min_length=1)
    notify: NotifyConfig = NotifyConfig()
    retain: RetainConfig = RetainConfig()
    status_port: int = Field(default=9464, ge=0, le=65535)
    """0 turns health and metrics off."""
