"""Active learning: selecting the most informative frames to label."""

from collections.abc import Sequence

import numpy as np

from train.data.dataset import Sample

# The value of an uncertain box or of unlabelled motion, relative to the first box of a new class.
UNCERTAINTY_WEIGHT = 0.15


def select_frames(labelled: Sequence[Sample], descriptors: np.ndarray, class_count: int, count: int) -> list[int]:
    """Select one frame from each of `count` equal segments, so that every time and camera is covered.

    Within a segment, prefer under-represented classes, uncertain boxes, and distance from the selected frames.
    """
    boxes = np.array([np.bincount(sample.class_ids[~sample.ignored], minlength=class_count) for sample in labelled])
    uncertainty = np.sqrt([sample.ignored.sum() for sample in labelled])
    selected: list[int] = []
    for segment in np.array_split(np.arange(len(labelled)), min(count, len(labelled))):
        class_counts = boxes[selected].sum(axis=0) + count * boxes.mean(axis=0) / 2
        class_gain = (np.sqrt(class_counts + boxes[segment]) - np.sqrt(class_counts)).sum(axis=1)
        utility = class_gain + UNCERTAINTY_WEIGHT * uncertainty[segment]
        novelty = np.ones(len(segment))
        if selected:
            novelty = np.min([np.linalg.norm(descriptors[segment] - descriptors[i], axis=1) for i in selected], axis=0)
        selected.append(int(segment[np.argmax((utility + UNCERTAINTY_WEIGHT) * novelty)]))
    return selected
