"""Measure the inference time that the sparse head saves.

    python benchmarks/sparse_head.py MODEL FOOTAGE

Runs OpenVINO on each frame with the sparse and the dense head, in random order, on one core. It compares CPU time,
which unlike wall time is stable on a loaded machine.
"""

import os
import random
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from export.checks.latency import compute_median_interval
from export.frames import sample_frames
from serve.base.environment import disable_runtime_telemetry
from serve.media.resize import get_image_size
from serve.model.card import ModelCard
from serve.runtimes.loading import resolve_graph

FRAME_COUNT = 40
PASS_COUNT = 3


def main(model_directory: Path, footage: Path) -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    disable_runtime_telemetry()  # This must precede the import of OpenVINO.
    from serve.runtimes.openvino_runtime import OpenVinoRuntime

    card = ModelCard.load(model_directory)
    conf = card.thresholds.conf
    images = [frame.pixels for frame in sample_frames(footage, card.input.size, FRAME_COUNT)]
    images = [image for image in images if image.shape == images[0].shape]
    graph = replace(resolve_graph(model_directory, card, "openvino"), digest=None)
    size_wh = get_image_size(images[0])
    sessions = [OpenVinoRuntime(graph, sparse).session(size_wh, streams=1) for sparse in (True, False)]
    sparse_count, dense_count = (np.mean([len(session(image, conf)) for image in images]) for session in sessions)

    rng = random.Random(0)
    cpu_seconds = np.zeros((PASS_COUNT * len(images), len(sessions)))
    for pair_index, image in enumerate(images * PASS_COUNT):
        for session_index in rng.sample((0, 1), 2):
            start_time = time.process_time()
            sessions[session_index](image, conf)
            cpu_seconds[pair_index, session_index] = time.process_time() - start_time
    ratios = cpu_seconds[:, 0] / cpu_seconds[:, 1]
    lower, ratio, upper = compute_median_interval(ratios)
    worst_ratio = np.median(ratios.reshape(PASS_COUNT, -1), axis=0).max()
    print(f"{card.precision}, {card.head} head")
    print(f"Boxes per frame before NMS: {sparse_count:.1f} sparse, {dense_count:.1f} dense")
    print(f"CPU time, sparse / dense: {ratio:.3f} (99% interval {lower:.3f} to {upper:.3f}), {len(ratios)} pairs")
    print(f"Worst frame: {worst_ratio:.3f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
