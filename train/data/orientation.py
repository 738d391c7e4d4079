"""Boxes on images whose EXIF orientation flips them or rotates them by 180°.

Such an image has the same stored and displayed size, so its labels cannot show whether the labelling tool applied
the orientation. The dataset's images with a 90° orientation can.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from train.data.dataset import Problem, Sample
from train.data.geometry import TRANSPOSED_FLIPS, is_within_size

# For each EXIF orientation that keeps the size: whether it flips x and y.
_SAME_SIZE_FLIPS = {2: (True, False), 3: (True, True), 4: (False, True)}


class OrientationResolver:
    """Infers from one dataset's pixel boxes whether its labelling tool ignored EXIF orientation."""

    def __init__(self) -> None:
        self._exif_ignored_votes: set[bool] = set()
        self._orientation_by_image: dict[Path, int] = {}

    @property
    def is_exif_applied(self) -> bool:
        """Whether some boxes fit only the displayed image, and none fit only the stored image."""
        return self._exif_ignored_votes == {False}

    def observe_boxes(self, image: Path, xyxy: np.ndarray, size_wh: tuple[int, int], orientation: int) -> None:
        """Record the boxes as the label file gives them. `size_wh` is the displayed size."""
        if orientation in _SAME_SIZE_FLIPS and len(xyxy):
            self._orientation_by_image[image] = orientation
        elif orientation in TRANSPOSED_FLIPS:
            fits_stored = is_within_size(xyxy, size_wh[::-1])
            if fits_stored != is_within_size(xyxy, size_wh):
                self._exif_ignored_votes.add(fits_stored)

    def orient_sample(self, sample: Sample) -> Sample:
        """Return `sample` with its boxes in the displayed image."""
        if self._exif_ignored_votes != {True} or sample.path not in self._orientation_by_image:
            return sample
        corners = sample.xyxy.reshape(-1, 2, 2)
        flips_xy = _SAME_SIZE_FLIPS[self._orientation_by_image[sample.path]]
        corners = np.where(flips_xy, np.array(sample.size_wh, np.float32) - corners, corners)
        return replace(sample, xyxy=np.sort(corners, axis=1).reshape(-1, 4))

    def find_problems(self) -> Iterator[Problem]:
        """Report each flipped image, unless the tool is known to have applied the orientation."""
        if self.is_exif_applied:
            return
        action = "boxes used unchanged. If the labelling tool ignored EXIF, remove that tag"
        if self._exif_ignored_votes == {True}:
            action = "boxes transformed with the image, as the labels of other images ignore EXIF"
        for image, orientation in self._orientation_by_image.items():
            message = f"has EXIF orientation {orientation} (mirrored or rotated by 180°); {action}"
            yield Problem("exif_orientation", str(image), message)
