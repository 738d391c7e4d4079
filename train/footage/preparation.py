"""Preparing self-training: sampling the footage, resolving the classes, and running the teacher."""

from pathlib import Path

import numpy as np
import torch

from serve.base.console import log
from serve.base.counts import format_count
from serve.base.errors import LowsightError
from serve.media.images import read_image
from serve.model.class_names import match_classes, split_class_names
from train.config import TrainConfig
from train.data.dataset import Dataset, Sample
from train.fit.plan import TrainingPlan
from train.fit.rehearsal import append_kept_classes
from train.footage.candidates import Candidates
from train.footage.frames import IMAGES_DIRECTORY, SampledFrames
from train.footage.progress import SelfTrainingState
from train.footage.sampling import FootageFrame, parse_timestamp, sample_footage
from train.footage.scenes import compute_descriptor
from train.footage.student import Student
from train.footage.teacher import build_teacher, infer_class_names
from train.model.checkpoint import Checkpoint
from train.model.hardware import Hardware
from train.model.network import build_model

# Frames are stored large enough for the teacher's enlarged views.
STORED_SIDE = 1280
# Two frames are duplicates if no pixel of their descriptors differs by more than this many levels.
SAME_FRAME_LEVELS = 2
# Footage within this time of a validation frame shows the same objects, and would leak.
LEAK_WINDOW_SECONDS = 2


def prepare_student(
    config: TrainConfig,
    initial_model: Checkpoint | str,
    plan: TrainingPlan | None,
    prelabelled: Dataset | None,
    directory: Path,
    hardware: Hardware,
) -> Student | None:
    """Set up self-training in `directory`, or resume it. Return None if every frame is already labelled.

    Args:
        plan: None if the run has no ground-truth labels.
        prelabelled: model-labelled images, which are used as footage.
    """
    model = None if isinstance(initial_model, str) else initial_model
    data = plan.dataset if plan else prelabelled
    names = split_class_names(config.names)
    if data and (missing := [n for n, row in zip(names, match_classes(names, data.names), strict=True) if row is None]):
        raise LowsightError(
            f"With --data, the classes are those that it labels, and {missing[0]!r} is not one. Leave it out of "
            "--class, label it too, or if the initial model has it, pass it as --keep."
        )
    frames = SampledFrames.load(directory) or _sample_unlabelled_frames(config, plan, prelabelled, directory)
    if not frames:
        return None
    progress = SelfTrainingState.load(directory)
    if not progress:
        names = data.names if data else names
        if not names:
            if not model:
                raise LowsightError("Random weights have no classes. Name each class to detect with --class NAME.")
            names = infer_class_names(model, frames.paths, hardware.device)
        progress = SelfTrainingState(append_kept_classes(names, config.keep, initial_model), "your labels", [])
        if config.teacher or not plan:
            _run_teacher(progress, config.teacher, model, frames, prelabelled, hardware.device)
    elif progress.rounds or progress.epochs_done:
        round_count = format_count(len(progress.rounds), "round")
        log.info("Resuming after %s and %s", round_count, format_count(progress.epochs_done, "epoch"))
    architecture = initial_model if isinstance(initial_model, str) else initial_model.architecture
    torch.manual_seed(config.seed)
    return Student(build_model(initial_model, progress.names), architecture, frames, progress, hardware)


def _sample_unlabelled_frames(
    config: TrainConfig, plan: TrainingPlan | None, prelabelled: Dataset | None, directory: Path
) -> SampledFrames | None:
    paths = [*config.footage, *(sample.path for sample in (prelabelled.samples if prelabelled else ()))]
    images_directory = directory / IMAGES_DIRECTORY
    sampled = sample_footage(paths, images_directory, config.adaptation.frames, max(STORED_SIDE, 2 * config.imgsz))
    if plan:
        for frame in _find_labelled_duplicates(plan.dataset.samples, sampled, images_directory):
            sampled.remove(frame)
            (images_directory / frame.file).unlink()
        if not sampled:
            return None
    log.info("Sampled %s of the footage", format_count(len(sampled), "frame"))
    frames = SampledFrames(sampled, directory)
    frames.save()
    return frames


def _find_labelled_duplicates(
    ground_truth: list[Sample], sampled: list[FootageFrame], images_directory: Path
) -> list[FootageFrame]:
    """Find the `sampled` frames that duplicate a labelled image, or are close in time to a validation or test image."""
    descriptors = np.stack([compute_descriptor(read_image(sample.path, 256)) for sample in ground_truth])
    is_scored = np.array([sample.split != "train" for sample in ground_truth])
    scored_timestamps = [parse_timestamp(sample.path) for sample in ground_truth if sample.split != "train"]
    labelled = set()
    scored_bursts = set()
    for frame in sampled:
        descriptor = compute_descriptor(read_image(images_directory / frame.file, 256))
        is_same = np.abs(descriptors - descriptor).max(axis=1) <= SAME_FRAME_LEVELS
        if is_same.any():
            labelled.add(frame.file)
        video, seconds = parse_timestamp(Path(frame.file)) or (None, 0.0)
        gaps = [abs(time - seconds) for name, time in filter(None, scored_timestamps) if name == video]
        if any(gap <= LEAK_WINDOW_SECONDS for gap in gaps) or (is_same & is_scored).any():
            scored_bursts.add(frame.burst)
    return [frame for frame in sampled if frame.file in labelled or frame.burst in scored_bursts]


def _run_teacher(
    progress: SelfTrainingState,
    teacher_name: str | None,
    model: Checkpoint | None,
    frames: SampledFrames,
    prelabelled: Dataset | None,
    device: torch.device,
) -> None:
    samples = prelabelled.samples if prelabelled else []
    by_origin = {str(sample.path): Candidates.from_sample(sample, len(progress.names)) for sample in samples}
    origins = {path: frame.origin for path, frame in zip(frames.paths, frames.frames, strict=True)}
    by_path = {path: by_origin[origin] for path, origin in origins.items() if origin in by_origin}
    progress.teacher = "the model that labelled the data"
    if unlabelled_paths := [path for path in frames.paths if path not in by_path]:
        teacher = build_teacher(teacher_name, model, progress.names, unlabelled_paths, device)
        progress.teacher = teacher.name
        by_path.update(zip(unlabelled_paths, teacher.label_images(unlabelled_paths), strict=True))
    progress.teacher_candidates = [by_path[path] for path in frames.paths]
