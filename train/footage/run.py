"""A training run on footage, from start to finish."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from serve.base.console import log
from serve.base.errors import LowsightError
from train import run_directory
from train.config import CONFIG_FILE, TrainConfig
from train.data.dataset import Dataset, Sample
from train.data.inspection import inspect
from train.data.model_labels import has_model_labels, write_model_labels
from train.environment import get_torchrun_ranks
from train.fit import run as labelled_run
from train.fit.plan import TrainingPlan, WarmStart, describe_classes, load_initial_model, plan_run
from train.fit.rehearsal import prepare_rehearsal
from train.footage.preparation import prepare_student
from train.footage.progress import PROGRESS_FILE
from train.footage.self_training import SelfTraining
from train.footage.student import Student
from train.footage.summary import write_summary
from train.footage.warm_start import train_warm_start
from train.model.checkpoint import Checkpoint
from train.model.hardware import initialize_hardware
from train.run_directory import FOOTAGE_DIRECTORY, TrainingResult


def dispatch_training(config: TrainConfig, out: Path, resume: bool = False) -> TrainingResult:
    """Train into the directory `out` on labelled data, on unlabelled footage, or on both."""
    has_supervised_state = run_directory.is_finished(out) or (resume and (out / run_directory.STATE_FILE).exists())
    prelabelled = None if has_supervised_state else _read_if_model_labelled(config)
    if has_supervised_state or not (config.footage or prelabelled):
        result = labelled_run.run_training(config, out, resume)
    else:
        warm_start = _train_on_footage(config, prelabelled, out, resume)
        has_labels = bool(config.data) and not prelabelled
        result = labelled_run.run_training(config, out, True, warm_start) if has_labels else TrainingResult.read(out)
    if (progress_file := out / FOOTAGE_DIRECTORY / PROGRESS_FILE).exists():
        progress_file.unlink()
    return result


def _train_on_footage(config: TrainConfig, prelabelled: Dataset | None, out: Path, resume: bool) -> WarmStart | None:
    if get_torchrun_ranks()[1] > 1:
        raise LowsightError("Learning from footage runs in one process. Start it without torchrun.")
    with initialize_hardware(config.device, config.precision) as hardware, _create_run_directory(out, config, resume):
        torch.manual_seed(config.seed)
        initial_model = load_initial_model(config.weights)
        plan = plan_run(config, initial_model, hardware.device) if config.data and not prelabelled else None
        student = prepare_student(config, initial_model, plan, prelabelled, out / FOOTAGE_DIRECTORY, hardware)
        if not student:
            log.warning("Every frame of the footage is already in --data, so the run trains on --data alone.")
            return None
        return _run_rounds(student, config, initial_model, plan, out)


def _read_if_model_labelled(config: TrainConfig) -> Dataset | None:
    """Return the run's dataset if all of it is model-labelled, in which case its images count as footage."""
    if not config.data or not all(map(has_model_labels, config.data)):
        return None
    dataset = inspect(config.data, config.labels, config.classes).dataset
    return dataset if all(sample.model_labelled for sample in dataset.samples) else None


@contextmanager
def _create_run_directory(out: Path, config: TrainConfig, resume: bool) -> Iterator[None]:
    """Create and lock `out`. If a new run fails on bad input before it trains, remove what it wrote."""
    is_new = not (resume and (out / CONFIG_FILE).exists())
    existed = out.exists()
    if is_new:
        run_directory.require_empty_run(out)
    out.mkdir(parents=True, exist_ok=True)
    with run_directory.lock_run(out):
        run_directory.save_config(out, config)
        try:
            yield
        except KeyboardInterrupt:
            log.warning("%s", run_directory.format_resume_hint(out))
            raise
        except LowsightError:
            if is_new and not (out / FOOTAGE_DIRECTORY / PROGRESS_FILE).exists():
                shutil.rmtree(out / FOOTAGE_DIRECTORY, ignore_errors=True)
                with suppress(OSError):
                    (out / CONFIG_FILE).unlink()
                    (out / run_directory.LOCK_FILE).unlink(missing_ok=True)
                    if not existed:
                        out.rmdir()
            raise


def _run_rounds(
    student: Student, config: TrainConfig, initial_model: Checkpoint | str, plan: TrainingPlan | None, out: Path
) -> WarmStart | None:
    """Run the self-training rounds. With `plan`, return the warm start. Without, write the finished run."""
    frames = student.frames
    progress = student.progress
    ground_truth: list[Sample] = plan.dataset.get_split("train") if plan else []
    photos: list[Sample] = []
    if config.keep and isinstance(initial_model, Checkpoint):
        dataset = plan.dataset if plan else Dataset(progress.names, frames.samples)
        rehearsal = prepare_rehearsal(dataset, config.keep, config.rehearse, initial_model, student.hardware.device)
        ground_truth = [rehearsal.frames.get(sample.path, sample) for sample in ground_truth]
        photos = rehearsal.photos
    if plan:
        warm_start = train_warm_start(student, plan, ground_truth, photos, config.tuned_share == "auto")
        write_model_labels(frames.directory, warm_start.frames, progress.names, "the adapted model")
        return warm_start
    training = SelfTraining(student, config, photos)
    progress.save(frames.directory)
    classes_note = describe_classes(progress.names, initial_model)
    log.info("%s", classes_note)
    training.run_rounds()
    write_model_labels(frames.directory, frames.build_samples(progress.candidates), progress.names, progress.teacher)
    write_summary(out, training, initial_model, classes_note)
    return None
