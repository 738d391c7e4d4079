"""The in-memory representation of a labelled dataset, independent of its format."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
ANY_CLASS = -1
"""The class id of an ignore region (DontCare), which applies to all classes."""
FULL_WEIGHT_BOX_COUNT = 20
"""A class has weight min(1, box count / this) in weighted metrics and in split balancing."""


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """An image and its boxes, in pixels after EXIF rotation. `ignored` boxes are neither trained on nor scored."""

    path: Path
    size_wh: tuple[int, int]
    xyxy: NDArray[np.float32]
    class_ids: NDArray[np.int64]
    ignored: NDArray[np.bool_]
    split: Split | None = None
    coco_id: int | None = None
    digest: str = ""
    """A prefix of the file's SHA-256, set by `inspect`."""
    source: int = 0
    """The index of its dataset, if several were merged."""
    held_out: bool = False
    """The image is in the automatic validation split, not a user-defined one, so the final model may train on it."""
    model_labelled: bool = False
    """The boxes are uncorrected model predictions: usable for training, never for evaluation."""
    unlabelled_classes: tuple[int, ...] = ()
    """Ids of the classes that the image may show without a label. They are excluded from the loss and the metrics."""


@dataclass(frozen=True, slots=True)
class Problem:
    """A dataset warning. `message` continues a sentence that starts with `file`, and states the action taken."""

    kind: str
    file: str
    message: str
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}" if self.line else f"{self.file}: {self.message}"


@dataclass(frozen=True)
class Dataset:
    """Labelled images and their class names, with the problems found while reading them."""

    names: list[str]
    samples: list[Sample]
    problems: list[Problem] = field(default_factory=list)
    format: str = ""
    coco_ids: dict[str, int] = field(default_factory=dict)
    """The category ids of a COCO file, so that predictions can be written in its numbering."""

    def get_split(self, split: Split | None) -> list[Sample]:
        """Return the samples of `split`. None selects those without a split."""
        return [sample for sample in self.samples if sample.split == split]


def count_boxes(samples: list[Sample], names: list[str]) -> dict[str, int]:
    """Count the boxes of each class, including ignored ones."""
    counts = Counter(class_id for sample in samples for class_id in sample.class_ids.tolist())
    return {name: counts[class_id] for class_id, name in enumerate(names)}


def count_objects(samples: list[Sample], names: list[str]) -> dict[str, int]:
    """Count the boxes of each class, excluding ignored ones."""
    counts = Counter(class_id for sample in samples for class_id in sample.class_ids[~sample.ignored].tolist())
    return {name: counts[class_id] for class_id, name in enumerate(names)}
