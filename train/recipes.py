"""Named recipes, each written as its difference from the default."""

from typing import Any

from pydantic import ValidationError

from serve.base.errors import LowsightError, format_validation_error
from train.config import TrainConfig
from train.model.weights import SCRATCH_SUFFIX

Settings = dict[str, Any]


def merge_settings(*layers: Settings) -> Settings:
    """Merge `layers` recursively. Later layers take precedence."""
    merged: Settings = {}
    for layer in layers:
        for key, value in layer.items():
            both_sections = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merge_settings(merged[key], value) if both_sections else value
    return merged


PLAIN_CIOU: Settings = {"box_loss": {"distance": False, "aspect": False, "clip_norm": None}}
PLAIN_BCE: Settings = {"class_loss": {"form": "soft", "adaptive_alpha": False, "adaptive_gamma": False}}
ARTICLE_CIOU: Settings = {
    "box_loss": {"distance": True, "aspect": True, "knee": 0.3, "detach_alpha": False, "clip_norm": 10.0}
}
PAPER_AFL: Settings = {"class_loss": {"form": "paper", "adaptive_alpha": True, "adaptive_gamma": True}}
# What `yolo train` does with its defaults on a dataset of this size.
STOCK_SCHEDULE: Settings = {
    "batch": 16,
    "train_on_held_out": False,
    "tuned_share": 1.0,
    "assigner": {"top_k": 10, "iou_power": 6.0},
    "class_loss": {"gain": 0.5},
    "optimiser": {
        "lr": "stock",
        "betas": (0.9, 0.999),
        "averaged_share": 0.0,
        "head_lr_scale": 1.0,
        "vector_lr_scale": 1.0,
        "warmup_epochs": 3.0,
        "images_per_step": 64,
        "norm_momentum": 0.03,
        "decay_heads": True,
        "frozen_layers": 0,
        "nms_free_share": 1.0,
    },
    "augment": {
        "square": True,
        "mosaic": 1.0,
        "close_mosaic": 10,
        "focus": 0.0,
        "zoom": (0.5, 1.5),
        "hsv": (0.015, 0.7, 0.4),
        "degrade": 0.0,
    },
}

# Random weights have no pretrained features to preserve, and need a higher learning rate.
FROM_SCRATCH: Settings = {
    "optimiser": {"lr": 4e-3, "head_lr_scale": 1.0, "vector_lr_scale": 5.0, "frozen_layers": 0, "nms_free_share": 1.0},
    "augment": {"mosaic": 0.0, "zoom": (0.75, 1.35)},
}
# Losses are compared on one head, without interpolation, and with a decayed learning rate.
LOSS_ABLATION: Settings = {"tuned_share": 1.0, "head": "nms", "optimiser": {"averaged_share": 0.15}}


def _build_article_recipe(distance: bool, aspect: bool, **box_loss: Any) -> Settings:
    """Build a recipe with the article's protocol (gamma augmentation and clipping) and the given box loss."""
    protocol = {"augment": {"degrade": 0.5, "conditions": ["article"]}}
    loss = {"box_loss": {"distance": distance, "aspect": aspect, **box_loss}}
    return merge_settings(LOSS_ABLATION, protocol, PLAIN_BCE, ARTICLE_CIOU, loss)


def _build_afl_recipe(form: str, alpha: bool, gamma: bool) -> Settings:
    class_loss = {"form": form, "adaptive_alpha": alpha, "adaptive_gamma": gamma}
    return merge_settings(LOSS_ABLATION, PLAIN_CIOU, {"class_loss": class_loss})


# Each row is a description and settings. A table's first row is its baseline.
_TABLE_ROWS: dict[str, dict[str, tuple[str, Settings]]] = {
    "article": {
        "ciou": ("plain CIoU, the article's baseline", _build_article_recipe(False, False)),
        "distance": ("ciou with the distance term smoothed past k = 0.3", _build_article_recipe(True, False)),
        "aspect": ("ciou with the aspect term smoothed", _build_article_recipe(False, True)),
        "both": ("ciou with both terms smoothed, after one epoch of warm-up", _build_article_recipe(True, True)),
        "both-no-warm-up": ("both, without the warm-up epoch", _build_article_recipe(True, True, warmup_epochs=0)),
        "distance-fitted-k": (
            "distance, with k fitted in the first epoch",
            _build_article_recipe(True, False, knee="auto"),
        ),
        "both-fitted-k": ("both, with k fitted in the first epoch", _build_article_recipe(True, True, knee="auto")),
        "both-fitted-k-no-warm-up": (
            "both-fitted-k, without the warm-up epoch",
            _build_article_recipe(True, True, knee="auto", warmup_epochs=0),
        ),
    },
    "afl": {
        "focal": (
            "focal loss on hard labels with α 0.25 and γ 2, the paper's baseline",
            _build_afl_recipe("paper", False, False),
        ),
        "adaptive-alpha": ("focal with α from each batch's label counts", _build_afl_recipe("paper", True, False)),
        "adaptive-gamma": ("focal with γ = −ln p̂", _build_afl_recipe("paper", False, True)),
        "adaptive-both": ("focal with adaptive α and γ, the paper's loss", _build_afl_recipe("paper", True, True)),
        "cross-entropy": (
            "YOLOv10's own class loss, cross-entropy on soft targets",
            _build_afl_recipe("soft", False, False),
        ),
        "adaptive-soft": (
            "cross-entropy with adaptive α and γ on positives only, Lowsight's default",
            _build_afl_recipe("soft", True, True),
        ),
    },
    "ingredients": {
        "default": ("Lowsight's default recipe", {}),
        "no-new-losses": (
            "default with the stock losses and no box-branch clipping",
            merge_settings(PLAIN_CIOU, PLAIN_BCE),
        ),
        "clipping-only": (
            "default with the stock losses",
            merge_settings(PLAIN_CIOU, PLAIN_BCE, {"box_loss": {"clip_norm": 10.0}}),
        ),
        "no-held-out": ("default without training on the held-out frames", {"train_on_held_out": False}),
        "no-averaging": ("default without weight averaging", {"optimiser": {"averaged_share": 0.0}}),
        "no-freezing": ("default with no frozen layers", {"optimiser": {"frozen_layers": 0}}),
        "no-mosaic": ("default without mosaic augmentation", {"augment": {"mosaic": 0.0}}),
        "no-blend": ("default without interpolation with the initial weights", {"tuned_share": 1.0}),
        "no-degrade": ("default without simulated night or fog", {"augment": {"degrade": 0.0}}),
    },
}
_ROWS = {
    "default": _TABLE_ROWS["ingredients"]["default"],
    "stock": ("the default settings and losses of `yolo train`", merge_settings(STOCK_SCHEDULE, PLAIN_CIOU, PLAIN_BCE)),
    "paper": (
        "stock with both losses as published, and box-branch clipping",
        merge_settings(STOCK_SCHEDULE, ARTICLE_CIOU, PAPER_AFL),
    ),
    **{name: row for rows in _TABLE_ROWS.values() for name, row in rows.items()},
}
TABLES = {table: list(rows) for table, rows in _TABLE_ROWS.items()}
DESCRIPTIONS = {name: description for name, (description, _) in _ROWS.items()}
RECIPES = {name: settings for name, (_, settings) in _ROWS.items()}


def resolve_config(*layers: Settings) -> TrainConfig:
    """Build the config of the recipe that `layers` name, with `layers` on top. Report all invalid settings."""
    settings = merge_settings(*layers)
    recipe = settings.get("recipe", "default")
    if not isinstance(recipe, str) or recipe not in RECIPES:
        raise LowsightError(f"There is no recipe {recipe!r}. Choose from: {', '.join(RECIPES)}.")
    base_settings = FROM_SCRATCH if str(settings.get("weights")).endswith(SCRATCH_SUFFIX) else {}
    try:
        return TrainConfig.model_validate(merge_settings(base_settings, RECIPES[recipe], settings))
    except ValidationError as error:
        raise LowsightError(f"Correct these settings:\n{format_validation_error(error)}") from error
