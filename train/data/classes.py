"""Assigning class ids, renaming and dropping classes, and merging datasets by class name."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from serve.base.errors import LowsightError
from serve.model.class_names import get_class_name_key, normalize_class_name
from train.data.dataset import ANY_CLASS, Dataset, Problem, Sample
from train.data.grouping import group_by
from train.data.model_labels import CVAT_TAG

MAX_CLASSES = 2_000
EMPTY_IMAGE_LABELS = ("background", "empty", "blank")
"""Image-level labels that mean "no object". Each is a class only if a box has it."""
# The names of ignore regions in KITTI, LabelMe, Caltech and VisDrone.
_IGNORE_REGION_NAMES = ("dontcare", "__ignore__", "ignore", "ignoredregion", "ignoredregions")
_MARKER_NAMES = (*EMPTY_IMAGE_LABELS, CVAT_TAG)  # CVAT lists its tags among the classes.
_DROPPED_ID = -2


class ClassRegistry:
    """Assigns provisional class ids while a dataset is read, and resolves the final names and ids afterwards."""

    def __init__(self) -> None:
        self.coco_ids: dict[str, int] = {}
        self._ids: dict[str, int] = {}
        self._ids_by_raw_name: dict[str, int] = {}
        self._is_declared = False

    def declare_names(self, names: Iterable[str]) -> None:
        """Set the class order, for a format that has a class list. Otherwise classes are sorted by name."""
        for name in names:
            self._is_declared = True
            self.register_name(name)

    def register_name(self, raw_name: str) -> int:
        """Return the provisional id of a class, or `ANY_CLASS` for an ignore region."""
        if raw_name not in self._ids_by_raw_name:
            name = normalize_class_name(raw_name)
            is_region = get_class_name_key(name) in _IGNORE_REGION_NAMES
            self._ids_by_raw_name[raw_name] = ANY_CLASS if is_region else self._ids.setdefault(name, len(self._ids))
            if len(self._ids) > MAX_CLASSES:
                raise LowsightError(f"The dataset has more than the limit of {MAX_CLASSES:,} classes.")
        return self._ids_by_raw_name[raw_name]

    def get_name_keys(self) -> set[str]:
        """Return the `get_class_name_key` of every registered class, excluding CVAT's marker tag."""
        return {get_class_name_key(name) for name in self._ids if name != CVAT_TAG}

    def resolve_names(self, used_ids: Container[int]) -> tuple[list[str], list[int | None], list[str]]:
        """Return the final class names, the final id for each provisional id (None if dropped), and warnings."""
        markers = {name for name in self._ids if name.strip("_").lower() in _MARKER_NAMES}
        names = [name for name, class_id in self._ids.items() if class_id in used_ids or name not in markers]
        groups = [[name] for name in names]
        if not self._is_declared:
            # Without a class list, "Car" beside "car" is a typing error. In a class list it is deliberate.
            names.sort(key=lambda name: name.zfill(9) if name.isdigit() else name)
            groups = list(group_by(names, get_class_name_key).values())
        new_ids = {name: new_id for new_id, group in enumerate(groups) for name in group}
        hint = "they are read as one. If they differ, rename one"
        warnings = [f"spells a class as {spellings}; {hint}" for spellings in _format_spellings(groups)]
        return [group[0] for group in groups], [new_ids.get(name) for name in self._ids], warnings


def merge_datasets(datasets: Sequence[Dataset], renames: Mapping[str, str | None]) -> Dataset:
    """Merge `datasets` by class name. `renames` maps a class to its new name, or to None to drop its boxes.

    Names with the same `get_class_name_key` are one class, spelled as it first appears, unless one dataset lists both.
    """
    key_counts = (Counter(map(get_class_name_key, dataset.names)) for dataset in datasets)
    ambiguous_keys = {key for counts in key_counts for key, count in counts.items() if count > 1}

    def get_class_key(name: str) -> str:
        return normalize_class_name(name) if get_class_name_key(name) in ambiguous_keys else get_class_name_key(name)

    old_names = list(dict.fromkeys(name for dataset in datasets for name in dataset.names))
    old_keys = set(map(get_class_key, old_names))
    for name in renames:
        if get_class_key(name) not in old_keys:
            matches = " or ".join(other for other in old_names if get_class_name_key(other) == get_class_name_key(name))
            reason = f"which could be {matches}" if matches else f"but the data has only {', '.join(old_names)}"
            raise LowsightError(f"The config's classes section names {name}, {reason}. Use the exact class name.")

    new_names = {get_class_key(old_name): new_name for old_name, new_name in renames.items()}
    class_ids: dict[str, int] = {}
    names: list[str] = []
    samples: dict[object, Sample] = {}
    for dataset in datasets:
        new_ids = []
        for old_name in dataset.names:
            new_name = new_names.get(get_class_key(old_name), old_name)
            if new_name is not None and class_ids.setdefault(get_class_key(new_name), len(names)) == len(names):
                names.append(normalize_class_name(new_name))
            new_ids.append(None if new_name is None else class_ids[get_class_key(new_name)])
        samples |= {sample.path: sample for sample in remap_classes(dataset.samples, new_ids)}
    problems = [problem for dataset in datasets for problem in dataset.problems]
    for spellings in _format_spellings(group_by(names, get_class_name_key).values()):
        message = f"{spellings} are separate classes. If they are one, merge them in the config's classes section"
        problems.append(Problem("class_names", "classes", message))
    label_format = "+".join(dict.fromkeys(dataset.format for dataset in datasets))
    coco_ids = datasets[0].coco_ids if len(datasets) == 1 else {}
    return Dataset(names, list(samples.values()), list(dict.fromkeys(problems)), label_format, coco_ids)


def remap_classes(samples: list[Sample], new_ids: Sequence[int | None]) -> list[Sample]:
    """Replace each class id `i` with `new_ids[i]`, and drop its boxes if that is None."""
    if list(new_ids) == list(range(len(new_ids))):
        return samples
    # ANY_CLASS is -1, so it indexes the last entry.
    lookup = np.array([*(_DROPPED_ID if new_id is None else new_id for new_id in new_ids), ANY_CLASS], np.int64)
    old_ids_by_new = group_by(range(len(new_ids)), new_ids.__getitem__)
    # A merged class is unlabelled in an image only if all its original classes are.
    unlabelled = {
        old_ids: tuple(new for new, parts in old_ids_by_new.items() if new is not None and set(parts) <= set(old_ids))
        for old_ids in {sample.unlabelled_classes for sample in samples}
    }
    remapped = []
    for sample in samples:
        class_ids = lookup[sample.class_ids]
        kept = class_ids != _DROPPED_ID
        boxes = {"xyxy": sample.xyxy[kept], "class_ids": class_ids[kept], "ignored": sample.ignored[kept]}
        remapped.append(replace(sample, unlabelled_classes=unlabelled[sample.unlabelled_classes], **boxes))
    return remapped


def _format_spellings(groups: Iterable[list[str]]) -> list[str]:
    return [" and ".join(map(repr, group)) for group in groups if len(group) > 1]
