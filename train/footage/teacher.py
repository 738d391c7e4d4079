"""Teacher models, which label footage with test-time augmentation: scaled, flipped and stretched views."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
import torch

from serve.base.console import log, show_progress
from serve.base.errors import LowsightError
from serve.detections import Detections
from serve.inference.detector import Detector
from serve.media.images import Pixels, read_image
from serve.media.video.burst_sampling import get_evenly_spaced_indices
from serve.model.class_names import format_spelling_hint, get_class_name_key, match_classes
from serve.model.letterbox import round_up_side
from serve.runtimes.loading import LoadedModel
from train.footage.candidates import Candidates, fuse_views
from train.footage.open_vocabulary import DEFAULT_TEACHER, OpenVocabularyDetector
from train.model.checkpoint import Checkpoint, load_checkpoint
from train.model.runtime import prepare_for_detection
from train.model.weights import BEST_FILE, find_weights, is_model_name

MIN_SCORE = 0.02
# Input sizes relative to the training size, for a pretrained model (as the side of an equal area) and a tuned one.
PRETRAINED_SCALES = (0.8, 1.125)
TUNED_SCALES = (1.0, 1.3)
# Recorders, datasets and steep cameras often distort the aspect ratio. A stretch must win by this margin.
STRETCHES = (1.7, 1 / 1.7)
STRETCH_MARGIN = 1.1
STRETCH_SEARCH_FRAMES = 16
# Without --class, a class is used if it reaches this score in this many of the frames searched.
CLASS_MIN_SCORE = 0.4
CLASS_MIN_FRAMES = 2
CLASS_SEARCH_FRAMES = 48
# An unknown name this similar to a known one gets a warning only: "carp" may be intended rather than "car".
MISSPELLING_SIMILARITY = 0.8


@dataclass(frozen=True)
class View:
    """One model with one test-time augmentation."""

    detect: Callable[[Pixels], Detections]
    class_ids: np.ndarray
    """The run's class id for each of the model's classes, or -1."""
    is_flipped: bool = False

    def __call__(self, rgb: Pixels) -> Detections:
        """Detect objects in `rgb`. Boxes are normalised to [0, 1], as are those of `detect`."""
        detections = self.detect(np.ascontiguousarray(rgb[:, ::-1]) if self.is_flipped else rgb)
        xyxy = np.abs(detections.xyxy[:, [2, 1, 0, 3]] - [1, 0, 1, 0]) if self.is_flipped else detections.xyxy
        class_ids = self.class_ids[detections.class_ids]
        return replace(detections, xyxy=xyxy, class_ids=class_ids)[class_ids >= 0]


@dataclass(frozen=True)
class Teacher:
    """An ensemble of views, whose scores are averaged."""

    name: str
    views: list[View]
    class_count: int

    def __call__(self, image: Path) -> Candidates:
        rgb = read_image(image)
        class_masks = [np.isin(range(self.class_count), view.class_ids) for view in self.views]
        return fuse_views([view(rgb) for view in self.views], np.sum(class_masks, axis=0))

    def label_images(self, images: Sequence[Path]) -> list[Candidates]:
        results = []
        with show_progress(f"Labelling with {self.name}", len(images)) as advance:
            for image in images:
                results.append(self(image))
                advance()
        return results


def build_teacher(
    teacher_name: str | None, model: Checkpoint | None, names: list[str], images: Sequence[Path], device: torch.device
) -> Teacher:
    """Build the teacher `teacher_name`, or else `model` plus the default teacher for the `names` that it lacks."""
    if teacher_name and not is_checkpoint_name(teacher_name):
        views = _build_open_vocabulary_views(teacher_name, names, range(len(names)), device)
        return Teacher(teacher_name, views, len(names))
    if teacher_name:
        model = load_checkpoint(find_weights(teacher_name))
    model_names = model.names if model else []
    unknown = sorted(set(range(len(names))) - set(_map_class_ids(names, model_names).tolist()))
    if teacher_name and unknown:
        problem = _describe_missing_class(teacher_name, names[unknown[0]], model_names)
        raise LowsightError(f"{problem} Leave out --teacher, or correct the name.")
    teacher_names = []
    views = []
    if unknown:
        log.info("The initial model has no class for %s.", ", ".join(names[i] for i in unknown))
        for name in (names[i] for i in unknown):
            if hint := format_spelling_hint(name, model_names, MISSPELLING_SIMILARITY):
                log.warning("%r is treated as a new class.%s If so, press Ctrl+C and correct it.", name, hint)
        teacher_names = [DEFAULT_TEACHER]
        views = _build_open_vocabulary_views(DEFAULT_TEACHER, names, unknown, device)
    if model and len(unknown) < len(names):
        teacher_names.insert(0, teacher_name or _format_teacher_name(model.architecture, model.tuning.recipe))
        if model.tuning.recipe:
            views += _build_tuned_views(model, names, device)
        else:
            views += _build_pretrained_views(model, names, images, device)
    return Teacher(" and ".join(teacher_names), views, len(names))


def build_student_teacher(model: Checkpoint, device: torch.device) -> Teacher:
    """Build a teacher from the student, to label its next round."""
    return Teacher("the adapted model", _build_tuned_views(model, model.names, device), len(model.names))


def build_exported_teacher(model: LoadedModel, names: list[str]) -> Teacher:
    """Build a teacher from an exported model. Its input size is fixed, so the views differ only by a flip."""
    model_names = model.card.names
    model_ids = match_classes(names, model_names)
    if None in model_ids:
        problem = _describe_missing_class("The model", names[model_ids.index(None)], model_names)
        raise LowsightError(f"{problem} Pass its run as --model, or leave out --model.")
    detect = _normalize_boxes(Detector(model, MIN_SCORE, quiet=True).detect)
    class_id_map = _map_class_ids(names, model_names)
    teacher_name = _format_teacher_name(model.card.provenance.architecture, model.card.provenance.recipe)
    return Teacher(teacher_name, [View(detect, class_id_map, flip) for flip in (False, True)], len(names))


def is_checkpoint_name(name: str) -> bool:
    """Return True if `name` is a YOLOv10 name, checkpoint or run, rather than a Hugging Face model."""
    return is_model_name(name) or name.endswith(".pt") or (Path(name) / BEST_FILE).is_file()


def infer_class_names(model: Checkpoint | LoadedModel, images: Sequence[Path], device: torch.device) -> list[str]:
    """Infer the classes when the user names none: all of a tuned model's, or those that a pretrained one detects."""
    model_names = model.card.names if isinstance(model, LoadedModel) else model.names
    if (model.card.provenance if isinstance(model, LoadedModel) else model.tuning).recipe:
        return model_names
    if isinstance(model, LoadedModel):
        views = build_exported_teacher(model, model_names).views
    else:
        views = _build_pretrained_views(model, model_names, images, device)
    teacher = Teacher("", views[:1], len(model_names))
    top_scores = [
        teacher(images[i]).class_scores.max(axis=0, initial=0)
        for i in get_evenly_spaced_indices(len(images), CLASS_SEARCH_FRAMES)
    ]
    frame_counts = (np.array(top_scores) >= CLASS_MIN_SCORE).sum(axis=0)
    names = [model_names[i] for i in np.flatnonzero(frame_counts >= min(CLASS_MIN_FRAMES, len(top_scores)))]
    if not names:
        raise LowsightError("The initial model detects nothing in the footage. Name each class with --class NAME.")
    log.info("No --class was given. The footage shows: %s", ", ".join(names))
    return names


def _format_teacher_name(architecture: str, recipe: str | None) -> str:
    return f"your tuned {architecture}" if recipe else architecture


def _describe_missing_class(model: str, name: str, model_names: list[str]) -> str:
    return f"{model} has no class {name!r}.{format_spelling_hint(name, model_names)}"


def _map_class_ids(names: list[str], model_names: list[str]) -> np.ndarray:
    class_id_map = np.full(len(model_names), -1)
    for class_id, model_id in enumerate(match_classes(names, model_names)):
        if model_id is None:
            continue
        # Of two names for one class, such as auto and car, the one that the model uses gets its boxes.
        is_same_spelling = get_class_name_key(names[class_id]) == get_class_name_key(model_names[model_id])
        if class_id_map[model_id] < 0 or is_same_spelling:
            class_id_map[model_id] = class_id
    return class_id_map


def _normalize_boxes(detect: Callable[[Pixels], Detections]) -> Callable[[Pixels], Detections]:
    def detect_normalized(rgb: Pixels) -> Detections:
        detections = detect(rgb)
        return replace(detections, xyxy=(detections.xyxy / np.tile(rgb.shape[1::-1], 2)).astype(np.float32))

    return detect_normalized


def _build_open_vocabulary_views(
    name: str, names: list[str], class_ids: Sequence[int], device: torch.device
) -> list[View]:
    detect = _normalize_boxes(OpenVocabularyDetector(name, [names[i] for i in class_ids], device))
    return [View(detect, np.array(class_ids))]  # A flipped view would double the time for no gain.


def _build_detector(model: Checkpoint, side: float, device: torch.device) -> Detector:
    loaded = prepare_for_detection(model, model.heads[-1], round_up_side(round(side)), device)
    return Detector(loaded, MIN_SCORE, quiet=True)


def _build_tuned_views(model: Checkpoint, names: list[str], device: torch.device) -> list[View]:
    detectors = [_build_detector(model, scale * model.tuning.imgsz, device) for scale in TUNED_SCALES]
    class_ids = _map_class_ids(names, model.names)
    return [View(_normalize_boxes(detector.detect), class_ids, i > 0) for i, detector in enumerate(detectors)]


def _build_pretrained_views(
    model: Checkpoint, names: list[str], images: Sequence[Path], device: torch.device
) -> list[View]:
    """Build two views, at the aspect ratio that gives the model its highest scores on `images`."""
    class_id_map = _map_class_ids(names, model.names)
    search_images = [images[i] for i in get_evenly_spaced_indices(len(images), STRETCH_SEARCH_FRAMES)]
    detectors: dict[int, Detector] = {}

    def build_view(scale: float, stretch: float, is_flipped: bool = False) -> View:
        def detect(rgb: Pixels) -> Detections:
            aspect = stretch * rgb.shape[1] / rgb.shape[0]
            side = 64 * round(scale * model.tuning.imgsz * math.sqrt(min(max(aspect, 1 / aspect), 4)) / 64)
            if side not in detectors:
                detectors[side] = _build_detector(model, side, device)
            size_wh = (side, math.ceil(side / aspect)) if aspect > 1 else (math.ceil(side * aspect), side)
            filter_ = cv2.INTER_AREA if size_wh[0] < rgb.shape[1] and size_wh[1] < rgb.shape[0] else cv2.INTER_LINEAR
            return _normalize_boxes(detectors[side].detect)(cv2.resize(rgb, size_wh, interpolation=filter_))

        return View(detect, class_id_map, is_flipped)

    def compute_confidence(stretch: float) -> float:
        teacher = Teacher("", [build_view(PRETRAINED_SCALES[0], stretch)], len(names))
        confidence = sum(np.square(teacher(image).scores).sum() for image in search_images)
        return confidence if stretch == 1 else confidence / STRETCH_MARGIN

    best = max((1.0, *STRETCHES), key=compute_confidence)
    return [build_view(scale, best, i > 0) for i, scale in enumerate(PRETRAINED_SCALES)]
