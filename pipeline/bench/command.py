"""`lowsight bench`."""

import platform
from enum import Enum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from pipeline import cli
from pipeline.export import export
from pipeline.models import find_checkpoint, find_latest_quickstart, find_model, find_model_directory
from pipeline.outputs import open_output_directory
from serve.base.console import log
from serve.base.environment import get_cpu_count
from serve.base.errors import LowsightError
from serve.base.files import write_json
from serve.media.images import read_image
from serve.media.video.clip import generate_pan_frames, write_clip
from serve.runtimes import list_available_runtimes
from train.model.weights import WeightsUnavailableError

SAMPLE_WH = (1280, 720)
SAMPLE_FRAMES = 300


class Job(str, Enum):
    """An enum, because Typer's last release for Python 3.10 rejects a list of literals."""

    VIDEO = "video"
    JSONL = "jsonl"
    STILL = "still"
    IMAGES = "images"


def bench(
    weights: Annotated[str | None, typer.Argument(help="A run, a checkpoint or a name. Default: yolov10n.")] = None,
    videos: Annotated[list[Path] | None, typer.Argument(help="Input videos. Default: a generated 720p clip.")] = None,
    model: Annotated[Path | None, typer.Option(help="An export of the weights. Default: a new one.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="The number of timed runs per program.")] = 3,
    seconds: Annotated[float, typer.Option(min=0.1, help="The maximum timed duration of a run.")] = 4,
    fastest_only: Annotated[bool, typer.Option("--fastest-only", help="Time only the fastest baseline.")] = False,
    only: Annotated[list[Job] | None, typer.Option(help="Time only this job; repeatable. Default: all.")] = None,
    peer_exports: Annotated[Path | None, typer.Option(help="A cache directory for ultralytics' exports.")] = None,
    out: cli.OutOption = None,
) -> None:
    """Compare speed with stock ultralytics on this machine.

    Close other programs first. The results are written to bench.json.
    """
    if weights and find_model(weights).is_dir():
        raise LowsightError(f"ultralytics needs the checkpoint. Pass the run or .pt file, with --model {weights}.")
    model = model and find_model_directory(model)
    if missing := [video for video in videos or [] if not video.is_file()]:
        raise LowsightError(f"There is no video file at {missing[0]}.")
    from pipeline.bench.benchmark import Benchmark
    from pipeline.bench.comparison import print_results
    from train.model.checkpoint import load_checkpoint, save_checkpoint

    with open_output_directory(out, "bench") as out, TemporaryDirectory(prefix="lowsight-bench-") as directory:
        source = _find_checkpoint(weights)
        work_directory = Path(directory)
        checkpoint = work_directory / "model.pt"
        save_checkpoint(load_checkpoint(source), checkpoint)  # Unlike the authors' weights, this copy has class names.
        videos = videos or [_write_sample_video(source, work_directory / "sample.mp4")]
        model = model or _export_fastest(source, videos[0], work_directory)
        cache_directory = peer_exports or work_directory / "baselines"
        benchmark = Benchmark(model, checkpoint, rounds, seconds, fastest_only, cache_directory, work_directory)
        results = {}
        for video in videos:
            for title, job_results in benchmark.run_jobs(video, [job.value for job in only or Job]):
                results[title] = job_results
                print_results(title, job_results)
        write_json(out / "bench.json", {"processor": platform.machine(), "cores": get_cpu_count(), "results": results})


def _find_checkpoint(weights: str | None) -> Path:
    try:
        return find_checkpoint(weights or "yolov10n")
    except WeightsUnavailableError:
        if weights or not (quickstart := find_latest_quickstart()) or not (quickstart / "run").is_dir():
            raise
        log.warning("yolov10n cannot be downloaded, so the model in %s is timed.", quickstart)
        return find_checkpoint(quickstart / "run")


def _write_sample_video(checkpoint: Path, video: Path) -> Path:
    from train.run_directory import find_parity_frames

    images = [read_image(path) for path in sorted(find_parity_frames(checkpoint).iterdir())]
    write_clip(video, generate_pan_frames(images, SAMPLE_WH, SAMPLE_FRAMES))
    return video


def _export_fastest(checkpoint: Path, video: Path, work_directory: Path) -> Path:
    try:
        if "tensorrt" in list_available_runtimes():
            return export(checkpoint, work_directory / "fp16", "tensorrt", "fp16", data=video).folder
        return export(checkpoint, work_directory / "int8", "openvino", "int8", data=video).folder
    except LowsightError as error:
        log.warning("%s\nLowsight is timed in FP32 instead.", error)
        return export(checkpoint, work_directory / "fp32", precision="fp32", data=video).folder
