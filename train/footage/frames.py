"""The frames sampled from a run's footage, and their pseudo-labels."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from serve.base.files import compute_sha256, write_json
from serve.media.images import is_image
from train.data.dataset import Sample
from train.data.image_statistics import DIGEST_LENGTH
from train.footage.candidates import Candidates, smooth_over_time
from train.footage.pseudo_labels import build_pseudo_labels, calibrate_scores
from train.footage.sampling import FootageFrame
from train.footage.scenes import Scenes

FRAMES_FILE = "frames.json"
IMAGES_DIRECTORY = "images"
MAX_SECONDS_APART = 0.6
# Adjacent image files count as video if their distance is below this fraction of the median to their neighbours.
MAX_CONSECUTIVE_DISTANCE_RATIO = 0.85


class SampledFrames:
    """The sampled frames in `directory`, with their scene and temporal relations."""

    def __init__(self, frames: list[FootageFrame], directory: Path) -> None:
        self.frames = frames
        self.directory = directory
        self.samples = [frame.to_sample(directory / IMAGES_DIRECTORY) for frame in frames]
        self.paths = [sample.path for sample in self.samples]
        self.scenes = Scenes(self.paths)
        self.is_consecutive = [False, *(self._is_successor(*pair) for pair in pairwise(range(len(frames))))]
        """For each frame, whether it closely follows the previous one."""

    def __len__(self) -> int:
        return len(self.frames)

    @classmethod
    def load(cls, directory: Path) -> "SampledFrames | None":
        """Load the frames in `directory`, or return None if sampling has not finished."""
        if not (directory / FRAMES_FILE).exists():
            return None
        return cls(TypeAdapter(list[FootageFrame]).validate_json((directory / FRAMES_FILE).read_bytes()), directory)

    def save(self) -> None:
        """Write the origin of each frame to frames.json."""
        write_json(self.directory / FRAMES_FILE, [frame.model_dump(mode="json") for frame in self.frames])

    def compute_digests(self, indices: Iterable[int]) -> set[str]:
        """Compute the digests of the frames at `indices` and of their source images, which scoring excludes."""
        pairs = ((self.paths[i], self.frames[i]) for i in indices)
        files = {file for path, frame in pairs for file in (path, Path(frame.origin)) if is_image(file)}
        return {compute_sha256(file)[:DIGEST_LENGTH] for file in files if file.is_file()}

    def refine_candidates(self, candidates: Sequence[Candidates], groups: np.ndarray) -> list[Candidates]:
        """Smooth `candidates` over adjacent frames, and calibrate them within each of `groups`."""
        return calibrate_scores(smooth_over_time(candidates, self.is_consecutive), groups)

    def build_samples(self, frame_candidates: Sequence[Candidates]) -> list[Sample]:
        """Return the frames as model-labelled training samples."""
        return [build_pseudo_labels(self.samples[i], frame_candidates[i], self.scenes, i) for i in range(len(self))]

    def _is_successor(self, earlier: int, later: int) -> bool:
        first = self.frames[earlier]
        second = self.frames[later]
        if first.seconds is not None and second.seconds is not None:
            return first.origin == second.origin and 0 < second.seconds - first.seconds <= MAX_SECONDS_APART
        distances = np.linalg.norm(self.scenes.descriptors - self.scenes.descriptors[later], axis=1)
        median_distance = np.median(distances[self.scenes.neighbours[later]])
        is_close = distances[earlier] < MAX_CONSECUTIVE_DISTANCE_RATIO * median_distance
        return bool(is_close and self.scenes.same_view[earlier, later] and second.burst - first.burst <= 1)
