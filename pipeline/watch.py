"""The `watch` command and Python function."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import ValidationError

from pipeline.api import wrap_public_api
from pipeline.cli import DurationOption, RuntimeOption, run_command
from pipeline.config import read_settings
from pipeline.models import find_model_directory, load_model
from pipeline.outputs import RUNS_DIRECTORY, open_output_directory
from serve.base.errors import LowsightError, format_validation_error
from serve.inference.detector import Detector
from serve.model.card import ModelCard
from serve.runtimes import RuntimeName

if TYPE_CHECKING:
    from serve.apps.watch.config import WatchConfig


@wrap_public_api
def watch(
    config: str | PathLike,
    out: str | PathLike | None = None,
    duration: float | None = None,
    check: bool = False,
    runtime: RuntimeName | None = None,
    reset_stationary: bool = False,
) -> None:
    """Monitor cameras unattended, with alerts, snapshots and clips.

    Args:
        config: a YAML file that specifies a model directory, the cameras and their rules.
        out: a new or empty directory, or one that `watch` has used before. Default: runs/watch.
        duration: stop after this many seconds. Default: run until Ctrl-C.
        check: only validate `config`, and save a frame from each camera with its zones and lines drawn.
        runtime: the inference runtime. Default: the fastest available.
        reset_stationary: first delete the stored stationary regions, so that every parked object alerts again.
    """
    from serve.apps.watch.preview import save_previews
    from serve.apps.watch.service import run_watch
    from serve.apps.watch.storage.regions import clear_regions

    settings = read_watch_config(Path(config).expanduser())
    with open_output_directory(RUNS_DIRECTORY / "watch" if out is None else out, "watch", resumable=True) as directory:
        if reset_stationary:
            clear_regions(directory)
        if check:
            save_previews(settings, directory)
        else:
            run_watch(settings, Detector(load_model(settings.model, runtime)), directory, duration)


def read_watch_config(path: Path) -> "WatchConfig":
    """Read cameras.yaml, and report all validation errors at once. Paths in it are relative to the file."""
    from serve.apps.watch.config import WatchConfig

    settings = read_settings(path, "model: models/gate")
    errors = []
    names = None
    model = settings.get("model")
    if isinstance(model, str | int):
        try:
            settings["model"] = str(find_model_directory(path.parent / Path(str(model)).expanduser()))
            names = ModelCard.load(Path(settings["model"])).names
        except LowsightError as error:
            errors.append(f"  model: {error}")
    try:
        config = WatchConfig.model_validate(settings, context={"names": names, "folder": path.parent})
    except ValidationError as error:
        errors.append(format_validation_error(error))
    if errors:
        raise LowsightError("\n".join([f"Correct these settings in {path}:", *errors]))
    return config


def watch_command(
    config: Annotated[Path, typer.Argument(help="A YAML file of cameras and rules.")],
    out: Annotated[Path | None, typer.Option(help="A new or existing output directory. Default: runs/watch.")] = None,
    duration: DurationOption = None,
    check: Annotated[bool, typer.Option("--check", help="Only validate the config and save camera previews.")] = False,
    runtime: RuntimeOption = None,
    reset_stationary: Annotated[
        bool, typer.Option("--reset-stationary", help="First delete the stationary regions, so that each alerts again.")
    ] = False,
) -> None:
    """Monitor cameras unattended, with alerts, snapshots and clips."""
    watch(**locals())


if __name__ == "__main__":
    run_command(watch_command)
