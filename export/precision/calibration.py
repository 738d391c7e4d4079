"""Calibration frames for INT8, and disjoint test frames for validating a reduced precision."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np

from export.checks.agreement import MIN_DETECTIONS
from export.frames import LetterboxedFrame, sample_evenly, sample_frames
from export.precision.views import create_views
from serve.detections import Detections
from serve.media.images import Pixels
from serve.model.letterbox import InputSize
from serve.runtimes.loading import LoadedModel

CALIBRATION_FRAMES = 64
CANDIDATE_FRAMES = 192
MAX_TEST_FRAMES = 400
# For each degradation, the number of copies to calibrate on and to test on.
CALIBRATION_COPIES = 10
TEST_COPIES = 32
# Confident detections per size class in the calibration views of the frames, and again in those of the photos.
CALIBRATION_DETECTIONS = 12
# Footage is split into this many consecutive segments, because neighbouring frames are near-duplicates.
SEGMENT_COUNT = 4
ORIGINAL = "original"
RESCALED = "rescaled"
PHOTO = "photo"
# The mean grey level, out of 255, of a night camera without an illuminator.
DARK_LEVEL_RANGE = (2, 10)

Degradation = Callable[[Pixels, int], Pixels]
"""Takes an image and a seed, and returns a copy with simulated conditions, such as night or fog."""


def underexpose(image: Pixels, seed: int) -> Pixels:
    """Darken `image` to a few grey levels, where INT8's rounding error is largest."""
    level = np.random.default_rng(seed).uniform(*DARK_LEVEL_RANGE)
    return np.rint(image * np.float32(level / max(image.mean(), level))).astype(np.uint8)


@dataclass(frozen=True)
class GroundTruth:
    """The labels of the test frames, as a function that scores detections against them."""

    compute_map50: Callable[[list[Detections]], float]
    trained_frame_count: int = 0
    """The number of test frames that the model was trained on."""


@dataclass(frozen=True)
class CalibrationData:
    """Calibration and test frames. Both get degraded copies, since a deployed camera also sees night and fog."""

    calibration: list[LetterboxedFrame]
    test: list[LetterboxedFrame]
    degradations: Mapping[str, Degradation] = field(default_factory=dict)
    ground_truth: GroundTruth | None = None
    calibration_photos: Sequence[LetterboxedFrame] = ()
    test_photos: Sequence[LetterboxedFrame] = ()
    """General photos, whose close, well-lit objects cause larger activations than most footage does."""

    @classmethod
    def from_footage(cls, source: Path, size: InputSize, degradations: Mapping[str, Degradation]) -> "CalibrationData":
        """Assign consecutive segments of the footage to testing and calibration alternately."""
        frames = sample_frames(source, size, CANDIDATE_FRAMES)
        segments = np.array_split(np.arange(len(frames)), SEGMENT_COUNT)
        test = [frames[index] for index in np.concatenate(segments[0::2])]
        calibration = [frames[index] for index in np.concatenate(segments[1::2])]
        return cls(calibration, test, degradations)

    def create_calibration_inputs(self, fp32: LoadedModel) -> list[Pixels]:
        """Return network inputs: originals from the darkest to the brightest, degraded copies, photos, and views."""
        by_brightness = sorted(self.calibration, key=lambda frame: frame.image[::4, ::4].mean())
        copies = list(chain(*self._create_degraded_copies(by_brightness, CALIBRATION_COPIES).values()))
        originals = sample_evenly(by_brightness, CALIBRATION_FRAMES - len(copies))
        views = [
            view
            for sources in (originals, self.calibration_photos)
            for view in create_views(fp32, sources, CALIBRATION_DETECTIONS)
        ]
        return [frame.pixels for frame in (*originals, *copies, *self.calibration_photos, *views)]

    def create_test_sets(self, fp32: LoadedModel) -> dict[str, list[LetterboxedFrame]]:
        """Return the test frames, their degraded copies, their views and the photos' views, by condition."""
        test_sets = {
            ORIGINAL: self.test,
            **self._create_degraded_copies(self.test, TEST_COPIES),
            RESCALED: create_views(fp32, sample_evenly(self.test, CALIBRATION_FRAMES), MIN_DETECTIONS),
            PHOTO: create_views(fp32, self.test_photos, MIN_DETECTIONS),
        }
        return {name: frames for name, frames in test_sets.items() if frames}

    def _create_degraded_copies(self, frames: list[LetterboxedFrame], count: int) -> dict[str, list[LetterboxedFrame]]:
        copies: dict[str, list[LetterboxedFrame]] = {name: [] for name in self.degradations}
        for name, degrade in self.degradations.items():
            for seed, frame in enumerate(sample_evenly(frames, count)):
                image = degrade(np.ascontiguousarray(frame.image), seed)
                copies[name].append(frame._replace(pixels=frame.letterbox.apply(image)))
        return copies
