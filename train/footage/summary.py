"""The output of a run without ground-truth labels: its weights, and a report with no mAP."""

import shlex
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from serve.base.console import log
from serve.base.counts import format_count
from serve.base.files import write_json
from serve.inference.detector import Detector
from serve.media.video.burst_sampling import get_evenly_spaced_indices
from train import run_directory
from train.footage.self_training import SelfTraining
from train.model.checkpoint import Checkpoint, save_checkpoint
from train.model.runtime import prepare_for_detection
from train.model.weights import BEST_FILE
from train.reports.figures import render_frame
from train.reports.page import write_page

EXAMPLE_COUNT = 8
EXAMPLE_SIDE = 560
NO_SCORE = "No frame has ground-truth labels, so there is no mAP. To measure it, label 20 frames: see the report."


def write_summary(out: Path, training: SelfTraining, initial_model: Checkpoint | str, classes_note: str) -> None:
    """Write the weights, the report and then metrics.json, which marks the run as finished."""
    student = training.student
    config = training.config
    frames = student.frames
    progress = student.progress
    adapted = student.build_checkpoint(student.copy_model(), config)
    initial_tuning = initial_model.tuning if isinstance(initial_model, Checkpoint) else adapted.tuning
    rounds = sum(record["accepted"] for record in progress.rounds)
    trained_on = np.flatnonzero(training.get_training_mask(rounds - 1)).tolist() if rounds else []
    trained_digests = frames.compute_digests(trained_on)
    digest_fields = {
        "trained_on": initial_tuning.trained_on,
        "adapted_on": sorted(trained_digests.union(initial_tuning.adapted_on)),
    }
    adapted = replace(adapted, tuning=adapted.tuning.model_copy(update=digest_fields))
    save_checkpoint(adapted, out / BEST_FILE)
    example_indices = np.flatnonzero(training.held_out) if training.held_out.any() else np.arange(len(frames))
    run_directory.save_split(out, [frames.samples[i] for i in np.flatnonzero(~training.held_out)], [])
    run_directory.save_parity_frames(out, [frames.samples[i] for i in example_indices], config.imgsz)

    models = {"before": student.build_checkpoint(student.initial_network, config), "after": adapted}
    paths = tuple(frames.paths[i] for i in example_indices)
    detections = {
        stage: Detector(prepare_for_detection(model, device=student.hardware.device), quiet=True)(paths)
        for stage, model in models.items()
    }
    labels = {stage: Counter(label for frame in detections[stage] for label in frame.labels) for stage in models}
    counts = {name: {stage: labels[stage][name] for stage in models} for name in progress.names}
    examples = []
    for i in get_evenly_spaced_indices(len(example_indices), EXAMPLE_COUNT):
        sample = frames.samples[example_indices[i]]
        images = {stage: render_frame(sample, detections[stage][i], EXAMPLE_SIDE) for stage in models}
        examples.append(images | {"name": sample.path.name})
    footage = {
        "teacher": progress.teacher,
        "frames": len(frames),
        "reliable_frames": int(training.reliable.sum()),
        "frames_kept_out": int(training.held_out.sum()),
        "untuned_agreement": training.initial_agreement,
        "rounds": progress.rounds,
        "boxes_found": counts,
    }
    verdict = _describe_outcome(rounds, len(progress.rounds), len(trained_on))
    warnings = _list_class_warnings([record["boxes"] for record in progress.rounds[: max(rounds, 1)]])
    texts = {"verdict": verdict, "classes_note": classes_note, "run": shlex.quote(str(out)), "accepted_rounds": rounds}
    write_page(
        out / run_directory.REPORT_FILE, "footage.html", examples=examples, warnings=warnings, **footage, **texts
    )
    metrics = {
        "format_version": run_directory.FORMAT_VERSION,
        **adapted.tuning.get_head_result(adapted.tuning.head).model_dump(mode="json"),
        "head": adapted.tuning.head,
        "untuned": None,
        "verdict": verdict,
        "scored_on": NO_SCORE,
        "best": f"round {rounds}" if rounds else "the starting weights",
        "derived": config.model_dump(mode="json", include={"tuned_share", "optimiser", "augment"}),
        "names": progress.names,
        "footage": footage,
        "hardware": str(student.hardware),
    }
    write_json(out / run_directory.METRICS_FILE, metrics)
    (log.info if rounds else log.warning)("%s\n%s", verdict, NO_SCORE)
    for warning in warnings:
        log.warning("%s", warning)
    log.info("Wrote %s and %s", out / BEST_FILE, out / run_directory.REPORT_FILE)


def _list_class_warnings(boxes_by_round: list[dict[str, int]]) -> list[str]:
    """Return a warning for each class that had no label in the last round."""
    warnings = []
    last_counts = boxes_by_round[-1] if boxes_by_round else {}
    for name in [name for name, count in last_counts.items() if not count]:
        if any(boxes[name] for boxes in boxes_by_round):
            warnings.append(
                f"The teacher found {name}, but the model could not learn to find it. "
                "If it is small, raise --imgsz. Otherwise label some frames with `lowsight label`."
            )
        else:
            warnings.append(f"No {name} was found in the footage, so the model has not learned it there.")
    return warnings


def _describe_outcome(accepted_count: int, round_count: int, frames: int) -> str:
    if not round_count:
        return (
            "The initial model already finds what the teacher does in these clear, diverse frames, so the run keeps "
            "the initial weights. Add the footage on which it fails, or label a few frames."
        )
    if not accepted_count:
        return "The first round collapsed or drifted from its teacher, so the run keeps the initial weights."
    stopped = f" Round {round_count} collapsed or drifted, and was dropped." if round_count > accepted_count else ""
    return f"The model was adapted to {format_count(frames, 'model-labelled frame')} of your footage.{stopped}"
