"""A training run from start to finish."""

import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from serve.base.console import log
from serve.base.counts import format_count
from serve.base.errors import LowsightError
from serve.model.card import Tuning
from serve.model.decoding import Head
from train import run_directory
from train.config import CONFIG_FILE, TrainConfig
from train.fit.periodic_task import PeriodicTask
from train.fit.plan import TrainingPlan, WarmStart, load_initial_model, plan_run
from train.fit.rehearsal import Rehearsal
from train.fit.schedule import Schedule
from train.fit.selection import list_alphas, select_model
from train.fit.state import RunState
from train.fit.summary import format_epoch_line, write_summary
from train.fit.trainer import Trainer
from train.fit.validation import UNSCORED_HEADS, Validator, get_initial_head
from train.history import EpochRecord, ValidationResult
from train.model.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from train.model.hardware import Hardware, initialize_hardware
from train.model.network import build_model, interpolate_weights
from train.model.ultralytics_api import DetectionModel
from train.model.weights import BEST_FILE, VALIDATED_FILE
from train.run_directory import TrainingResult


def run_training(
    config: TrainConfig, out: Path, resume: bool = False, warm_start: WarmStart | None = None
) -> TrainingResult:
    """Train into the directory `out`. With `resume`, continue from the last epoch that was saved there."""
    if run_directory.is_finished(out):
        if not resume:
            raise LowsightError(f"{run_directory.format_continue_hint(out)}\nFor a new run, choose another --out.")
        log.info("%s", run_directory.format_continue_hint(out))
        return TrainingResult.read(out)
    with initialize_hardware(config.device, config.precision) as hardware, ExitStack() as stack:
        if config.batch % hardware.world_size:
            raise LowsightError(f"--batch {config.batch} must be a multiple of the {hardware.world_size} processes.")
        is_resuming = resume and (out / CONFIG_FILE).exists()
        if not is_resuming and hardware.is_main:
            run_directory.require_empty_run(out)
        state = RunState.load(out) if is_resuming else None
        run = (
            TrainingRun.from_state(config, state, hardware, out)
            if state
            else TrainingRun.from_config(config, hardware, out, warm_start)
        )
        hardware.wait_for_all()
        if hardware.is_main:
            out.mkdir(parents=True, exist_ok=True)
            stack.enter_context(run_directory.lock_run(out))
            run_directory.save_inputs(out, config, run.plan.dataset)
        try:
            run.run_phases()
        except KeyboardInterrupt:
            log.warning("%s", run_directory.format_resume_hint(out))
            raise
        return hardware.broadcast_from_main(lambda: TrainingResult.read(out))  # Other nodes may not have the directory.


class TrainingRun:
    """A run in three phases: train on the training split, select a model, and refit with the held-out images."""

    def __init__(
        self,
        requested: TrainConfig,
        plan: TrainingPlan,
        state: RunState,
        model: DetectionModel,
        hardware: Hardware,
        out: Path,
    ) -> None:
        self._is_alpha_explicit = requested.tuned_share != "auto"
        self.plan = plan
        self.state = state
        self.history = state.history
        self.hardware = hardware
        self.out = out
        config = plan.config
        dataset = plan.dataset
        rehearsal = state.rehearsal
        samples = [*dataset.get_split("train"), *plan.held_out]
        photos = rehearsal.photos if rehearsal else []
        self.schedule = Schedule.from_config(config, len(dataset.get_split("train")), len(plan.held_out), bool(photos))
        # A version 1 run may have been interrupted after the epoch at which this schedule validates.
        validation = self.history.validation
        self.schedule = self.schedule.postpone_validation(validation.epoch if validation else len(self.history.epochs))
        if rehearsal:
            samples = [rehearsal.frames.get(sample.path, sample) for sample in samples]
        self.trainer = Trainer(model, [*samples, *photos], dataset.names, config, self.schedule, hardware)
        self.trainer.load_state_dict(state.trainer)
        self._scoring_task = PeriodicTask()
        self._saving_task = PeriodicTask()
        self._first_batch = self.schedule.count_batches_before(len(self.history.epochs))
        self._start_time = time.perf_counter()
        if hardware.is_main:
            validation_set = replace(dataset, samples=dataset.get_split("val"))
            self.validator = Validator(validation_set, plan.blocks, config.imgsz, hardware.device)

    @classmethod
    def from_config(
        cls, config: TrainConfig, hardware: Hardware, out: Path, warm_start: WarmStart | None
    ) -> "TrainingRun":
        torch.manual_seed(config.seed)
        plan = warm_start.plan if warm_start else plan_run(config, load_initial_model(config.weights), hardware.device)
        # Ranks on different devices may score the initial weights differently, and so derive different settings.
        plan = replace(plan, config=hardware.broadcast_from_main(lambda: plan.config))
        training_count = format_count(len(plan.dataset.get_split("train")), "training image")
        validation_count = format_count(len(plan.dataset.get_split("val")), "validation image")
        log.info("%s, %s%s", training_count, validation_count, " (held out here)" if plan.held_out else "")
        model = build_model(plan.initial_model, plan.dataset.names)
        state = RunState.from_plan(plan, model, hardware.device)
        if warm_start:
            model.load_state_dict(warm_start.weights)
            state.adapted_on = sorted(warm_start.digests.union(state.adapted_on))
            rehearsal = state.rehearsal or Rehearsal({}, [])
            state.rehearsal = replace(rehearsal, photos=[*rehearsal.photos, *warm_start.frames])
        return cls(config, plan, state, model, hardware, out)

    @classmethod
    def from_state(cls, config: TrainConfig, state: RunState, hardware: Hardware, out: Path) -> "TrainingRun":
        # A version 1 state has no derived settings.
        derived = TrainConfig.model_validate(state.settings | {"device": config.device}) if state.settings else config
        plan = plan_run(derived, load_checkpoint(out / BEST_FILE), hardware.device, set(state.training_split))
        if plan.data_digest != state.data_digest:
            raise LowsightError(f"The images or labels have changed since {out} began. Start a new run.")
        log.info("Resuming after epoch %d", len(state.history.epochs))
        return cls(config, plan, state, build_model(plan.initial_model, plan.dataset.names), hardware, out)

    def run_phases(self) -> None:
        """Run the phases that remain, and write the summary."""
        log.info("Training for %s on %s", format_count(self.schedule.epochs, "epoch"), self.hardware)
        self._train_until(self.schedule.selection_epoch)
        validation = self.history.validation or self._select_model()
        if not validation.got_worse:
            self._train_until(self.schedule.epochs)
        if self.hardware.is_main:
            write_summary(self.out, self.plan, self.state, self.hardware, self._is_alpha_explicit)
            (self.out / run_directory.STATE_FILE).unlink(missing_ok=True)

    @property
    def _head(self) -> Head:
        return self.history.validation.head if self.history.validation else get_initial_head(self.plan.config)

    def _train_until(self, last_epoch: int) -> None:
        """Train until `last_epoch` epochs are done. Score and save between epochs when either is due."""
        for epoch in range(len(self.history.epochs), last_epoch):
            start_time = time.perf_counter()
            losses = self.trainer.train_epoch(epoch)
            record = EpochRecord(number=epoch + 1, seconds=time.perf_counter() - start_time, training=losses)
            self.history.epochs.append(record)
            # Model selection follows the epoch `selection_epoch`, and scores and saves it.
            if not self.hardware.is_main or record.number == self.schedule.selection_epoch:
                continue
            if not self.history.validation and self._scoring_task.is_due:
                with self._scoring_task.measure_duration():
                    record.validation = {self._head: self.validator.compute_map(self._build_checkpoint(), self._head)}
            if record.validation or record.number == last_epoch or self._saving_task.is_due:
                self._save_state()
                self._log_epoch()

    def _select_model(self) -> ValidationResult:
        """Select the alpha and the head that ship, and save the run."""
        state = self.state
        config = self.plan.config
        prior_alpha = float(config.tuned_share)
        has_choice = state.start and not self._is_alpha_explicit
        is_validation_seen = bool(self.plan.count_validation_images(state.seen_before))
        alphas = list_alphas(prior_alpha, state.least_share, is_validation_seen) if has_choice else [prior_alpha]
        initial_conf = state.start_conf if state.start else None
        record = self.history.epochs[-1]
        validation = self.hardware.broadcast_from_main(
            lambda: select_model(self.validator, self._build_checkpoint, config, alphas, initial_conf, record.number)
        )
        self.history.validation = validation
        record.validation = validation.heads
        if self.hardware.is_main:
            will_refit = bool(self.plan.held_out) and not validation.got_worse
            # `evaluate` and `export` take this file for weights that have not seen the validation images.
            if will_refit and not is_validation_seen:
                save_checkpoint(self._build_checkpoint(), self.out / VALIDATED_FILE)
            self._save_state()
            self._log_epoch()
            if will_refit:
                log.info("Epoch %d has the run's score. Later ones train on the held-out images too.", record.number)
        return validation

    def _log_epoch(self) -> None:
        record = self.history.epochs[-1]
        batch_count = self.schedule.count_batches_before(record.number)
        seconds_per_batch = (time.perf_counter() - self._start_time) / max(batch_count - self._first_batch, 1)
        seconds_left = seconds_per_batch * (self.schedule.total_batches - batch_count)
        log.info("%s", format_epoch_line(record, self._head, self.schedule, seconds_left))

    def _build_checkpoint(self, alpha: float | None = None) -> Checkpoint:
        """Build the current model at `alpha`, which defaults to the selected alpha or, before selection, the prior."""
        plan = self.plan
        config = self.plan.config
        state = self.state
        validation = self.history.validation
        heads = UNSCORED_HEADS
        if validation:
            heads = validation.shipped_heads
            alpha = 0.0 if validation.got_worse else validation.tuned_share
        elif alpha is None:
            alpha = float(config.tuned_share)
        model = interpolate_weights(state.start, self.trainer.ema_model, alpha)
        has_refitted = len(self.history.epochs) > self.schedule.selection_epoch
        trained = [*plan.dataset.get_split("train"), *(plan.held_out if has_refitted else [])] if alpha else []
        tuning = Tuning(
            imgsz=config.imgsz,
            head=self._head,
            heads=heads,
            recipe=config.recipe,
            labels=config.labels,
            renames=config.classes,
            trained_on=sorted({*state.seen_before, *(sample.digest for sample in trained)}),
            adapted_on=state.adapted_on,
            validated_on=sorted(sample.digest for sample in plan.dataset.samples if sample.held_out),
        )
        return Checkpoint(model, plan.architecture, plan.dataset.names, tuning)

    def _save_state(self) -> None:
        with self._saving_task.measure_duration():
            save_checkpoint(self._build_checkpoint(), self.out / BEST_FILE)
            self.state.trainer = self.trainer.state_dict()
            self.state.save(self.out)
