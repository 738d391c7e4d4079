"""Planning a run: its initial weights, dataset split and resolved hyperparameters."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import torch

from serve.base.console import log
from serve.model.class_names import match_classes
from train.config import TrainConfig
from train.data.dataset import Dataset, Sample
from train.data.inspection import inspect, log_problems
from train.data.splits import require_trainable, split_for_training
from train.fit.hyperparameters import limit_accumulation, resolve_hyperparameters
from train.fit.rehearsal import append_kept_classes
from train.fit.schedule import Schedule
from train.fit.statistics import measure_statistics
from train.model.checkpoint import Checkpoint, load_checkpoint
from train.model.weights import BEST_FILE, MODEL_NAMES, SCRATCH_SUFFIX, find_weights
from train.run_directory import STATE_FILE, is_finished
from train.scoring.significance import assign_frame_blocks

MAX_LISTED_NAMES = 12


@dataclass(frozen=True)
class TrainingPlan:
    """The resolved inputs of a run."""

    config: TrainConfig
    dataset: Dataset
    initial_model: Checkpoint | str
    """The initial checkpoint, or an architecture name for random weights."""
    blocks: np.ndarray
    """The bootstrap block of each validation image."""
    min_alpha: float
    """The lowest alpha above 0 that model selection may choose."""

    @property
    def architecture(self) -> str:
        return self.initial_model if isinstance(self.initial_model, str) else self.initial_model.architecture

    @property
    def held_out(self) -> list[Sample]:
        """The validation images that the refit phase trains on."""
        return [sample for sample in self.dataset.samples if sample.held_out and self.config.train_on_held_out]

    def count_validation_images(self, digests: Collection[str]) -> int:
        """Count the validation images whose digest is in `digests`."""
        return len({sample.digest for sample in self.dataset.get_split("val")}.intersection(digests))

    @property
    def data_digest(self) -> str:
        """A hash of every image, label and split."""
        digest = hashlib.sha256(repr(self.dataset.names).encode())
        for sample in self.dataset.samples:
            digest.update(f"{sample.digest} {sample.split}".encode())
            digest.update(sample.xyxy.tobytes() + sample.class_ids.tobytes())
        return digest.hexdigest()


@dataclass(frozen=True)
class WarmStart:
    """The result of self-training on footage, from which supervised training continues."""

    plan: TrainingPlan
    weights: dict[str, torch.Tensor]
    frames: list[Sample]
    """Model-labelled frames, which are added to the training set and never scored."""
    digests: set[str]
    """The digests of those frames and of their source images."""


def load_initial_model(weights: str) -> Checkpoint | str:
    """Load the checkpoint that `weights` names. For training from scratch, return the architecture name."""
    if weights.endswith(SCRATCH_SUFFIX) and weights.removesuffix(SCRATCH_SUFFIX) in MODEL_NAMES:
        return weights.removesuffix(SCRATCH_SUFFIX)
    return load_checkpoint(find_weights(weights))


def plan_run(
    config: TrainConfig,
    initial_model: Checkpoint | str,
    device: torch.device,
    training_split: Collection[str] | None = None,
) -> TrainingPlan:
    """Inspect and split the dataset, and resolve the hyperparameters.

    A resumed run passes `training_split`, the digests of its training images, to get the same split.
    """
    append_kept_classes([], config.keep, initial_model)  # Reject a mistyped --keep before the slow inspection.
    inspection = inspect(config.data, config.labels, config.classes)
    if training_split is not None:
        validation_digests = {
            sample.digest for sample in inspection.dataset.samples if sample.digest not in training_split
        }
        dataset = split_for_training(inspection, training_split, validation_digests)
    elif isinstance(initial_model, Checkpoint):
        _warn_if_unfinished(initial_model)
        tuning = initial_model.tuning
        dataset = split_for_training(inspection, set(tuning.trained_on), set(tuning.validated_on))
    else:
        dataset = split_for_training(inspection)
    log_problems(dataset.problems)
    require_trainable(dataset)
    dataset = replace(dataset, names=append_kept_classes(dataset.names, config.keep, initial_model))
    index_by_path = {sample.path: i for i, sample in enumerate(inspection.dataset.samples)}
    blocks = assign_frame_blocks(inspection.groups, [index_by_path[sample.path] for sample in dataset.get_split("val")])
    statistics = measure_statistics(config, inspection, dataset, initial_model, device)
    resolved = resolve_hyperparameters(config, statistics)
    plan = TrainingPlan(resolved, dataset, initial_model, blocks, statistics.min_alpha)
    if config.optimiser.lr == "stock":
        schedule = Schedule.from_config(
            resolved, len(dataset.get_split("train")), len(plan.held_out), has_rehearsal=False
        )
        plan = replace(plan, config=limit_accumulation(resolved, schedule.total_batches))
    return plan


def _warn_if_unfinished(initial_model: Checkpoint) -> None:
    """Warn if `initial_model` is from an interrupted run, since --weights and --resume are easily confused."""
    if initial_model.path and initial_model.path.name == BEST_FILE:
        run = initial_model.path.parent
        if (run / STATE_FILE).exists() and not is_finished(run):
            log.warning("%s is unfinished: starting from its last saved epoch. --resume would finish it.", run)


def describe_classes(names: list[str], initial_model: Checkpoint | str) -> str:
    """Describe which classes the tuned model will have, and which of the initial model's it will lose."""
    if isinstance(initial_model, Checkpoint):
        kept_ids = set(match_classes(names, initial_model.names))
        if dropped := [name for class_id, name in enumerate(initial_model.names) if class_id not in kept_ids]:
            return (
                f"The model will know only {_format_names(names)}. It forgets {_format_names(dropped, 3)}. "
                "To keep one, add --keep NAME."
            )
    return f"The model will know {_format_names(names)}."


def _format_names(names: list[str], max_count: int = MAX_LISTED_NAMES) -> str:
    """Join `names` as "a, b and c". Past `max_count` names, count the rest."""
    if len(names) > max_count + 1:
        names = [*names[:max_count], f"{len(names) - max_count} more"]
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
