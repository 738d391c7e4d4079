"""`--keep`: rehearsal, which preserves classes of the initial model by training on its pseudo-labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from serve.base.console import log, show_progress
from serve.base.counts import format_count
from serve.base.errors import LowsightError
from serve.base.files import compute_sha256, walk_files
from serve.detections import pairwise_iou
from serve.inference.detector import Detector
from serve.media.images import UnreadableImageError, is_image, read_size_and_orientation
from serve.model.class_names import match_classes, select_classes
from train.data.archives import extract_zip
from train.data.dataset import Dataset, Sample, count_objects
from train.data.image_statistics import DIGEST_LENGTH
from train.data.splits import get_trained_samples
from train.model.checkpoint import Checkpoint
from train.model.runtime import prepare_for_detection
from train.model.weights import fetch_public_photos

# Detections become labels from the first score, and ignore regions from the second.
LABEL_MIN_SCORE = 0.35
IGNORE_MIN_SCORE = 0.12
# A kept class with at least this many boxes in the user's images needs no rehearsal photos.
SUFFICIENT_BOX_COUNT = 200
MIN_BOX_COUNT = 5
MAX_PHOTOS = 1000
SAME_OBJECT_IOU = 0.5


@dataclass(frozen=True)
class Rehearsal:
    """Model-labelled images, which are trained on and never scored."""

    frames: dict[Path, Sample]
    """The user's images by path, with pseudo-labels added for the kept classes that have no ground truth."""
    photos: list[Sample]


def append_kept_classes(names: list[str], keep: Sequence[str], initial_model: Checkpoint | str) -> list[str]:
    """Return `names`, followed by the classes in `keep` that it lacks."""
    if keep and isinstance(initial_model, str):
        raise LowsightError("--keep needs pretrained weights: random weights have no class to keep. Change --weights.")
    initial_names = [] if isinstance(initial_model, str) else initial_model.names
    present = set(match_classes(names, initial_names))
    kept_ids = _find_kept_class_ids(keep, initial_names)
    return [*names, *(initial_names[i] for i in kept_ids if i not in present)]


def _find_kept_class_ids(keep: Sequence[str], initial_names: list[str]) -> list[int]:
    try:
        return np.flatnonzero(select_classes(keep, initial_names)).tolist()
    except LowsightError as error:
        raise LowsightError(
            f"--keep takes classes of the initial weights. {error}\n"
            "To recover a class that an earlier run dropped, pass --weights that have it, such as yolov10n."
        ) from error


def prepare_rehearsal(
    dataset: Dataset,
    keep: Sequence[str],
    photos_directory: Path | None,
    initial_model: Checkpoint,
    device: torch.device,
) -> Rehearsal:
    """Pseudo-label the kept classes in `dataset`, and add photos if it has too few boxes of them."""
    names = dataset.names
    initial_class_ids = match_classes(dataset.names, initial_model.names)
    samples = get_trained_samples(dataset.samples)
    ground_truth_counts = count_objects(samples, names)
    # If two classes match one class of the initial model, the more frequent gets its detections.
    rarest_first = sorted(range(len(names)), key=lambda i: (ground_truth_counts[names[i]], -i))
    class_id_map = {initial_id: i for i in rarest_first if (initial_id := initial_class_ids[i]) is not None}
    kept = {class_id_map[initial_id]: initial_id for initial_id in _find_kept_class_ids(keep, initial_model.names)}
    loaded_model = prepare_for_detection(initial_model, initial_model.heads[-1], device=device)
    detector = Detector(loaded_model, IGNORE_MIN_SCORE, quiet=True)

    if unlabelled := [i for i in kept if not ground_truth_counts[names[i]]]:
        samples = _add_pseudo_labels(samples, detector, {kept[i]: i for i in unlabelled}, "Labelling kept classes")
    counts = count_objects(samples, names)
    scarce = [names[i] for i in kept if counts[names[i]] < SUFFICIENT_BOX_COUNT]
    rehearsal_photos: list[Sample] = []
    if photos_directory or scarce:
        rehearsal_photos = _exclude_dataset_images(dataset, _list_photos(photos_directory or fetch_public_photos()))
        # Label every class of the initial model, or its objects would be trained as background.
        rehearsal_photos = _add_pseudo_labels(rehearsal_photos, detector, class_id_map, "Labelling photos")
        if photos_directory:  # The user's photos may show the new classes, which the initial model cannot label.
            new_class_ids = [i for i, initial_id in enumerate(initial_class_ids) if initial_id is None]
            rehearsal_photos = [_ignore_classes(photo, new_class_ids) for photo in rehearsal_photos]
        counts = count_objects([*samples, *rehearsal_photos], names)
    if missing := [names[i] for i in kept if counts[names[i]] < MIN_BOX_COUNT]:
        raise LowsightError(
            f"--keep: the initial weights detect almost no {' or '.join(missing)} in your frames or the rehearsal "
            "photos, so it would be forgotten. Pass a directory of photos that show it as --rehearse."
        )
    summary = ", ".join(f"{names[i]} ({format_count(counts[names[i]], 'box', 'boxes')})" for i in kept)
    photos_note = f" and {format_count(len(rehearsal_photos), 'model-labelled photo')}" if rehearsal_photos else ""
    log.info("Keeping %s, from your frames%s", summary, photos_note)
    return Rehearsal({sample.path: sample for sample in samples}, rehearsal_photos)


def _list_photos(directory: Path) -> list[Sample]:
    directory = extract_zip(directory) if directory.suffix.lower() == ".zip" and directory.is_file() else directory
    paths = [path for path in walk_files(directory) if is_image(path)] if directory.is_dir() else []
    if not paths:
        raise LowsightError(f"--rehearse takes a directory of photos, but there is none in {directory}.")
    if len(paths) > MAX_PHOTOS:
        log.info("Rehearsing on %d of the %d photos in %s, evenly spaced", MAX_PHOTOS, len(paths), directory)
        paths = [paths[i * len(paths) // MAX_PHOTOS] for i in range(MAX_PHOTOS)]
    samples = []
    no_boxes = (np.zeros((0, 4), np.float32), np.zeros(0, np.int64), np.zeros(0, bool))
    for path in paths:
        try:
            samples.append(Sample(path, read_size_and_orientation(path)[0], *no_boxes))
        except UnreadableImageError as error:
            log.warning("%s It is skipped.", error)
    return samples


def _exclude_dataset_images(dataset: Dataset, photos: list[Sample]) -> list[Sample]:
    """Remove the `photos` that are in `dataset`: they have ground truth, and may be validation images."""
    digests = {sample.digest for sample in dataset.samples}
    others = [photo for photo in photos if compute_sha256(photo.path)[:DIGEST_LENGTH] not in digests]
    if len(others) < len(photos):
        log.info("%d of the rehearsal photos are in the dataset, and are used only there", len(photos) - len(others))
    return others


def _ignore_classes(photo: Sample, class_ids: list[int]) -> Sample:
    """Return `photo` with an ignore region over the whole image for each of `class_ids`."""
    full_image_xyxy = np.tile(np.array([0, 0, *photo.size_wh], np.float32), (len(class_ids), 1))
    return replace(
        photo,
        xyxy=np.vstack([photo.xyxy, full_image_xyxy]),
        class_ids=np.append(photo.class_ids, np.array(class_ids, np.int64)),
        ignored=np.append(photo.ignored, np.ones(len(class_ids), bool)),
    )


def _add_pseudo_labels(
    samples: list[Sample], detector: Detector, class_id_map: dict[int, int], description: str
) -> list[Sample]:
    """Add the boxes of `detector` to each sample. `class_id_map` maps its class ids to the run's."""
    table = np.array([class_id_map.get(initial_id, -1) for initial_id in range(len(detector.names))])
    results = []
    with show_progress(description, len(samples)) as advance:
        for sample in samples:
            advance()
            try:
                detections = detector(sample.path)
            except UnreadableImageError as error:
                log.warning("%s It is skipped.", error)
                continue
            # Ground truth takes precedence over an overlapping detection.
            is_new = pairwise_iou(detections.xyxy, sample.xyxy).max(axis=1, initial=0) < SAME_OBJECT_IOU
            detections = detections[is_new & (table[detections.class_ids] >= 0)]
            xyxy = np.vstack([sample.xyxy, detections.xyxy])
            class_ids = np.append(sample.class_ids, table[detections.class_ids])
            ignored = np.append(sample.ignored, detections.scores < LABEL_MIN_SCORE)
            results.append(replace(sample, xyxy=xyxy, class_ids=class_ids, ignored=ignored))
    return results
