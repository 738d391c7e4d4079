"""The detections of one image, and box geometry."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from serve.base.errors import LowsightError

if TYPE_CHECKING:
    import pandas
    import supervision

    from serve.media.images import Pixels
    from serve.media.inputs import ImageInput

NO_TRACK_ID = -1
"""The track id of a detection that belongs to no track."""

Index = int | np.integer | slice | Sequence[int] | Sequence[bool] | np.ndarray


@dataclass(frozen=True)
class Detections:
    """The detections of one image, by descending score. Boxes are in pixels of the image as displayed.

    Index it with an integer, a slice, a list of integers or a boolean mask, as in `detections[detections.scores >
    0.5]`. Indexing and iteration both give `Detections`.
    """

    xyxy: NDArray[np.float32]
    scores: NDArray[np.float32]
    class_ids: NDArray[np.int64]
    labels: list[str]
    track_ids: NDArray[np.int64] | None = None
    """None without tracking. With it, -1 for a detection that belongs to no track."""
    truncated: bool = False
    """True if the image may contain more objects than the model's limit of 300."""
    reused: NDArray[np.bool_] | None = None
    """With `skip_still`, a mask of the detections that were copied from an earlier frame."""
    held: NDArray[np.bool_] | None = None
    """With `skip_still`, a mask of the copies that hysteresis keeps although their score is below the threshold."""

    @classmethod
    def empty(cls) -> "Detections":
        return cls(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int64), [])

    @classmethod
    def concatenate(cls, parts: Sequence["Detections"]) -> "Detections":
        """Concatenate one or more untracked results for the same image, in the given order."""
        reused = [np.zeros(len(part), bool) if part.reused is None else part.reused for part in parts]
        return cls(
            np.concatenate([part.xyxy for part in parts]),
            np.concatenate([part.scores for part in parts]),
            np.concatenate([part.class_ids for part in parts]),
            [label for part in parts for label in part.labels],
            truncated=any(part.truncated for part in parts),
            reused=np.concatenate(reused) if any(part.reused is not None for part in parts) else None,
        )

    def sort_by_score(self) -> "Detections":
        """Return a copy sorted by descending score."""
        return self[np.argsort(-self.scores, kind="stable")]

    def meets_thresholds(self, thresholds: NDArray[np.float32]) -> NDArray[np.bool_]:
        """Return a mask of the detections that are held or score at least `thresholds[class_id]`."""
        is_above_threshold = self.scores >= thresholds[self.class_ids]
        return is_above_threshold if self.held is None else is_above_threshold | self.held

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Index) -> "Detections":
        if isinstance(index, bool | np.bool_):  # NumPy would select every row or none.
            raise LowsightError(
                f"Expected a mask with one value for each detection, but got a single {index}. `labels` is a list, "
                'so select by name with: detections[[label == "person" for label in detections.labels]]'
            )
        rows = np.arange(len(self))[index].reshape(-1)
        return replace(
            self,
            xyxy=self.xyxy[rows],
            scores=self.scores[rows],
            class_ids=self.class_ids[rows],
            labels=[self.labels[row] for row in rows.tolist()],
            track_ids=None if self.track_ids is None else self.track_ids[rows],
            reused=None if self.reused is None else self.reused[rows],
            held=None if self.held is None else self.held[rows],
        )

    def __iter__(self) -> Iterator["Detections"]:
        return (self[row] for row in range(len(self)))

    def draw(self, picture: "ImageInput") -> "Pixels":
        """Return an RGB copy of `picture` with the boxes drawn. Accepts the same inputs as `Detector`."""
        from serve.media.drawing import draw_on_image
        from serve.media.inputs import load_rgb

        return draw_on_image(load_rgb(picture), self)

    def to_json(self) -> list[dict[str, Any]]:
        """Convert to the list of entries that detections.jsonl stores."""
        entries = [
            {"xyxy": [round(edge, 1) for edge in box], "score": round(score, 4), "label": label}
            for box, score, label in zip(self.xyxy.tolist(), self.scores.tolist(), self.labels, strict=True)
        ]
        if self.track_ids is None:
            return entries
        return [entry | {"track": track} for entry, track in zip(entries, self._get_track_ids(), strict=True)]

    def to_pandas(self) -> "pandas.DataFrame":
        """Convert to a table with the columns x1, y1, x2, y2, score, class_id, label and, with tracking, track."""
        try:
            import pandas
        except ModuleNotFoundError as error:
            raise LowsightError("to_pandas needs pandas. Run: pip install pandas") from error
        table = pandas.DataFrame(self.xyxy, columns=["x1", "y1", "x2", "y2"], copy=True)
        table = table.assign(score=self.scores, class_id=self.class_ids, label=self.labels)
        if self.track_ids is None:
            return table
        return table.assign(track=pandas.array(self._get_track_ids(), dtype="Int64"))

    def to_supervision(self) -> "supervision.Detections":
        """Convert for supervision's annotators and zones. The labels are in `data["class_name"]`."""
        try:
            import supervision
        except ModuleNotFoundError as error:
            raise LowsightError("to_supervision needs supervision. Run: pip install supervision") from error
        copied = self[:]
        return supervision.Detections(
            copied.xyxy,
            confidence=copied.scores,
            class_id=copied.class_ids,
            tracker_id=copied.track_ids,
            data={"class_name": np.array(copied.labels, str)},
        )

    def _get_track_ids(self) -> list[int | None]:
        assert self.track_ids is not None
        return [None if track == NO_TRACK_ID else track for track in self.track_ids.tolist()]


def compute_box_areas(xyxy: np.ndarray) -> np.ndarray:
    return (xyxy[..., 2] - xyxy[..., 0]) * (xyxy[..., 3] - xyxy[..., 1])


def compute_pairwise_intersection(first_xyxy: np.ndarray, second_xyxy: np.ndarray) -> np.ndarray:
    """Return the (N, M) intersection areas of N and M boxes."""
    first = first_xyxy.T[:, :, None]
    second = second_xyxy.T[:, None, :]
    width = np.minimum(first[2], second[2]) - np.maximum(first[0], second[0])
    height = np.minimum(first[3], second[3]) - np.maximum(first[1], second[1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def pairwise_iou(first_xyxy: np.ndarray, second_xyxy: np.ndarray) -> np.ndarray:
    """Return the (N, M) intersection over union of N and M boxes."""
    intersection = compute_pairwise_intersection(first_xyxy, second_xyxy)
    union = compute_box_areas(first_xyxy)[:, None] + compute_box_areas(second_xyxy) - intersection
    return intersection / np.maximum(union, 1e-9)


def compute_same_class_iou(first: Detections, second: Detections) -> np.ndarray:
    """Return `pairwise_iou`, with 0 for each pair of different classes."""
    return pairwise_iou(first.xyxy, second.xyxy) * (first.class_ids[:, None] == second.class_ids)
