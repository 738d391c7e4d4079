"""Choosing the frames that a model is scored on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from serve.base.console import log
from serve.base.errors import LowsightError
from serve.model.card import Tuning
from serve.model.class_names import get_class_name_key, match_classes
from train.data.classes import merge_datasets
from train.data.dataset import Dataset, Split
from train.data.inspection import Inspection
from train.data.model_labels import CONFIRMATION_HINT
from train.model.weights import find_validated_weights
from train.scoring.models import ScoredModel, open_model
from train.scoring.significance import assign_frame_blocks


@dataclass(frozen=True)
class ScoringSet:
    """The images to score, and a description of them for reports."""

    dataset: Dataset
    description: str
    blocks: np.ndarray
    """For each image, the index of its block of related frames."""


def select_scoring_set(
    inspection: Inspection, models: Sequence[ScoredModel], split: Split | Literal["all"] | None
) -> ScoringSet:
    """Select the labelled frames of `split`. Unless it is "train" or "all", exclude those that `models` trained on."""
    dataset = remap_dataset_classes(models[0].names, models[0].tuning, inspection.dataset)
    split_name, split_indices = _select_split(dataset, split)
    if not split_indices:
        raise LowsightError(f"This dataset has no {split_name} split. Omit --split.")
    description = "all images" if split_name == "all" else f"the {split_name} split"
    indices = [index for index in split_indices if not dataset.samples[index].model_labelled]
    if not indices:
        raise LowsightError(
            "A model made these labels, so they cannot serve as ground truth. Correct them in a labelling tool and "
            f"pass its export. {CONFIRMATION_HINT}."
        )
    if len(indices) < len(split_indices):
        description += f", excluding {len(split_indices) - len(indices)} model-labelled"
    if split not in ("train", "all"):
        trained = {digest for model in models for digest in (*model.tuning.trained_on, *model.tuning.adapted_on)}
        unseen = [index for index in indices if dataset.samples[index].digest not in trained]
        if not unseen:
            raise LowsightError(
                f"{' or '.join(model.label for model in models)} has trained on every image here, so the score would "
                "be inflated. Pass new frames as --data, or a run directory that has a validated.pt; a run "
                "continued on the same images has none. To score the training images anyway, pass --split all."
            )
        if len(unseen) < len(indices):
            description += f", excluding {len(indices) - len(unseen)} used in training"
        indices = unseen

    samples = [dataset.samples[index] for index in indices]
    if all(sample.ignored.all() for sample in samples):
        raise LowsightError(f"There is no labelled box to score in {description}. Choose another --split.")
    return ScoringSet(replace(dataset, samples=samples), description, assign_frame_blocks(inspection.groups, indices))


def select_held_out_weights(model: ScoredModel, dataset: Dataset, split: Split | Literal["all"] | None) -> ScoredModel:
    """Return the run's validated.pt if `model` trained on every frame of `split`, and otherwise `model`."""
    digests = {dataset.samples[index].digest for index in _select_split(dataset, split)[1]}
    validated_path = find_validated_weights(model.path)
    has_trained_on_all = digests and digests <= set(model.tuning.trained_on)
    if split in ("train", "all") or not (has_trained_on_all and validated_path):
        return model
    log.info("%s has trained on all these frames, so %s is scored instead.", model.label, validated_path)
    return open_model(validated_path, f"{model.label} (as validated)")


def remap_dataset_classes(names: list[str], tuning: Tuning, dataset: Dataset) -> Dataset:
    """Apply `tuning.renames` to `dataset`, and merge classes that match one of `names`, such as Person and People."""
    keys = {get_class_name_key(name) for name in dataset.names}
    dataset = merge_datasets(
        [dataset], {old: new for old, new in tuning.renames.items() if get_class_name_key(old) in keys}
    )
    first_names: dict[int, str] = {}
    pairs = zip(dataset.names, match_classes(dataset.names, names), strict=True)
    renames = {name: first_names.setdefault(model_id, name) for name, model_id in pairs if model_id is not None}
    return merge_datasets([dataset], renames)


def _select_split(dataset: Dataset, split: Split | Literal["all"] | None) -> tuple[str, list[int]]:
    """Return the split's name and its sample indices. The default is the first of val, test and all that exists."""
    name = split or next((name for name in ("val", "test") if dataset.get_split(name)), "all")
    return name, [index for index, sample in enumerate(dataset.samples) if name in ("all", sample.split)]
