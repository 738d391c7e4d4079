"""Score `detect` with and without `--track` on a dataset's validation frames, played in name order as a video.

python benchmarks/tracking_f1.py MODEL DATA FRAMES_A_SECOND
"""

import sys
from fractions import Fraction
from pathlib import Path

import av

from serve import Detector
from serve.media.images import read_image
from serve.media.video.frame import Frame
from train.data.reading import read_dataset
from train.scoring.breakdowns import score_at_threshold
from train.scoring.matches import match_detections
from train.scoring.predictor import ClassRemapper

if __name__ == "__main__":
    model, data, rate = sys.argv[1:]
    detector = Detector(model)
    dataset = read_dataset(Path(data))
    samples = sorted(dataset.get_split("val"), key=lambda sample: sample.path.name)
    renumber = ClassRemapper(model, detector.names, dataset)
    for track in (False, True):
        images = (av.VideoFrame.from_ndarray(read_image(sample.path), format="rgb24") for sample in samples)
        frames = (Frame(i, i / Fraction(rate), image) for i, image in enumerate(images))
        predictions = [renumber(detections) for _, detections in detector.frames(frames, track, skip_still=False)]
        scores = score_at_threshold(match_detections(samples, predictions), 0)
        print(
            "With" if track else "Without",
            "tracking:",
            *(f"{k} {scores[k]:.3f}" for k in ("f1", "precision", "recall")),
        )
