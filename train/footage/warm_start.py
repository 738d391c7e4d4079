"""Semi-supervised warm start: train on the labelled images, then add pseudo-labelled footage."""

from dataclasses import replace

import numpy as np

from serve.base.console import log
from serve.base.counts import format_count
from serve.media.video.burst_sampling import get_evenly_spaced_indices
from train.data.dataset import Sample
from train.fit.hyperparameters import NEW_CLASS_MIN_ALPHA
from train.fit.plan import TrainingPlan, WarmStart
from train.footage.pseudo_labels import find_reliable_frames
from train.footage.student import Student

# The fractions of the steps for the labelled images alone, and for them with the footage.
ROUND_STEP_FRACTIONS = (0.4, 0.6)
DEFAULT_STEPS = 450
MAX_LABELLED_IMAGES = 500
# Footage with fewer scenes than this comes from fixed cameras.
MIN_DIVERSE_SCENE_COUNT = 10


def train_warm_start(
    student: Student, plan: TrainingPlan, ground_truth: list[Sample], photos: list[Sample], selects_alpha: bool
) -> WarmStart:
    """Run the rounds, and return the weights and pseudo-labelled frames that supervised training continues with.

    `ground_truth` is the training split only. `selects_alpha` is False if `tuned_share` is explicit.
    """
    config = plan.config
    progress = student.progress
    frames = student.frames
    steps = config.adaptation.steps or min(DEFAULT_STEPS, int(config.epochs) * len(ground_truth) / config.batch)
    ground_truth = [ground_truth[i] for i in get_evenly_spaced_indices(len(ground_truth), MAX_LABELLED_IMAGES)]
    one_group = np.zeros(len(frames))
    for index in range(len(progress.rounds), len(ROUND_STEP_FRACTIONS)):
        labelled: list[Sample] = []
        if index:
            if not progress.epochs_done:
                progress.candidates = student.predict_candidates(config, one_group)
            labelled = frames.build_samples(progress.candidates)
        elif progress.teacher_candidates:
            reliable = find_reliable_frames(progress.teacher_candidates, frames.scenes)
            by_teacher = frames.build_samples(frames.refine_candidates(progress.teacher_candidates, reliable))
            labelled = [by_teacher[i] for i in np.flatnonzero(reliable)]
        origins = describe_label_origins([*ground_truth, *labelled])
        log.info("Round %d/%d: %s", index + 1, len(ROUND_STEP_FRACTIONS), origins)
        extra_ratio = 1 if labelled else config.rehearsal_share
        step_count = round(steps * ROUND_STEP_FRACTIONS[index])
        model = student.train_round(config, step_count, ground_truth, [*labelled, *photos], extra_ratio)
        student.finish_round(model, frames=len(labelled))
    progress.candidates = student.predict_candidates(config, one_group)
    labelled = frames.build_samples(progress.candidates)
    trained_digests = frames.compute_digests(range(len(frames)))
    # The labelled validation images cannot show what the model learned about fixed cameras.
    if frames.scenes.count < MIN_DIVERSE_SCENE_COUNT and selects_alpha:
        config = config.model_copy(update={"tuned_share": max(float(config.tuned_share), NEW_CLASS_MIN_ALPHA)})
        plan = replace(plan, config=config, min_alpha=NEW_CLASS_MIN_ALPHA)
    return WarmStart(_set_footage_ratio(plan, len(labelled)), progress.weights, labelled, trained_digests)


def describe_label_origins(samples: list[Sample]) -> str:
    """Count the `samples` by who labelled them. The training split may contain unchanged pre-labels."""
    model_count = sum(sample.model_labelled for sample in samples)
    return f"{format_count(len(samples) - model_count, 'frame')} with your labels, and {model_count} model-labelled"


def _set_footage_ratio(plan: TrainingPlan, frame_count: int) -> TrainingPlan:
    """Set `rehearsal_share` so that an epoch has up to one model-labelled frame per labelled image."""
    extra_ratio = min(1, frame_count / len(plan.dataset.get_split("train")))
    extra_ratio = max(extra_ratio, plan.config.rehearsal_share) if plan.config.keep else extra_ratio
    return replace(plan, config=plan.config.model_copy(update={"rehearsal_share": extra_ratio}))
