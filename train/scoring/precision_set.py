"""The calibration images, test images and mAP50 function that `export` uses to choose a numeric precision."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from serve.base.errors import LowsightError
from serve.detections import Detections
from serve.model.card import Tuning
from train.data.dataset import Sample
from train.data.inspection import inspect
from train.data.reading import NoLabelsError
from train.data.splits import require_trainable, split_for_training
from train.run_directory import SPLIT_FILE
from train.scoring.coco import compute_average_precision
from train.scoring.predictor import ClassRemapper
from train.scoring.scoring_set import remap_dataset_classes


@dataclass(frozen=True)
class PrecisionSet:
    """A dataset split for quantisation. No image is in both lists."""

    calibration: list[Path]
    test: list[Path]
    compute_map50: Callable[[list[Detections]], float]
    """Returns the mAP50 of one `Detections` for each test image."""
    trained_count: int
    """The number of test images that the model was trained on."""


def load_precision_set(
    data: list[Path], names: list[str], tuning: Tuning, run_directory: Path, max_test_count: int
) -> PrecisionSet:
    """Split `data` for the model in `run_directory`, with class `names`, and at most `max_test_count` test images."""
    dataset = remap_dataset_classes(names, tuning, split_for_training(inspect(data, tuning.labels)))
    if all(sample.model_labelled for sample in dataset.samples):
        raise NoLabelsError(f"{data[0]} has only model-labelled images, which cannot serve as ground truth.")
    require_trainable(dataset)
    trained_digests = set(tuning.trained_on)
    held_out = _select_test_samples(dataset.samples, _read_validation_paths(run_directory), trained_digests)
    tested = held_out[:: math.ceil(len(held_out) / max_test_count)]
    remap = ClassRemapper("The model", names, replace(dataset, samples=tested))

    def compute_map50(predictions: list[Detections]) -> float:
        return compute_average_precision(tested, list(map(remap, predictions)), len(dataset.names)).map50

    excluded = set(held_out)
    calibration = [sample.path for sample in dataset.samples if sample.split != "test" and sample not in excluded]
    trained_count = sum(sample.digest in trained_digests for sample in tested)
    return PrecisionSet(calibration, [sample.path for sample in tested], compute_map50, trained_count)


def _select_test_samples(samples: list[Sample], validation_paths: set[Path], trained_digests: set[str]) -> list[Sample]:
    """Return the run's recorded validation images, or else images that it did not train on, or else the val split."""
    usable = [sample for sample in samples if sample.split != "test"]
    labelled = [sample for sample in usable if not sample.model_labelled]
    recorded = [sample for sample in labelled if sample.path.resolve() in validation_paths]
    unseen = [sample for sample in labelled if sample.digest not in trained_digests]
    if len(unseen) > len(usable) / 2:  # Leave most images for calibration.
        unseen = [sample for sample in unseen if sample.split == "val"]
    for candidates in (recorded, unseen):
        if len(candidates) < len(usable) and any((~sample.ignored).any() for sample in candidates):
            return candidates
    return [sample for sample in usable if sample.split == "val"]


def _read_validation_paths(run_directory: Path) -> set[Path]:
    path = run_directory / SPLIT_FILE
    if not path.is_file():
        return set()
    try:
        return {(run_directory / name).resolve() for name in json.loads(path.read_bytes())["val"]}
    except (ValueError, KeyError, TypeError) as error:
        raise LowsightError(f"{path} is damaged. Restore it, or delete it to generate a new split.") from error
