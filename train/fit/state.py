"""The progress of an unfinished run, saved so that `--resume` can continue it."""

import os
import pickle
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from serve.base.console import log
from serve.base.errors import LowsightError
from serve.base.files import create_file_atomically
from serve.model.decoding import DEFAULT_CONF
from train.data.dataset import Sample
from train.fit.plan import TrainingPlan, describe_classes
from train.fit.rehearsal import Rehearsal, prepare_rehearsal
from train.fit.validation import DEFAULT_HEAD
from train.history import History
from train.model.checkpoint import load_checkpoint
from train.model.ultralytics_api import DetectionModel
from train.model.weights import BEST_FILE
from train.run_directory import FORMAT_VERSION, STATE_FILE


def save_state_file(contents: dict[str, Any], path: Path) -> None:
    """Write tensors and plain data to `path`, atomically and durably."""
    with create_file_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        torch.save(contents, file)
        file.flush()
        os.fsync(file.fileno())  # Otherwise a power cut could lose the previous state too.


def load_state_file(path: Path) -> dict[str, Any]:
    """Read a file that `save_state_file` wrote, without running any code from it."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
        raise LowsightError(f"{path} is damaged. Delete it, and --resume repeats the training that it held.") from error


@dataclass
class RunState:
    """What a run needs from its initial weights, and its progress. The field names are the keys of the state file."""

    data_digest: str
    training_split: list[str]
    """The digests of the training split's images."""
    seen_before: list[str]
    """The digests of the images that the initial weights were trained on."""
    start: dict[str, torch.Tensor]
    """The initial weights. Empty if they were random."""
    settings: dict[str, Any]
    """The config with its hyperparameters resolved."""
    classes_note: str
    rehearsal: Rehearsal | None
    history: History = field(default_factory=History)
    trainer: dict[str, Any] = field(default_factory=dict)
    adapted_on: list[str] = field(default_factory=list)
    """The digests of the model-labelled footage that this run or its initial weights were trained on."""
    start_conf: float = DEFAULT_CONF
    """The confidence threshold of the initial weights' NMS head."""
    least_share: float = 1.0
    """The lowest alpha above 0 that model selection may choose."""

    def save(self, run: Path) -> None:
        """Write the state into the run directory `run`."""
        contents = vars(self) | {"format_version": FORMAT_VERSION, "history": self.history.model_dump(mode="json")}
        if self.rehearsal:
            parts = self.rehearsal.frames.values(), self.rehearsal.photos
            contents["rehearsal"] = [[_serialize_sample(sample) for sample in samples] for samples in parts]
        save_state_file(contents, run / STATE_FILE)

    @classmethod
    def from_plan(cls, plan: TrainingPlan, model: DetectionModel, device: torch.device) -> "RunState":
        """Create the state of a new run, whose initial weights are in `model`."""
        initial_model = plan.initial_model
        config = plan.config
        digests = [sample.digest for sample in plan.dataset.get_split("train")]
        classes_note = describe_classes(plan.dataset.names, initial_model)
        log.info("%s", classes_note)
        state = cls(plan.data_digest, digests, [], {}, config.model_dump(mode="json"), classes_note, None)
        if isinstance(initial_model, str):
            log.info("Training %s from scratch, with random weights", initial_model)
            return state
        state.start = deepcopy(model.state_dict())
        state.start_conf = initial_model.tuning.get_head_result(DEFAULT_HEAD).thresholds.conf
        state.seen_before = initial_model.tuning.trained_on
        state.adapted_on = initial_model.tuning.adapted_on
        state.least_share = plan.min_alpha
        if plan.count_validation_images(state.seen_before):
            log.warning("The initial weights were trained on validation images, so the scores will be too high.")
        if config.keep:
            state.rehearsal = prepare_rehearsal(plan.dataset, config.keep, config.rehearse, initial_model, device)
        return state

    @classmethod
    def load(cls, run: Path) -> "RunState | None":
        """Load the state in the run directory `run`, or return None if no epoch has been saved."""
        if not (run / STATE_FILE).exists():
            return None
        contents = load_state_file(run / STATE_FILE)
        version = contents.pop("format_version", None)
        if version not in (1, FORMAT_VERSION):
            raise LowsightError(f"{run} was started by a newer Lowsight. Upgrade Lowsight to resume it.")
        state = cls(**_convert_version_1(contents, run) if version == 1 else _convert_version_2(contents))
        state.history = History.model_validate(contents["history"])
        if parts := contents.get("rehearsal"):
            frames, photos = ([_deserialize_sample(labels) for labels in part] for part in parts)
            state.rehearsal = Rehearsal({sample.path: sample for sample in frames}, photos)
        return state


def _convert_version_1(contents: dict[str, Any], run: Path) -> dict[str, Any]:
    """Convert a version 1 state. The weights, history and split carry over, and AdamW's moments are reset."""
    trained_on = load_checkpoint(run / BEST_FILE).tuning.trained_on
    old_trainer = contents["trainer"]
    trainer = {
        "model": old_trainer["model"],
        "criterion": old_trainer["criterion"],
        "optimiser": {"averaged": old_trainer["stepper"]["average"]},
    }
    defaults: dict[str, Any] = {"seen_before": [], "settings": {}, "classes_note": "", "rehearsal": None}
    return contents | defaults | {"training_split": trained_on, "trainer": trainer}


def _convert_version_2(contents: dict[str, Any]) -> dict[str, Any]:
    """Read a version 2 state. An older one may hold the best.pt that it continues as `given`, apart from `start`."""
    if "given" in contents and (settings := contents["settings"]):
        # There, tuned_share was the highest alpha, and least_share was the prior.
        prior_alpha = min(settings["tuned_share"], contents.get("least_share", 1))
        contents = contents | {"settings": settings | {"tuned_share": prior_alpha}}
    if contents.get("given"):
        contents = contents | {"start": contents["given"], "seen_before": contents["seen_by_given"]}
    return {key: value for key, value in contents.items() if key not in ("given", "seen_by_given", "earlier_epochs")}


def _serialize_sample(sample: Sample) -> dict[str, Any]:
    arrays = {name: torch.tensor(getattr(sample, name)) for name in ("xyxy", "class_ids", "ignored")}
    return {"path": str(sample.path), "size_wh": sample.size_wh, "unlabelled": sample.unlabelled_classes, **arrays}


def _deserialize_sample(labels: dict[str, Any]) -> Sample:
    arrays = {name: labels[name].numpy() for name in ("xyxy", "class_ids", "ignored")}
    return Sample(Path(labels["path"]), labels["size_wh"], unlabelled_classes=labels.get("unlabelled", ()), **arrays)
