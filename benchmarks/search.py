"""Time `search` against ultralytics' fastest set-up at two frames a second, and count the visits that each finds.

python benchmarks/search.py MODEL WEIGHTS FOOTAGE... --peer-exports DIR

Each FOOTAGE is a directory from search_footage.py. Each file is one round, which times both whole commands.
"""

import argparse
import json
import math
import resource
import statistics
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from search_footage import RATE

from export.frames import sample_frames
from export.precision.calibration import CALIBRATION_FRAMES
from pipeline.bench.candidates import create_baselines
from pipeline.bench.interleaving import measure_seconds
from pipeline.cli import print_table
from serve.events.table import read_events
from serve.model.card import ModelCard

STRIDE = math.ceil(RATE / 2)


class Run(NamedTuple):
    seconds: float
    processor_seconds: float
    intervals: list[tuple[float, float]]
    """The periods in which a person was reported."""


def time_command(command: list[str]) -> tuple[float, float]:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    seconds = measure_seconds(lambda: subprocess.run(command, check=True, capture_output=True))
    return seconds, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def run_search(model: Path, video: Path) -> Run:
    with tempfile.TemporaryDirectory() as out:
        times = time_command(
            [sys.executable, "-m", "pipeline.search", str(model), str(video), "--class=person", "--out", out]
        )
        return Run(*times, [(event.first_time, event.last_time) for event in read_events(Path(out))])


def run_peer(peer, video: Path) -> Run:
    with tempfile.TemporaryDirectory() as temporary_directory:
        *command, settings = peer.build_command(video, out := Path(temporary_directory, "out"), False)
        times = time_command([*command, json.dumps(json.loads(settings) | {"vid_stride": STRIDE, "classes": [0]})])
        lines = (out / "detections.jsonl").read_text().splitlines()
    seen = [(STRIDE * number - 1) / RATE for number, line in enumerate(lines, 1) if json.loads(line)["detections"]]
    return Run(*times, [(time, time) for time in seen])


def match_visits(run: Run, visits: list[list[float]]) -> list[bool]:
    """A visit counts only if a reported interval starts within it, so that one long false event matches none."""
    return [any(start <= first <= end for first, _ in run.intervals) for start, end in visits]


def copy_first_second(video: Path, copy: Path) -> Path:
    with av.open(video) as source, av.open(copy, "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in islice(source.demux(), RATE):
            packet.stream = stream
            target.mux(packet)
    return copy


def format_ratios(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.1f}x (worst {min(ratios):.1f}x)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an INT8 export of WEIGHTS")
    parser.add_argument("weights", type=Path)
    parser.add_argument("footage", type=Path, nargs="+")
    parser.add_argument("--peer-exports", type=Path, required=True, help="where the peer's export is kept")
    parser.add_argument("--calibrate-on", type=Path, required=True, help="a 16:9 video of people, for the peer's INT8")
    options = parser.parse_args()
    card = ModelCard.load(options.model)
    frames = [frame.pixels for frame in sample_frames(options.calibrate_on, card.input.size, CALIBRATION_FRAMES)]
    (peer,) = create_baselines(options.weights, card, frames, True, options.peer_exports)
    with tempfile.TemporaryDirectory() as temporary_directory:
        short = copy_first_second(options.footage[0] / "0.mp4", Path(temporary_directory, "short.mp4"))
        for _ in range(2):  # The first time fills the caches.
            search_start = run_search(options.model, short).seconds
            peer_start = run_peer(peer, short).seconds
    print(f"Start-up: {search_start:.1f} s, and {peer_start:.1f} s for {peer.name} with vid_stride={STRIDE}")

    table = [["Footage", "Seconds", "Peer's", "Ratio", "Without start-up", "By processor time"]]
    table[0] += ["Visits found", "Peer's", "Found by the peer alone", "Other events"]
    for directory in options.footage:
        visits = json.loads((directory / "visits.json").read_text())
        rounds = [(run_search(options.model, directory / name), run_peer(peer, directory / name)) for name in visits]
        sides = list(zip(*rounds, strict=True))
        total = sum(map(len, visits.values()))
        matches_by_side = [np.concatenate(list(map(match_visits, runs, visits.values()))) for runs in sides]
        table.append(
            [
                directory.name,
                *(f"{statistics.median(run.seconds for run in runs):.1f}" for runs in sides),
                format_ratios([baseline.seconds / candidate.seconds for candidate, baseline in rounds]),
                format_ratios(
                    [
                        (baseline.seconds - peer_start) / (candidate.seconds - search_start)
                        for candidate, baseline in rounds
                    ]
                ),
                format_ratios(
                    [baseline.processor_seconds / candidate.processor_seconds for candidate, baseline in rounds]
                ),
                *(f"{matches.sum()} of {total}" for matches in matches_by_side),
                str((matches_by_side[1] & ~matches_by_side[0]).sum()),
                str(sum(len(run.intervals) for run in sides[0]) - matches_by_side[0].sum()),
            ]
        )
    print_table(table)


if __name__ == "__main__":
    main()
