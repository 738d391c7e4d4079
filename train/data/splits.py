"""Assigning every image to the training, validation or test split."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import pairwise

from serve.base.counts import format_count
from serve.base.errors import LowsightError
from train.data.dataset import Dataset, Problem, Sample, count_objects
from train.data.hold_out import LONG_SEQUENCE_FRAMES, VALIDATION_RATIO, select_holdout
from train.data.inspection import Inspection
from train.data.model_labels import CONFIRMATION_HINT

# Above this ratio of unreadable labels, the format was probably misdetected.
MAX_UNREADABLE_RATIO = 0.5
# With fewer boxes, a class cannot be learned, and its AP is mostly noise.
MIN_BOXES_PER_CLASS = 5
# Of the images that are new to the initial weights, at most this ratio is held out.
MAX_HELD_OUT_RATIO = 0.5


def split_for_training(
    inspection: Inspection, trained_digests: Collection[str] = (), held_out_digests: Collection[str] = ()
) -> Dataset:
    """Assign every image a split, remove exact copies, and report the classes with too few boxes.

    The split does not depend on the training seed, so that runs on the same data are comparable.

    Args:
        trained_digests: the images that the initial weights were trained on, which are not held out if avoidable.
        held_out_digests: the images that an earlier run held out, which are held out again.
    """
    dataset = inspection.dataset
    samples = [_assign_model_labelled(sample, len(dataset.names)) for sample in dataset.samples]
    redundant = set()
    for members in inspection.copies:
        redundant.update(set(members) - {max(members, key=lambda i: _rank_copy(samples[i]))})

    # A user-defined split is kept, but if it has no validation images, some training images are held out.
    has_validation = any(sample.split == "val" for sample in samples)
    eligible_splits = (None,) if has_validation else (None, "train")
    eligible = {i for i, sample in enumerate(samples) if sample.split in eligible_splits and not sample.model_labelled}
    eligible -= redundant

    # A pair goes to one split: that of a member whose split is fixed, or else the one chosen for its first member.
    primary_index = list(range(len(samples)))
    for pair in inspection.pairs:
        members = [i for i in pair if i not in redundant]
        fixed_splits = [samples[i].split for i in members if i not in eligible]
        for i in eligible.intersection(members):
            if fixed_splits:
                samples[i] = replace(samples[i], split=samples[i].split or fixed_splits[0])
            else:
                primary_index[i] = members[0]
        eligible.difference_update(members if fixed_splits else members[1:])
    primary_groups = [[i for i in group if primary_index[i] == i] for group in inspection.groups]

    def select_from(indices: set[int], ratio: float) -> set[int]:
        groups = [[i for i in group if i in indices] for group in primary_groups]
        return select_holdout(samples, list(filter(None, groups)), ratio) if any(groups) else set()

    def find_primaries(digests: Collection[str]) -> set[int]:
        return {primary_index[i] for i, sample in enumerate(samples) if sample.digest in digests}

    def can_validate(indices: set[int]) -> bool:
        return has_validation or any(len(samples[i].xyxy) for i in indices)

    trained = find_primaries(trained_digests)
    unseen = eligible - trained
    held_out = unseen & find_primaries(held_out_digests)
    trained |= {i for i, sample in enumerate(samples) if sample.split == "train" and has_validation}
    candidates = unseen - held_out - _find_neighbours(trained, primary_groups)
    if not can_validate(held_out | candidates):
        candidates = unseen - held_out
    # If the candidates must supply the whole validation set, the ratio refers to all eligible images.
    scale = 1.0 if has_validation or held_out or not candidates else len(eligible) / len(candidates)
    held_out |= select_from(candidates, min(VALIDATION_RATIO * scale, MAX_HELD_OUT_RATIO))
    if held_out == set(primary_index) - redundant or not can_validate(held_out):
        held_out = select_from(eligible, VALIDATION_RATIO)
    held_out = {i for i, primary in enumerate(primary_index) if primary in held_out}
    samples = [
        replace(sample, split="val" if i in held_out else sample.split or "train", held_out=i in held_out)
        for i, sample in enumerate(samples)
        if i not in redundant
    ]
    return replace(dataset, samples=samples, problems=[*dataset.problems, *_find_rare_classes(samples, dataset.names)])


def get_trained_samples(samples: list[Sample]) -> list[Sample]:
    """Return the samples that a completed run has trained on: the training split and the automatic validation split."""
    return [sample for sample in samples if sample.split == "train" or sample.held_out]


def require_trainable(dataset: Dataset) -> None:
    """Raise LowsightError if most labels are unreadable, or if the training or validation split has no boxes."""
    unreadable = [problem for problem in dataset.problems if problem.kind == "unreadable_label"]
    box_count = sum(len(sample.xyxy) for sample in dataset.samples)
    if len(unreadable) > MAX_UNREADABLE_RATIO * (box_count + len(unreadable)):
        raise LowsightError(f"Most labels cannot be read. Correct them; `lowsight check` lists all.\n  {unreadable[0]}")
    if all(sample.model_labelled for sample in dataset.samples):
        raise LowsightError(
            f"All labels are model predictions. Correct some to use for validation. {CONFIRMATION_HINT}."
        )
    for title, samples in (("training", dataset.get_split("train")), ("validation", dataset.get_split("val"))):
        if not any(count_objects(samples, dataset.names).values()):
            image_count = format_count(len(samples), "image")
            raise LowsightError(f"The {title} split has {image_count} and no box. Add labelled images to it.")


def _assign_model_labelled(sample: Sample, class_count: int) -> Sample:
    """Put a model-labelled `sample` in the training split, and return any other unchanged."""
    if not sample.model_labelled:
        return sample
    # Low-confidence boxes are not written, so an empty label file may be a crowded frame. It is not a negative.
    unlabelled_classes = sample.unlabelled_classes if len(sample.xyxy) else tuple(range(class_count))
    return replace(sample, split="train", unlabelled_classes=unlabelled_classes)


def _find_neighbours(indices: set[int], groups: list[list[int]]) -> set[int]:
    """Return the indices that share a short group with one of `indices`, or are adjacent to one in a long sequence."""
    windows = [pair for group in groups if len(group) >= LONG_SEQUENCE_FRAMES for pair in pairwise(group)]
    clips = [group for group in groups if len(group) < LONG_SEQUENCE_FRAMES]
    return {i for members in (*windows, *clips) if not indices.isdisjoint(members) for i in members}


def _rank_copy(sample: Sample) -> tuple[bool, bool, int, int]:
    """Return a sort key for the exact copy to keep: one outside the training split, or else the best labelled."""
    return sample.split in ("val", "test"), not sample.model_labelled, len(sample.xyxy), -len(sample.unlabelled_classes)


def _find_rare_classes(samples: list[Sample], names: list[str]) -> Iterator[Problem]:
    training_counts = count_objects(get_trained_samples(samples), names)
    validation_counts = count_objects([sample for sample in samples if sample.split == "val"], names)
    for name in names:
        if training_counts[name] < MIN_BOXES_PER_CLASS:
            box_count = format_count(training_counts[name], "training box", "training boxes")
            message = f"has {box_count}, and needs at least {MIN_BOXES_PER_CLASS} to be learned. Label more of it"
            yield Problem("class_not_learnable", name, message)
        elif validation_counts[name] < MIN_BOXES_PER_CLASS:
            box_count = format_count(validation_counts[name], "validation box", "validation boxes")
            message = f"has {box_count}, and needs at least {MIN_BOXES_PER_CLASS} for a usable AP. Label more scenes"
            yield Problem("class_not_scorable", name, message)
