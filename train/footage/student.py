"""The student model: training it for a round, and pseudo-labelling frames with it."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np

from serve.base.console import log
from serve.model.card import Tuning
from train.config import TrainConfig
from train.data.dataset import Sample
from train.fit.periodic_task import PeriodicTask
from train.fit.schedule import Schedule
from train.fit.summary import format_losses
from train.fit.trainer import Trainer
from train.fit.validation import DEFAULT_HEAD, UNSCORED_HEADS, get_initial_head
from train.footage.candidates import Candidates
from train.footage.frames import SampledFrames
from train.footage.progress import SelfTrainingState
from train.footage.teacher import build_student_teacher
from train.model.checkpoint import Checkpoint
from train.model.hardware import Hardware
from train.model.ultralytics_api import DetectionModel

WARMUP_STEPS = 15
MAX_EPOCHS = 60


@dataclass(frozen=True)
class Student:
    """The model that is being adapted, with its frames and progress."""

    initial_network: DetectionModel
    architecture: str
    frames: SampledFrames
    progress: SelfTrainingState
    hardware: Hardware

    def copy_model(self) -> DetectionModel:
        """Return a copy of the model after the last accepted round."""
        model = deepcopy(self.initial_network)
        if self.progress.weights:
            model.load_state_dict(self.progress.weights)
        return model

    def build_checkpoint(self, model: DetectionModel, config: TrainConfig) -> Checkpoint:
        """Wrap `model` in a checkpoint with the default head and thresholds."""
        tuning = Tuning(imgsz=config.imgsz, head=get_initial_head(config), heads=UNSCORED_HEADS, recipe=config.recipe)
        return Checkpoint(model, self.architecture, self.progress.names, tuning)

    def predict_candidates(self, config: TrainConfig, groups: np.ndarray) -> list[Candidates]:
        """Predict calibrated candidates for every frame with the current model."""
        teacher = build_student_teacher(self.build_checkpoint(self.copy_model(), config), self.hardware.device)
        return self.frames.refine_candidates(teacher.label_images(self.frames.paths), groups)

    def train_round(
        self,
        config: TrainConfig,
        steps: int,
        samples: list[Sample],
        extra: Sequence[Sample] = (),
        extra_ratio: float = 0,
    ) -> DetectionModel:
        """Train for about `steps` steps, resumably. Each epoch adds `extra_ratio` images of `extra` per sample."""
        progress = self.progress
        extra_count = math.ceil(extra_ratio * len(samples)) if extra else 0
        epochs = min(max(round(steps * config.batch / (len(samples) + extra_count)), 1), MAX_EPOCHS)
        schedule = Schedule(epochs, epochs, len(samples), 0, extra_count, config.batch)
        optimiser = config.optimiser.model_copy(update={"warmup_epochs": WARMUP_STEPS / schedule.count_batches(0)})
        config = config.model_copy(
            update={"epochs": epochs, "optimiser": optimiser, "seed": config.seed * 16 + len(progress.rounds)}
        )
        trainer = Trainer(self.copy_model(), [*samples, *extra], progress.names, config, schedule, self.hardware)
        trainer.load_state_dict(progress.trainer)
        saving_task = PeriodicTask()
        for epoch in range(progress.epochs_done, epochs):
            losses = trainer.train_epoch(epoch)[DEFAULT_HEAD]
            if saving_task.is_due or epoch + 1 == epochs:
                with saving_task.measure_duration():
                    progress.epochs_done = epoch + 1
                    progress.trainer = trainer.state_dict()
                    progress.save(self.frames.directory)
                log.info("  Epoch %d/%d  %s", epoch + 1, epochs, format_losses(losses))
        return trainer.ema_model

    def finish_round(self, accepted: DetectionModel | None, **record: object) -> None:
        """Save a round's `record` and its `accepted` model. If that is None, keep the previous model."""
        progress = self.progress
        if accepted:
            progress.weights = deepcopy(accepted.state_dict())
        progress.rounds.append({"accepted": accepted is not None, **record})
        progress.epochs_done = 0
        progress.trainer = {}
        progress.save(self.frames.directory)
