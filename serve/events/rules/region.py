"""The stored appearance of one object's box, and its comparison with later frames under other lighting."""

import base64
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from serve.detections import compute_box_areas, compute_pairwise_intersection, pairwise_iou
from serve.events.tracked_object import ObjectHistory
from serve.media.background import BackgroundModel, blur_grid, crop_grid, resample_grid

# A box is resampled to about this many cells. The margin around it shows how the lighting has changed.
BOX_CELLS = 400
MARGIN_CELLS = 4
TIME_CONSTANT_SECONDS = 10
HIGH_PASS_CELLS = 5
WINDOW_CELLS = 3
# A cell is informative if its local contrast exceeds both of these.
MIN_CONTRAST_LEVELS = 1.5
MIN_SIGNAL_TO_NOISE = 2
# A match suppresses an alert, so it needs more informative cells than a mismatch does.
MIN_MATCH_FRACTION = 0.3
MIN_INFORMATIVE_FRACTION = 0.15
MIN_INFORMATIVE_CELLS = 12
# From this IoU with the region, the box is evidence too, so its occluded cells do not count against a match.
SAME_BOX_IOU = 0.7
SATURATION_LEVEL = 250
MATCH_SIMILARITY = 0.75
# Between this and `MATCH_SIMILARITY`, an earlier decision stands.
MISMATCH_SIMILARITY = 0.65


class LumaFrame:
    """A frame's luma grid, with the standard deviation of its noise."""

    def __init__(self, luma: np.ndarray, time: float) -> None:
        self.luma = luma.astype(np.float32)
        self.time = time
        # Donoho's estimator: the median absolute diagonal Haar coefficient.
        diagonal = np.diff(np.diff(self.luma, axis=0)[::4], axis=1)[:, ::4] / 2
        self.noise = float(np.median(np.abs(diagonal))) / 0.6745 if diagonal.size else 0.0


@dataclass(eq=False)
class StationaryRegion:
    """An object's appearance at one position. `box` and `bounds`, which adds the margin, are normalised xyxy."""

    box: np.ndarray
    bounds: np.ndarray
    model: BackgroundModel
    history: ObjectHistory
    compared_at: float = field(default=-math.inf, init=False)

    @classmethod
    def from_frame(cls, frame: LumaFrame, box: np.ndarray, history: ObjectHistory) -> "StationaryRegion":
        """Store the pixels under `box`."""
        size_wh = np.array(frame.luma.shape[::-1])
        cell_wh = math.sqrt(max(float(compute_box_areas(box)) * size_wh.prod() / BOX_CELLS, 1)) / size_wh
        box = box.clip(0, 1)
        bounds = (box + MARGIN_CELLS * np.hstack([-cell_wh, cell_wh])).clip(0, 1)
        columns, rows = np.ceil((bounds[2:] - bounds[:2]) / cell_wh).astype(int).tolist()
        model = BackgroundModel(resample_grid(frame.luma, (rows, columns), bounds), TIME_CONSTANT_SECONDS)
        return cls(box, bounds, model, history)

    @classmethod
    def from_json(cls, state: dict[str, Any]) -> "StationaryRegion":
        """Restore a region from the result of `to_json`."""
        luma = np.frombuffer(base64.b64decode(state["luma"]), np.uint8).reshape(state["shape"])
        model = BackgroundModel(luma, TIME_CONSTANT_SECONDS)
        return cls(np.array(state["box"]), np.array(state["bounds"]), model, ObjectHistory(set(state["rules"])))

    def to_json(self) -> dict[str, Any]:
        """Return the state that outlives a restart."""
        return {
            "box": self.box.tolist(),
            "bounds": self.bounds.tolist(),
            "shape": self.model.luma.shape,
            "luma": base64.b64encode(self.model.luma.round().astype(np.uint8).tobytes()).decode(),
            "rules": sorted(self.history.alerted_rules),
        }

    def compute_coverage(self, box: np.ndarray) -> float:
        """Return the fraction of `box` that lies inside the region."""
        return float(compute_pairwise_intersection(self.box[None], box[None])[0, 0] / max(compute_box_areas(box), 1e-9))

    def compare(
        self, frame: LumaFrame, box: np.ndarray, occluders: Iterable[np.ndarray] = (), moving: np.ndarray | None = None
    ) -> float:
        """Return the similarity under `box`: 1 if identical, about 0 if unrelated, and NaN with too little contrast.

        A match updates the model.

        Args:
            occluders: boxes whose pixels are left out.
            moving: a mask over the frame, of any resolution, of further pixels to leave out.
        """
        shape = self.model.luma.shape
        patch = resample_grid(frame.luma, shape, self.bounds)
        is_occluded = np.zeros(shape, bool) if moving is None else resample_grid(moving, shape, self.bounds) > 0
        for occluder in occluders:
            self._crop(is_occluded, occluder)[:] = True
        cell_side = math.sqrt(float(compute_box_areas(self.bounds)) * frame.luma.size / patch.size)
        similarity, is_informative = self._compute_similarity(patch, frame.noise / max(cell_side, 1))
        is_visible = blur_grid(is_occluded, WINDOW_CELLS, WINDOW_CELLS) == 0
        is_informative &= is_visible
        intersection = np.hstack([np.maximum(box[:2], self.box[:2]), np.minimum(box[2:], self.box[2:])])
        inside = self._crop(similarity, intersection)
        informative = inside[self._crop(is_informative, intersection)]
        elapsed_seconds = float(np.clip(frame.time - self.compared_at, 0, TIME_CONSTANT_SECONDS))
        self.compared_at = frame.time
        if informative.size < max(MIN_INFORMATIVE_CELLS, MIN_INFORMATIVE_FRACTION * inside.size):
            return math.nan
        if informative.mean() < MATCH_SIMILARITY:
            return float(informative.mean())
        is_same_box = pairwise_iou(self.box[None], box[None])[0, 0] >= SAME_BOX_IOU
        cell_count = self._crop(is_visible, intersection).sum() if is_same_box else inside.size
        if informative.size < MIN_MATCH_FRACTION * cell_count:
            return math.nan
        # Only gradual lighting changes are learned. Blending in a sudden one would create false edges.
        if (self.model.compute_change(patch) <= 1).all():
            self.model.update(patch, elapsed_seconds)
        return float(informative.mean())

    def translate(self, box: np.ndarray) -> "StationaryRegion":
        """Return a copy that is centred on `box`, as far as the frame's edges allow."""
        shift = (box - self.box).reshape(2, 2).mean(axis=0).clip(-self.bounds[:2], 1 - self.bounds[2:])
        offset = np.tile(shift, 2)
        return replace(self, box=self.box + offset, bounds=(self.bounds + offset).clip(0, 1))

    def _crop(self, grid: np.ndarray, box: np.ndarray) -> np.ndarray:
        return crop_grid(grid, ((box.reshape(2, 2) - self.bounds[:2]) / (self.bounds[2:] - self.bounds[:2])).ravel())

    def _compute_similarity(self, patch: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
        """Return SSIM's contrast-structure term for each cell, and which cells have the contrast to be informative."""
        reference = self.model.luma
        reference_mean = blur_grid(reference, HIGH_PASS_CELLS, HIGH_PASS_CELLS)
        patch_mean = blur_grid(patch, HIGH_PASS_CELLS, HIGH_PASS_CELLS)
        # Lighting changes the margin too, whereas an object that leaves changes only the box.
        gain = (patch_mean + 1) / (reference_mean + 1)
        gain = gain.clip(*np.percentile(np.hstack([gain[0], gain[-1], gain[:, 0], gain[:, -1]]), (10, 90)))
        # The brighter of the two is scaled down, so that noise is not amplified.
        reference_detail = (reference - reference_mean) * np.minimum(gain, 1)
        patch_detail = (patch - patch_mean) / np.maximum(gain, 1)
        variances = [blur_grid(detail**2, WINDOW_CELLS, WINDOW_CELLS) for detail in (reference_detail, patch_detail)]
        covariance = blur_grid(reference_detail * patch_detail, WINDOW_CELLS, WINDOW_CELLS)
        is_informative = np.maximum(*variances) > max(MIN_CONTRAST_LEVELS, MIN_SIGNAL_TO_NOISE * noise) ** 2
        is_informative &= np.where(gain > 1, patch_mean, reference_mean) < SATURATION_LEVEL
        return 2 * covariance / np.maximum(np.add(*variances), 1e-6), is_informative
