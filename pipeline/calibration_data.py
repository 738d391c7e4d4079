"""Loading of the frames that an export is calibrated and tested on."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from export.frames import read_frame, sample_evenly, sample_frames
from export.precision import calibration
from export.precision.calibration import CalibrationData, Degradation, GroundTruth, underexpose
from export.reference import PARITY_FRAMES
from export.result import PrecisionOption
from pipeline.config import find_training_data
from serve.base.console import log
from serve.base.errors import LowsightError
from serve.model.card import ModelCard, Tuning
from serve.model.class_names import match_classes
from train.data.reading import NoLabelsError
from train.degradations import degrade
from train.model.ultralytics_api import ASSETS
from train.run_directory import find_parity_frames
from train.scoring.precision_set import load_precision_set


def find_datasets(checkpoint: Path, data: Path | None, tuning: Tuning) -> list[Path]:
    """Return `data`, or else the datasets that the run of `checkpoint` was trained on."""
    if data:
        return [data]
    return find_training_data(checkpoint.parent) if tuning.recipe else []


def load_calibration_data(
    checkpoint: Path, data: Path | None, card: ModelCard, tuning: Tuning, precisions: Collection[PrecisionOption]
) -> CalibrationData:
    """Read the calibration and test frames for `precisions`. FP32 needs only a few, for the parity check."""
    is_required = "int8" in precisions or "fp16" in precisions
    try:
        if set(precisions) != {"fp32"} and (datasets := find_datasets(checkpoint, data, tuning)):
            return _add_photos(_split_frames(datasets, checkpoint.parent, card, tuning), card)
    except LowsightError as error:
        if is_required:
            raise
        log.warning("No lower precision can be tested on this data. %s", error)
    if "int8" in precisions:
        raise LowsightError("INT8 needs calibration frames. Pass a dataset, an image directory or a video as --data.")
    return CalibrationData([], sample_frames(data or find_parity_frames(checkpoint), card.input.size, PARITY_FRAMES))


def _split_frames(datasets: list[Path], run: Path, card: ModelCard, tuning: Tuning) -> CalibrationData:
    degradations: dict[str, Degradation] = {
        "night": lambda image, seed: degrade(image, "night", seed=seed),
        "dark": underexpose,
        "fog": lambda image, seed: degrade(image, "fog", seed=seed),
    }
    try:
        split = load_precision_set(datasets, card.names, tuning, run, calibration.MAX_TEST_FRAMES)
    except NoLabelsError:
        return CalibrationData.from_footage(datasets[0], card.input.size, degradations)
    paths = sample_evenly(split.calibration, calibration.CANDIDATE_FRAMES)
    candidates = [read_frame(path, card.input.size) for path in paths]
    test = [read_frame(path, card.input.size) for path in split.test]
    return CalibrationData(candidates, test, degradations, GroundTruth(split.compute_map50, split.trained_count))


def _add_photos(data: CalibrationData, card: ModelCard) -> CalibrationData:
    """Add the two photos of people that ultralytics installs. A model without that class is not tested on them."""
    has_person_class = match_classes(["person"], card.names) != [None]
    return replace(
        data,
        calibration_photos=[read_frame(ASSETS / "zidane.jpg", card.input.size)],
        test_photos=[read_frame(ASSETS / "bus.jpg", card.input.size)] if has_person_class else [],
    )
