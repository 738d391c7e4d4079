"""`lowsight detect`."""

from typing import Annotated

import typer

from pipeline import cli
from pipeline.models import load_model
from pipeline.outputs import open_output_directory
from serve.apps.detect.job import run_detection
from serve.inference.detector import Detector


def detect(
    model: cli.ModelArgument,
    sources: Annotated[list[str], typer.Argument(help="Videos, images, directories, camera indices or stream URLs.")],
    out: cli.OutOption = None,
    conf: cli.ConfOption = None,
    classes: cli.ClassFilterOption = None,
    track: Annotated[bool, typer.Option("--track", help="Track objects, and write a table of events.")] = False,
    tile: Annotated[bool, typer.Option("--tile", help="Tiled inference, for small objects. It is slower.")] = False,
    skip_still: Annotated[bool, typer.Option("--skip-still", help="Motion gating, for a fixed camera.")] = False,
    video: Annotated[bool, typer.Option(help="Write annotated videos and images.")] = True,
    brighten: Annotated[bool, typer.Option("--brighten", help="Brighten the annotated output, not the input.")] = False,
    duration: cli.DurationOption = None,
    runtime: cli.RuntimeOption = None,
    suppress_stationary: cli.SuppressStationaryOption = True,
) -> None:
    """Detect objects in videos, images and live streams."""
    with open_output_directory(out, "detect") as out:
        detector = Detector(load_model(model, runtime), conf, classes=classes or None, tile=tile)
        stages = {"track": track, "skip_still": skip_still, "brighten": brighten}
        run_detection(detector, sources, out, video, duration, suppress_stationary, **stages)


if __name__ == "__main__":
    cli.run_command(detect)
