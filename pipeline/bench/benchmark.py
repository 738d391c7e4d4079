"""The jobs that `bench` times: one model against the ultralytics baselines, on each video and on its frames."""

import shutil
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from export.checks.agreement import CONFIDENT_MARGIN
from export.frames import sample_frames
from export.precision.calibration import CALIBRATION_FRAMES
from pipeline.bench.candidates import LOWSIGHT_NAME, Candidate, create_baselines, create_lowsight_candidate
from pipeline.bench.comparison import BenchResults, compare_candidates
from pipeline.bench.stages import profile_stages
from serve.inference.detector import Detector
from serve.media.resize import get_image_size
from serve.media.video.reader import VideoReader

MAX_IMAGES = 300
# `-m pipeline.detect` would run a user's pipeline.py.
DETECT_COMMAND = [sys.executable, "-m", "lowsight", "detect"]


@dataclass(frozen=True)
class Benchmark:
    """The models and options of one `bench` run."""

    model: Path
    checkpoint: Path
    rounds: int
    seconds: float
    fastest_only: bool
    cache_directory: Path
    work_directory: Path

    def run_jobs(self, video: Path, jobs: Collection[str]) -> Iterator[tuple[str, BenchResults]]:
        """Yield the title and results of each of `jobs` on `video` as it finishes."""
        detector = Detector(self.model)
        min_score = float(detector.thresholds.max()) + CONFIDENT_MARGIN

        def time_candidates(candidates: list[Candidate], source: Path, annotate: bool) -> BenchResults:
            return compare_candidates(
                candidates, source, annotate, self.rounds, self.seconds, min_score, self.work_directory
            )

        with VideoReader(video) as reader:
            width, height = get_image_size(next(iter(reader)).picture)
        title = f"{video.name} ({width}×{height})"
        frames = [frame.pixels for frame in sample_frames(video, detector.card.input.size, CALIBRATION_FRAMES)]
        baselines = create_baselines(self.checkpoint, detector.card, frames, self.fastest_only, self.cache_directory)
        candidates = [create_lowsight_candidate(DETECT_COMMAND, self.model), *baselines]
        if "video" in jobs:
            results = time_candidates(candidates, video, annotate=True)
            results[LOWSIGHT_NAME]["milliseconds"] = profile_stages(detector, video)
            yield f"{title} to annotated video", results
        if "jsonl" in jobs or "still" in jobs:
            gated = [create_lowsight_candidate(DETECT_COMMAND, self.model, "--skip-still")] if "still" in jobs else []
            yield f"{title} to JSONL", time_candidates([*candidates, *gated], video, annotate=False)
        if "images" in jobs:
            images = _write_frames(video, self.work_directory / "images")
            yield f"{title} as JPEGs, to annotated JPEGs", time_candidates(candidates, images, annotate=True)
            shutil.rmtree(images)


def _write_frames(video: Path, directory: Path) -> Path:
    directory.mkdir()
    with VideoReader(video) as reader:
        for frame in islice(reader, MAX_IMAGES):
            frame.picture.to_image().save(directory / f"{frame.index:05}.jpg", quality=90)
    return directory
