"""The dataset checks that `check` reports and that `train` runs first."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from serve.base.console import log
from serve.base.counts import format_count
from serve.model.class_names import get_class_name_key
from train.data.classes import merge_datasets
from train.data.correlation import find_leaks, find_related_groups
from train.data.dataset import Dataset, Problem, count_boxes
from train.data.grouping import group_by, group_indices
from train.data.image_statistics import ImageStatistics, scan_images
from train.data.pairs import find_pairs
from train.data.reading import read_dataset
from train.data.reencoded import drop_reencoded_negatives

MAX_LOGGED_PER_KIND = 3


@dataclass(frozen=True)
class Inspection:
    """A dataset and the results of its checks. The integers are indices into `dataset.samples`."""

    dataset: Dataset
    image_statistics: list[ImageStatistics]
    copies: list[list[int]]
    groups: list[list[int]]
    leaks: list[list[int]]
    pairs: list[list[int]]
    """The sets of images that show one instant in different modalities."""


def inspect(
    paths: Sequence[Path], label_format: str | None = None, renames: Mapping[str, str | None] | None = None
) -> Inspection:
    """Read and merge the datasets at `paths`, and find corrupt images, exact copies, correlated groups and leaks."""
    dataset, statistics = scan_images(_read_datasets(paths, label_format, renames or {}))
    dataset, statistics = drop_reencoded_negatives(dataset, statistics)
    samples = dataset.samples
    copies = [members for members in group_indices(sample.digest for sample in samples) if len(members) > 1]
    # A second export of the same images also has the same names and boxes, but is not another modality.
    pairs = [pair for pair in find_pairs(samples) if len({samples[index].digest for index in pair}) > 1]
    groups = find_related_groups(samples, statistics, copies, pairs)
    leaks = find_leaks(samples, groups, [*copies, *pairs])

    for original, *others in copies:
        message = f"is an exact copy of {samples[original].path.name}"
        dataset.problems.extend(Problem("exact_copy", str(samples[index].path), message) for index in others)
    for members in leaks:
        training = [samples[index].path for index in members if samples[index].split == "train"]
        held_out = [samples[index].path for index in members if samples[index].split in ("val", "test")]
        message = (
            f"shares a clip, view or instant with the training image {training[0].name} "
            f"({len(held_out)} held-out and {format_count(len(training), 'training image')}), which inflates the scores"
        )
        dataset.problems.append(Problem("leak", str(held_out[0]), message))
    dataset.problems.extend(_find_missing_classes(paths, dataset))
    return Inspection(dataset, statistics, copies, groups, leaks, pairs)


def _read_datasets(paths: Sequence[Path], label_format: str | None, renames: Mapping[str, str | None]) -> Dataset:
    """Merge the datasets at `paths`, and set the `source` and `unlabelled_classes` of each sample."""
    datasets = []
    for source, path in enumerate(paths):
        dataset = read_dataset(path, label_format)
        datasets.append(replace(dataset, samples=[replace(sample, source=source) for sample in dataset.samples]))
    merged = merge_datasets(datasets, renames)
    if len(datasets) == 1:
        return merged
    new_names = {get_class_name_key(old_name): new_name or "" for old_name, new_name in renames.items()}
    listed_keys = [
        {get_class_name_key(new_names.get(get_class_name_key(name), name)) for name in dataset.names}
        for dataset in datasets
    ]
    box_counts = count_boxes(merged.samples, merged.names)
    labelled_keys = {
        class_id: get_class_name_key(name) for class_id, name in enumerate(merged.names) if box_counts[name]
    }
    missing_ids = [tuple(i for i, key in labelled_keys.items() if key not in keys) for keys in listed_keys]
    samples = [replace(sample, unlabelled_classes=missing_ids[sample.source]) for sample in merged.samples]
    return replace(merged, samples=samples)


def _find_missing_classes(paths: Sequence[Path], merged: Dataset) -> Iterator[Problem]:
    """Yield a problem for each dataset in `paths` that lacks classes that another one labels."""
    for source, path in enumerate(paths):
        # A second export of the same images, with more classes, replaces the first.
        other_digests = {sample.digest for sample in merged.samples if sample.source != source}
        unique = [sample for sample in merged.samples if sample.source == source and sample.digest not in other_digests]
        if unique and unique[0].unlabelled_classes:
            names = " or ".join(merged.names[class_id] for class_id in unique[0].unlabelled_classes)
            message = (
                f"has no class {names}, which is therefore neither trained nor scored on its images. "
                "If they show no such object, add the name to its class list to use them as negatives"
            )
            yield Problem("class_not_labelled", str(path), message)


def log_problems(problems: list[Problem]) -> None:
    """Log a warning for each kind of problem, with the first `MAX_LOGGED_PER_KIND` of that kind."""
    for kind, group in group_by(problems, lambda problem: problem.kind).items():
        lines = [str(problem) for problem in group[:MAX_LOGGED_PER_KIND]]
        if len(group) > len(lines):
            lines.append(f"and {len(group) - len(lines)} more")
        log.warning("%s (%d)\n  %s", kind.replace("_", " "), len(group), "\n  ".join(lines))
