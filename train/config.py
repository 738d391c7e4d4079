"""The typed settings of a training run."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from serve.base.errors import LowsightError
from serve.base.yaml_files import read_yaml
from serve.model.card import UnitInterval
from serve.model.decoding import Head
from serve.model.letterbox import validate_side
from train.data.formats import LabelFormat

CONFIG_FILE = "config.yaml"

Decay = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
Condition = Literal["article", "night", "fog", "underwater"]


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class ConfigSection(BaseModel):
    """An immutable group of training settings that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class BoxLoss(ConfigSection):
    """Smooth CIoU."""

    distance: bool = True
    aspect: bool = True
    knee: Positive | Literal["auto"] = "auto"
    knee_quantile: Annotated[float, Field(gt=0, lt=1)] = 0.7
    warmup_epochs: Annotated[int, Field(ge=0)] = 1
    detach_alpha: bool = True
    average_alpha: bool | Literal["auto"] = "auto"
    clip_norm: Positive | None = 10.0


class ClassLoss(ConfigSection):
    """Adaptive Focal Loss."""

    form: Literal["soft", "paper"] = "soft"
    adaptive_alpha: bool = True
    adaptive_gamma: bool = True
    gain: Positive = 0.5


class Assigner(ConfigSection):
    """Task-aligned assignment of anchors to ground-truth boxes."""

    top_k: Annotated[int, Field(ge=1, le=100)] = 5
    iou_power: Positive = 3.0


class Optimiser(ConfigSection):
    """AdamW and its schedule."""

    lr: Positive | Literal["auto", "stock"] = "auto"
    head_lr_scale: Positive = 2.0
    vector_lr_scale: Positive = 5.0
    betas: tuple[Decay, Decay] = (0.8, 0.95)
    averaged_share: UnitInterval | Literal["auto"] = "auto"
    final_lr_share: UnitInterval | Literal["auto"] = "auto"
    weight_decay: Annotated[float, Field(ge=0)] = 5e-4
    warmup_epochs: Annotated[float, Field(ge=0)] = 1.0
    images_per_step: Annotated[int, Field(ge=1)] | None = None
    norm_momentum: UnitInterval = 0.1
    decay_heads: bool = False
    frozen_layers: Annotated[int, Field(ge=0, le=22)] = 3
    nms_free_share: Annotated[float, Field(gt=0, le=1)] = 0.25


class Augment(ConfigSection):
    """Data augmentation."""

    square: bool = False
    mosaic: UnitInterval = 0.75
    close_mosaic: Annotated[int, Field(ge=0)] = 0
    focus: UnitInterval = 0.7
    zoom: tuple[Positive, Positive] = (0.6, 1.5)
    translate: UnitInterval = 0.1
    flip: UnitInterval = 0.5
    hsv: tuple[UnitInterval, UnitInterval, UnitInterval] = (0.01, 0.4, 0.25)
    degrade: UnitInterval | Literal["auto"] = "auto"
    camera_effects: UnitInterval | None = None
    """None means 0, except in self-training without labels."""
    conditions: Annotated[list[Condition], BeforeValidator(_wrap_in_list), Field(min_length=1)] = ["night", "fog"]


class Adaptation(ConfigSection):
    """Self-training on unlabelled footage."""

    frames: Annotated[int, Field(ge=3, le=5000)] = 450
    steps: Annotated[int, Field(ge=1)] | None = None


class TrainConfig(ConfigSection):
    """Every setting of a run, as its config.yaml holds them."""

    data: Annotated[list[Path], BeforeValidator(_wrap_in_list)] = []
    footage: Annotated[list[Path], BeforeValidator(_wrap_in_list)] = []
    names: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_wrap_in_list)] = []
    """The classes to detect in the footage."""
    teacher: Annotated[str, Field(min_length=1)] | None = None
    labels: LabelFormat | None = None
    classes: dict[str, Annotated[str, Field(min_length=1)] | None] = {}
    weights: str = "yolov10n"
    recipe: str = "default"
    keep: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_wrap_in_list)] = []
    rehearse: Path | None = None
    rehearsal_share: Annotated[float, Field(gt=0, le=10)] = 0.35
    epochs: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    imgsz: Annotated[int, AfterValidator(validate_side)] = 640
    batch: Annotated[int, Field(ge=1)] = 8
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    precision: Literal["auto", "fp32"] = "auto"
    head: Head | Literal["auto"] = "auto"
    train_on_held_out: bool = True
    average_with_earlier: bool = True
    """Has no effect. Stored runs have this key."""
    tuned_share: Annotated[float, Field(gt=0, le=1)] | Literal["auto"] = "auto"
    usual_conf: Annotated[float, Field(gt=0, lt=1)] | Literal["auto"] = "auto"
    """The confidence threshold of the tuned NMS head, unless another is significantly better in validation."""
    assigner: Assigner = Assigner()
    box_loss: BoxLoss = BoxLoss()
    class_loss: ClassLoss = ClassLoss()
    optimiser: Optimiser = Optimiser()
    augment: Augment = Augment()
    adaptation: Adaptation = Adaptation()

    @model_validator(mode="after")
    def _validate_data_options(self) -> "TrainConfig":
        if not (self.data or self.footage):
            raise ValueError("data: give a labelled dataset, or else unlabelled footage")
        if (self.names or self.teacher) and not self.footage:
            raise ValueError("--class and --teacher say how to label footage, so pass --footage too")
        if self.rehearse and not self.keep:
            raise ValueError("rehearse gives photos of the classes to keep, so name them too, as in --keep person")
        return self


def read_run_settings(run: Path) -> dict[str, Any]:
    """Read the config.yaml of the run directory `run`, and translate any version 1 keys."""
    settings = read_yaml(run / CONFIG_FILE)
    if not isinstance(settings, dict):
        raise LowsightError(f"{run / CONFIG_FILE} is damaged: it is not a mapping of settings. Restore it.")
    # Only version 1 has the key "imprint".
    if "imprint" in settings and settings.get("recipe") in ("no-imprint", "no-boost"):
        settings["recipe"] = "default"
    settings.pop("imprint", None)
    if settings.pop("blend", True) is False:
        settings["tuned_share"] = 1.0
    if isinstance(settings.get("optimiser"), dict):
        settings["optimiser"].pop("one_scene_boost", None)
    return settings
