"""Self-training without labels: train on the teacher's reliable frames, then relabel all frames in rounds."""

import math

import numpy as np

from serve.base.console import log
from serve.base.counts import format_class_counts, format_count
from serve.base.errors import LowsightError
from serve.detections import Detections
from serve.media.video.burst_sampling import get_evenly_spaced_indices
from train.config import Augment, TrainConfig
from train.data.dataset import FULL_WEIGHT_BOX_COUNT, Dataset, Sample, count_objects
from train.fit.hyperparameters import DatasetStatistics, resolve_hyperparameters
from train.fit.statistics import HEADROOM_QUANTILE
from train.fit.trainer import DivergedError
from train.footage.candidates import Candidates
from train.footage.pseudo_labels import find_reliable_frames, fuse_candidates
from train.footage.student import Student
from train.model.network import interpolate_weights
from train.model.runtime import prepare_for_detection
from train.model.ultralytics_api import DetectionModel
from train.scoring.coco import compute_average_precision
from train.scoring.matches import match_detections
from train.scoring.predictor import Predictor

ROUND_STEP_FRACTIONS = (0.34, 0.33, 0.33)
# On a CPU, the step count shrinks above `FULL_STEPS_MAX_IMGSZ` to keep the training time constant.
DEFAULT_STEPS = 900
MIN_STEPS = 300
FULL_STEPS_MAX_IMGSZ = 448
DEGRADATION_PROBABILITY = 0.6
MIN_HARD_FRACTION = 0.1
CAMERA_EFFECTS_PROBABILITY = 0.3
# One segment in `HOLDOUT_PERIOD` is held out, to detect collapse and drift.
HOLDOUT_PERIOD = 10
HOLDOUT_SEGMENT_COUNT = 4
MIN_FRAMES_FOR_HOLDOUT = 20
# A round must retain this fraction of the best agreement so far. On a fixed camera, a student that surpasses
# the teacher agrees less with it. On diverse scenes the ratio rises to 1, since a drop means forgetting.
MIN_AGREEMENT_RATIO = 0.7
# For a new class the initial agreement is 0, which a collapsed model would match.
MIN_AGREEMENT = 0.01
# Footage is in-domain if the initial agreement, the regularization strength and the headroom all reach this.
IN_DOMAIN_THRESHOLD = 0.75
COLLAPSED_UNIQUE_SCORE_FRACTION = 0.1
# The teacher is unreliable on hard frames, so there a round must retain this fraction of the previous model's
# true positives against the round's own pseudo-labels.
MIN_HARD_RECALL_RATIO = 0.25
MAX_HARD_FRAMES = 48
TRUE_POSITIVE_MIN_SCORE = 0.1


class SelfTraining:
    """Runs the rounds, and rejects one whose model drifts from the teacher or loses its recall on the hard frames."""

    def __init__(self, student: Student, config: TrainConfig, photos: list[Sample]) -> None:
        self.student = student
        self.photos = photos
        frames = student.frames
        candidates = student.progress.teacher_candidates
        self.reliable = find_reliable_frames(candidates, frames.scenes)
        self.teacher_candidates = frames.refine_candidates(candidates, self.reliable)
        labelled = frames.build_samples(self.teacher_candidates)
        names = student.progress.names
        if not any(count_objects(labelled, names).values()):
            raise LowsightError(
                f"{student.progress.teacher} finds no {' or '.join(names)} in the footage. Add daytime footage, "
                "try other names or another --teacher, or label a few frames with `lowsight label`."
            )
        segment = np.arange(len(frames)) * HOLDOUT_PERIOD * HOLDOUT_SEGMENT_COUNT // len(frames)
        self.held_out = (segment % HOLDOUT_PERIOD == HOLDOUT_PERIOD - 1) & (len(frames) >= MIN_FRAMES_FOR_HOLDOUT)
        """A mask of the frames that are never trained on."""
        if not (self.reliable & ~self.held_out).any():
            self.held_out[:] = False
        has_object = np.array([not sample.ignored.all() for sample in labelled])
        choices = (has_object & self.reliable & self.held_out, has_object & self.reliable, has_object)
        scored_indices = np.flatnonzero(next(choice for choice in choices if choice.any()))
        self._predictor = Predictor(Dataset(names, [labelled[i] for i in scored_indices]), config.imgsz)
        self.config = config
        self.initial_agreement = self.compute_agreement(student.initial_network)
        statistics = DatasetStatistics(
            image_count=len(frames),
            class_count=len(names),
            scene_count=frames.scenes.count,
            headroom=float(np.quantile(frames.scenes.headroom, HEADROOM_QUANTILE)),
            is_pretrained=True,
            initial_map50=self.initial_agreement * float(self.reliable.mean()),
            has_new_class=True,  # A teacher may add classes, and no validation set could correct a low alpha.
        )
        self.statistics = statistics
        domain_similarity = min(self.initial_agreement, statistics.regularization_strength, statistics.headroom)
        has_defaults = config.augment == Augment() and config.tuned_share == "auto"
        self.is_in_domain = has_defaults and domain_similarity >= IN_DOMAIN_THRESHOLD
        """Whether to skip training: the initial model already matches the teacher on clear, diverse frames."""
        self.config = self._resolve_config(config)

    def run_rounds(self) -> None:
        """Train the remaining rounds. The result is the student's model."""
        student = self.student
        progress = student.progress
        config = self.config
        if self.is_in_domain:
            progress.candidates = self.teacher_candidates
            return
        steps = self._count_steps()
        for index in range(len(progress.rounds), len(ROUND_STEP_FRACTIONS)):
            if not all(record["accepted"] for record in progress.rounds):
                break
            if not progress.epochs_done:
                progress.candidates = self._relabel_frames() if index else self.teacher_candidates
            used = np.flatnonzero(self.get_training_mask(index))
            labelled = student.frames.build_samples(progress.candidates)
            samples = [labelled[i] for i in used]
            boxes = count_objects(samples, progress.names)
            counts = f"{format_count(len(used), 'model-labelled frame')} ({format_class_counts(boxes)})"
            log.info("Round %d/%d: %s", index + 1, len(ROUND_STEP_FRACTIONS), counts)
            step_count = math.ceil(steps * ROUND_STEP_FRACTIONS[index])
            try:
                model = student.train_round(config, step_count, samples, self.photos, config.rehearsal_share)
                model = interpolate_weights(student.initial_network.state_dict(), model, float(config.tuned_share))
                agreement = self.compute_agreement(model)
            except DivergedError:
                model = None
                agreement = 0.0
            is_accepted = agreement >= self._compute_min_agreement() and not self._has_lost_recall(model, labelled)
            if not is_accepted:
                log.warning("Round %d collapsed or drifted, so the previous model is kept.", index + 1)
            student.finish_round(model if is_accepted else None, frames=len(used), boxes=boxes, agreement=agreement)

    def get_training_mask(self, index: int) -> np.ndarray:
        """Return a mask of the frames that the round `index` trains on. Rounds count from 0."""
        return ~self.held_out & (self.reliable | bool(index))

    def compute_agreement(self, model: DetectionModel) -> float:
        """Compute the box-weighted mAP50 of `model` against the teacher's labels. It does not measure accuracy."""
        dataset = self._predictor.dataset
        detections = self._run_detection(self._predictor, model)
        # A collapsed model outputs a few constant scores, and some of its boxes match by chance.
        if all(len(np.unique(frame.scores)) <= COLLAPSED_UNIQUE_SCORE_FRACTION * len(frame) for frame in detections):
            return 0.0
        by_class = compute_average_precision(dataset.samples, detections, len(dataset.names)).ap50
        box_counts = list(count_objects(dataset.samples, dataset.names).values())
        return float(np.average(np.nan_to_num(by_class), weights=box_counts))

    def _has_lost_recall(self, model: DetectionModel, labelled: list[Sample]) -> bool:
        """Return True if `model` has lost most of the previous model's true positives on the hard frames."""
        hard = [labelled[i] for i in np.flatnonzero(~self.reliable) if not labelled[i].ignored.all()]
        samples = [hard[i] for i in get_evenly_spaced_indices(len(hard), MAX_HARD_FRAMES)]
        if not samples:
            return False
        predictor = Predictor(Dataset(self.student.progress.names, samples), self.config.imgsz)

        def count_true_positives(model: DetectionModel) -> int:
            matches = match_detections(samples, self._run_detection(predictor, model))
            return int((matches.is_true_positive & matches.get_threshold_mask(TRUE_POSITIVE_MIN_SCORE)).sum())

        previous_count = count_true_positives(self.student.copy_model())
        min_count = MIN_HARD_RECALL_RATIO * previous_count
        return previous_count >= FULL_WEIGHT_BOX_COUNT and count_true_positives(model) < min_count

    def _run_detection(self, predictor: Predictor, model: DetectionModel) -> list[Detections]:
        checkpoint = self.student.build_checkpoint(model, self.config)
        return predictor(prepare_for_detection(checkpoint, device=self.student.hardware.device))

    def _count_steps(self) -> float:
        config = self.config
        if config.epochs != "auto":
            return config.epochs * len(self.student.frames) / config.batch
        cost = max((config.imgsz / FULL_STEPS_MAX_IMGSZ) ** 2, 1) if self.student.hardware.device.type == "cpu" else 1
        return config.adaptation.steps or max(DEFAULT_STEPS / cost, MIN_STEPS)

    def _compute_min_agreement(self) -> float:
        best_agreement = max([record["agreement"] for record in self.student.progress.rounds], default=0.0)
        ratio = float(np.interp(self.statistics.scene_diversity, [0, 1], [MIN_AGREEMENT_RATIO, 1]))
        # Agreement is measured on reliable frames only, so it overrates the initial model if many frames are hard.
        ratio *= max(float(self.reliable.mean()), MIN_AGREEMENT_RATIO)
        return max(ratio * self.initial_agreement, MIN_AGREEMENT_RATIO * best_agreement, MIN_AGREEMENT)

    def _relabel_frames(self) -> list[Candidates]:
        student_candidates = self.student.predict_candidates(self.config, self.reliable)
        return list(map(fuse_candidates, student_candidates, self.teacher_candidates, self.reliable))

    def _resolve_config(self, config: TrainConfig) -> TrainConfig:
        update = {"camera_effects": CAMERA_EFFECTS_PROBABILITY} if config.augment.camera_effects is None else {}
        if config.augment.degrade == "auto" and (~self.reliable).mean() >= MIN_HARD_FRACTION:
            update["degrade"] = DEGRADATION_PROBABILITY
        config = config.model_copy(update={"augment": config.augment.model_copy(update=update)})
        # The rounds are measured in steps, unless `epochs` is explicit.
        return resolve_hyperparameters(config, self.statistics).model_copy(update={"epochs": config.epochs})
