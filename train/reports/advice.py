"""Advice on what to label next, from the model's errors on the validation set."""

from train.config import TrainConfig
from train.data.dataset import FULL_WEIGHT_BOX_COUNT, Dataset, count_objects
from train.data.splits import get_trained_samples
from train.history import ValidationResult

# The recommended minimum number of training boxes per class.
RECOMMENDED_BOX_COUNT = 100
LOW_PRECISION_OR_RECALL = 0.7
MIN_MAP50_GAP = 0.15
MAX_ADVICE_COUNT = 6


def suggest_next_labels(validation: ValidationResult, dataset: Dataset, config: TrainConfig) -> list[str]:
    """Return up to `MAX_ADVICE_COUNT` suggestions, the most useful first."""
    box_counts = count_objects(get_trained_samples(dataset.samples), dataset.names)
    advice = []
    # A kept class has no ground-truth boxes by design.
    scarce = [
        name for name, count in box_counts.items() if count < RECOMMENDED_BOX_COUNT and (count or not config.keep)
    ]
    if scarce:
        counts = ", ".join(f"{name} ({box_counts[name]})" for name in sorted(scarce, key=box_counts.__getitem__)[:10])
        advice.append(f"Label frames that show these classes, until each has {RECOMMENDED_BOX_COUNT} boxes: {counts}.")
    for name, result in sorted(validation.by_class.items(), key=lambda item: item[1].map50):
        has_enough_boxes = result.boxes >= FULL_WEIGHT_BOX_COUNT
        if result.confused_with:
            advice.append(
                f"The model confuses {name} with {result.confused_with}. "
                f"Label more of both, and check that the labels distinguish them consistently."
            )
        elif has_enough_boxes and result.recall < LOW_PRECISION_OR_RECALL and result.recall <= result.precision:
            advice.append(
                f"The model misses {1 - result.recall:.0%} of {name}. Label it in more scenes, sizes and lighting."
            )
        elif has_enough_boxes and result.precision < LOW_PRECISION_OR_RECALL:
            advice.append(
                f"{1 - result.precision:.0%} of the {name} boxes match no label. "
                f"Look for objects that were left unlabelled, and add frames of what it mistakes for {name}."
            )
    general = []
    if _is_weakest_slice(validation.by_size, "small"):
        general.append(
            f"Small objects score worst. A larger --imgsz than {config.imgsz} may help them more than labels."
        )
    if _is_weakest_slice(validation.by_contrast, "low"):
        general.append("Low-contrast objects score worst. Label the darkest and haziest frames.")
    advice = [*advice[: MAX_ADVICE_COUNT - len(general)], *general]
    return advice or ["No class stands out as weak. Label frames from other days, hours and weather."]


def _is_weakest_slice(slices: dict[str, dict[str, float | None]], name: str) -> bool:
    scores = {key: row["map50"] or 0 for key, row in slices.items() if (row["boxes"] or 0) >= FULL_WEIGHT_BOX_COUNT}
    if name not in scores:
        return False
    return scores[name] == min(scores.values()) and max(scores.values()) - scores[name] > MIN_MAP50_GAP
