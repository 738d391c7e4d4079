"""Measuring the statistics from which a run's hyperparameters are derived."""

from dataclasses import replace

import numpy as np
import torch

from serve.model.class_names import match_classes
from train.config import TrainConfig
from train.data.dataset import Dataset, count_objects
from train.data.inspection import Inspection
from train.data.splits import get_trained_samples
from train.degradations import compute_headroom
from train.fit.hyperparameters import DatasetStatistics
from train.fit.validation import Validator
from train.model.checkpoint import Checkpoint
from train.model.network import build_model

MAX_SCORED_IMAGES = 64
HEADROOM_QUANTILE = 0.25


def measure_statistics(
    config: TrainConfig, inspection: Inspection, dataset: Dataset, initial_model: Checkpoint | str, device: torch.device
) -> DatasetStatistics:
    """Measure the training images of `dataset`, and the mAP50 of the initial weights `initial_model` on them."""
    training_paths = {sample.path for sample in dataset.get_split("train")}
    is_training = np.array([sample.path in training_paths for sample in inspection.dataset.samples])
    group_fractions = np.array([is_training[group].sum() for group in inspection.groups]) / is_training.sum()
    scene_count = float(1 / np.square(group_fractions).sum())  # The inverse Simpson index.
    headrooms = np.array([compute_headroom(image.brightness, image.contrast) for image in inspection.image_statistics])
    samples = get_trained_samples(dataset.samples)
    labelled_names = [name for name, count in count_objects(samples, dataset.names).items() if count]
    initial_names = [] if isinstance(initial_model, str) else initial_model.names
    known_class_ids = set(match_classes(labelled_names, initial_names)) - {None}
    initial_map50 = 0.0
    affects_result = scene_count > 1 and "auto" in (config.optimiser.lr, config.tuned_share)
    if isinstance(initial_model, Checkpoint) and known_class_ids and affects_result:
        initial_map50 = _score_initial_weights(initial_model, dataset, config.imgsz, device)
    return DatasetStatistics(
        image_count=len(samples),
        class_count=len(dataset.names),
        scene_count=scene_count,
        headroom=float(np.quantile(headrooms[is_training], HEADROOM_QUANTILE)),
        is_pretrained=isinstance(initial_model, Checkpoint),
        initial_map50=initial_map50,
        has_new_class=len(known_class_ids) < len(labelled_names),
    )


def _score_initial_weights(initial_model: Checkpoint, dataset: Dataset, imgsz: int, device: torch.device) -> float:
    """Return the weighted mAP50 of `initial_model` on training images: those that are new to it, if there are any."""
    seen_digests = set(initial_model.tuning.trained_on)
    samples = [sample for sample in dataset.get_split("train") if not sample.ignored.all()]
    samples = [sample for sample in samples if sample.digest not in seen_digests] or samples
    samples = samples[:: max(1, len(samples) // MAX_SCORED_IMAGES)][:MAX_SCORED_IMAGES]
    model = replace(initial_model, model=build_model(initial_model, dataset.names), names=dataset.names, path=None)
    validator = Validator(replace(dataset, samples=samples), np.arange(len(samples)), imgsz, device)
    return validator.compute_weighted_map50(model, "nms")
