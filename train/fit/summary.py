"""The output of a run: a log line for each saved epoch, and at the end metrics.json and the report."""

from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

from serve.base.console import log
from serve.base.counts import format_count
from serve.base.files import write_json
from serve.model.decoding import Head
from train import run_directory
from train.data.dataset import SPLITS, count_objects
from train.data.splits import get_trained_samples
from train.fit.plan import TrainingPlan
from train.fit.schedule import Schedule
from train.fit.state import RunState
from train.history import EpochRecord, ValidationResult
from train.model.hardware import Hardware
from train.model.weights import BEST_FILE
from train.reports.advice import suggest_next_labels
from train.reports.run_report import write_run_report
from train.scoring.significance import MIN_EFFECT_SIZE

DERIVED_KEYS = {"epochs", "tuned_share", "usual_conf", "optimiser", "augment"}


def format_losses(losses: dict[str, float]) -> str:
    """Format one head's mean losses for the log."""
    return f"box loss {losses['box_loss']:.2f}  class loss {losses['class_loss']:.2f}"


def format_epoch_line(epoch: EpochRecord, head: Head, schedule: Schedule, seconds_left: float) -> str:
    """Format the log line of `epoch`, in at most 80 columns. Refit epochs have no score."""
    result = epoch.validation.get(head)
    unscored = "refit" if epoch.number > schedule.selection_epoch else "not scored"
    score = f"mAP50 {100 * (result.map50 or 0):4.1f}%" if result else unscored
    line = f"Epoch {epoch.number}/{schedule.epochs}  {score:11}  {format_losses(epoch.training[head])}"
    return line if epoch.number == schedule.epochs else f"{line}  {timedelta(seconds=round(seconds_left))} left"


def write_summary(out: Path, plan: TrainingPlan, state: RunState, hardware: Hardware, is_alpha_explicit: bool) -> None:
    """Write the report and then metrics.json, which marks the run as finished."""
    history = state.history
    dataset = plan.dataset
    validation = state.history.validation
    assert validation
    verdict = describe_outcome(validation, bool(plan.count_validation_images(state.seen_before)))
    validation_note = _describe_validation_set(validation, plan, state)
    if validation.untuned and not (is_alpha_explicit or validation.got_worse):
        validation_note += _describe_alpha(validation.tuned_share, float(plan.config.tuned_share))
    advice = suggest_next_labels(validation, dataset, plan.config)
    has_trained_on_all = len(history.epochs) > validation.epoch
    training_samples = get_trained_samples(dataset.samples) if has_trained_on_all else dataset.get_split("train")
    metrics = {
        "format_version": run_directory.FORMAT_VERSION,
        **validation.shipped_heads[validation.head].model_dump(mode="json"),
        **validation.model_dump(mode="json", exclude={"examples", "epoch"}),
        "verdict": verdict,
        "scored_on": validation_note,
        "scored_after_epoch": validation.epoch,
        "best": "the starting weights" if validation.got_worse else f"epoch {len(history.epochs)}",
        "advice": advice,
        "classes_note": state.classes_note,
        "recipe": plan.config.recipe,
        "imgsz": plan.config.imgsz,
        "derived": plan.config.model_dump(mode="json", include=DERIVED_KEYS),
        "data_digest": state.data_digest,
        "epochs_on_this_data": 0 if validation.got_worse else len(history.epochs),
        "late_box_loss_std": history.compute_late_box_loss_std(validation.head),
        "names": dataset.names,
        "images": {split: len(dataset.get_split(split)) for split in SPLITS},
        "training_boxes": count_objects(training_samples, dataset.names),
        "model_labelled_photos": len(state.rehearsal.photos) if state.rehearsal else 0,
        "problems": [asdict(problem) for problem in dataset.problems],
        "hardware": str(hardware),
        "epochs": [epoch.model_dump(mode="json") for epoch in history.epochs],
    }
    write_run_report(out / run_directory.REPORT_FILE, metrics, validation, dataset.problems)
    write_json(out / run_directory.METRICS_FILE, metrics)
    (log.warning if validation.is_worse else log.info)("%s\n%s", verdict, validation_note)
    log.info("Wrote %s and %s", out / BEST_FILE, out / run_directory.REPORT_FILE)


def describe_outcome(validation: ValidationResult, has_seen_validation: bool) -> str:
    """Say whether fine-tuning helped. `has_seen_validation`: the initial weights were trained on validation images."""
    tuned_map50 = validation.heads[validation.head].map50 or 0
    if not (validation.untuned and validation.gain):
        return f"The run began from random weights. The model scores {100 * tuned_map50:.1f} mAP50."
    initial_map50 = validation.untuned[validation.head].map50 or 0
    scores = f"mAP50 went from {100 * initial_map50:.1f} to {100 * tuned_map50:.1f}"
    weighted_gain = validation.gain.gain
    if weighted_gain * (tuned_map50 - initial_map50) < 0 and abs(weighted_gain) >= MIN_EFFECT_SIZE:
        scores += f", but changed by {100 * weighted_gain:+.1f} when classes with few boxes count less"
    if has_seen_validation:
        outcome = f"On images that the initial weights were trained on, {scores}."
        if validation.got_worse:
            outcome += " The run keeps the initial weights, unless you set tuned_share."
            outcome += " If the drop is large, check the labels and optimiser.lr."
        return f"{outcome} To find out whether tuning helps, add labelled images that are new to the model."
    advice = "Check the labels. If they are right, the model forgets more than it learns from these images."
    if validation.got_worse:
        return f"Tuning made the model worse: {scores}. The run keeps the initial weights. {advice}"
    if validation.fixed_share_was_worse:
        return f"Tuning made the model worse: {scores}. The tuned weights ship because tuned_share is set. {advice}"
    if validation.gain.verdict == "better":
        return f"Tuning made the model better: {scores}."
    if validation.more_was_worse:
        return f"Full tuning made the model worse. Interpolated with the initial weights, {scores}. {advice}"
    return f"The validation set cannot tell whether tuning helped: {scores}. Label more images to find out."


def _describe_validation_set(validation: ValidationResult, plan: TrainingPlan, state: RunState) -> str:
    """Describe the validation set, and any leakage that biases the scores."""
    samples = plan.dataset.get_split("val")
    frame_count = format_count(len(samples), "image")
    if seen_count := plan.count_validation_images(state.seen_before):
        return (
            f"The scores are too high, and favour the initial weights, which had trained on {seen_count} of the "
            f"{frame_count}."
        )
    if seen_count := plan.count_validation_images(state.adapted_on):
        return f"The scores may be too high: {seen_count} of the {frame_count} were in the model's training footage."
    text = f"Scored on {frame_count} that the model had not trained on"
    if any(problem.kind == "leak" for problem in plan.dataset.problems):
        text += ", though some are near-duplicates of training images, which inflates the scores"
    if state.adapted_on:
        text += " (it was trained on model-labelled footage, which may show the same moments)"
    if len(state.history.epochs) > validation.epoch:
        added = "them" if len(plan.held_out) == len(samples) else f"{len(plan.held_out)} of them"
        return f"{text}, after epoch {validation.epoch}. It then trained on {added} too."
    return f"{text}."


def _describe_alpha(alpha: float, prior_alpha: float) -> str:
    """Return a sentence, with a leading space, on the selected `alpha`. It is empty if nothing needs explaining."""
    if alpha != prior_alpha:
        return (
            f" They selected α = {alpha:g} (WiSE-FT: 0 is the initial weights, 1 the tuned ones) over the prior "
            f"α = {prior_alpha:g}, which biases the score upward slightly."
        )
    if alpha < 1:
        return (
            f" To limit forgetting, the checkpoint is interpolated with the initial weights (WiSE-FT, α = {alpha:g})."
            " The setting tuned_share overrides α."
        )
    return ""
