"""Score `detect --track` and `yolo track` against MOT labels, as recorded and darkened, at several frame rates.

python benchmarks/tracking.py MODEL WEIGHTS FOOTAGE GT_TXT FRAMES_A_SECOND [--class NAME] [--steps 1 2 5]

MODEL is exported from WEIGHTS. FOOTAGE is a video or a directory of JPEG frames. `yolo track` needs `pip install lap`.
"""

import argparse
import os
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import islice, product
from pathlib import Path

import av
import numpy as np
from trackers.eval import compute_hota_metrics, compute_identity_metrics

from serve import Detector
from serve.detections import NO_TRACK_ID, pairwise_iou
from serve.media.images import Pixels, read_image, read_size_and_orientation
from serve.media.video.frame import Frame

DARK_GAIN = 0.25
DARK_NOISE_LEVELS = 4
# Larger JPEG frames are decoded at a half or less of their size, down to this. The model sees 640 px at most.
FRAME_SIDE = 960

Tracks = list[np.ndarray]
"""For each frame, rows of x1, y1, x2, y2 and id."""


def read_images(footage: Path) -> Iterator[Pixels]:
    if footage.is_dir():
        yield from (read_image(path, FRAME_SIDE) for path in sorted(footage.glob("*.jpg")))
    else:
        with av.open(footage) as video:
            yield from (frame.to_ndarray(format="rgb24") for frame in video.decode(video=0))


def darken_image(rgb: Pixels, seed: int) -> Pixels:
    noise = np.random.default_rng(seed).standard_normal(rgb.shape, np.float32)
    return (DARK_GAIN * rgb + DARK_NOISE_LEVELS * noise).round().clip(0, 255).astype(np.uint8)


def generate_variant(footage: Path, is_dark: bool, step: int) -> Iterator[Pixels]:
    for number, rgb in islice(enumerate(read_images(footage)), 0, None, step):
        yield darken_image(rgb, number) if is_dark else rgb


def read_labels(path: Path, footage: Path) -> Tracks:
    rows = np.loadtxt(path, delimiter=",")
    rows[:, 4:6] += rows[:, 2:4]
    if footage.is_dir():
        rows[:, 2:6] *= (
            next(read_images(footage)).shape[1] / read_size_and_orientation(min(footage.glob("*.jpg")))[0][0]
        )
    return [rows[rows[:, 0] == number + 1][:, [2, 3, 4, 5, 1]] for number in range(int(rows[:, 0].max()))]


def run_lowsight(detector: Detector, images: Iterable[Pixels], rate: Fraction) -> Tracks:
    frames = (Frame(i, i / rate, av.VideoFrame.from_ndarray(rgb, format="rgb24")) for i, rgb in enumerate(images))
    results = detector.frames(frames, track=True)
    return [np.column_stack([result.xyxy, result.track_ids])[result.track_ids != NO_TRACK_ID] for _, result in results]


def run_ultralytics(weights: Path, images: Iterable[Pixels], class_ids: list[int] | None) -> Tracks:
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")
    from ultralytics import YOLO

    model = YOLO(weights)
    results = (model.track(rgb[..., ::-1].copy(), persist=True, classes=class_ids, verbose=False) for rgb in images)
    return [
        result.boxes.data.cpu().numpy()[:, :5] if result.boxes.is_track else np.zeros((0, 5)) for (result,) in results
    ]


def format_scores(labels: Tracks, tracks: Tracks) -> str:
    true_ids, ids = ([rows[:, 4].astype(int) for rows in side] for side in (labels, tracks))
    overlaps = [pairwise_iou(true[:, :4], result[:, :4]) for true, result in zip(labels, tracks, strict=True)]
    idf1 = compute_identity_metrics(true_ids, ids, overlaps)["IDF1"]
    hota = compute_hota_metrics(true_ids, ids, overlaps)["HOTA"]
    return f"IDF1 {100 * idf1:.1f}, HOTA {100 * hota:.1f}, {len(np.unique(np.concatenate(ids)))} ids"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "weights", "footage", "labels"):
        parser.add_argument(name, type=Path)
    parser.add_argument("rate", type=Fraction)
    parser.add_argument("--class", dest="classes", action="append")
    parser.add_argument("--steps", type=int, nargs="+", default=[1, 2, 5], help="keep one frame in this many")
    args = parser.parse_args()
    detector = Detector(args.model, classes=args.classes)
    labels = read_labels(args.labels, args.footage)
    class_ids = args.classes and [detector.names.index(name) for name in args.classes]
    for is_dark, step in product((False, True), args.steps):
        candidate = run_lowsight(detector, generate_variant(args.footage, is_dark, step), args.rate / step)
        baseline = run_ultralytics(args.weights, generate_variant(args.footage, is_dark, step), class_ids)
        print(f"{'Darkened' if is_dark else 'As recorded'}, {float(args.rate / step):g} frames a second")
        true = labels[::step]
        half = len(candidate) // 2 + 1
        for name, tracks in (("Lowsight", candidate), ("yolo track", baseline)):
            print(
                f"  {name}: {format_scores(true, tracks)}; second half: {format_scores(true[half:], tracks[half:])}",
                flush=True,
            )
