"""The `train` command and Python function."""

import logging
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pipeline import cli
from pipeline.api import wrap_public_api
from pipeline.config import Paths, inherit_from_run, load_resumed_config, load_settings
from pipeline.outputs import RUNS_DIRECTORY, get_last_run_number, open_output_directory
from serve.base.console import log
from serve.base.errors import LowsightError
from serve.model.decoding import Head
from train.config import CONFIG_FILE
from train.data.formats import LabelFormat
from train.environment import get_torchrun_ranks
from train.recipes import resolve_config

if TYPE_CHECKING:
    from train.run_directory import TrainingResult


def train_command(
    data: Annotated[list[Path] | None, typer.Option(help=f"{cli.DATA_HELP} Repeat to merge several.")] = None,
    footage: Annotated[list[Path] | None, typer.Option(help="Unlabelled videos or images; repeatable.")] = None,
    classes: cli.ClassesToLabelOption = None,
    teacher: cli.TeacherOption = None,
    out: cli.OutOption = None,
    weights: cli.WeightsOption = None,
    keep: Annotated[list[str] | None, typer.Option(help="A class of --weights to retain, such as person.")] = None,
    rehearse: Annotated[
        Path | None, typer.Option(help="A directory of images of the --keep classes. Default: yours or a public set.")
    ] = None,
    epochs: cli.EpochsOption = None,
    imgsz: cli.TrainingSizeOption = None,
    batch: Annotated[int | None, typer.Option(help=f"The global batch size. {cli.describe_default('batch')}")] = None,
    seed: Annotated[int | None, typer.Option(help=f"The random seed. {cli.describe_default('seed')}")] = None,
    recipe: Annotated[str | None, typer.Option(help="default, stock, paper, or an `ablate` recipe.")] = None,
    head: Annotated[Head | None, typer.Option(help="Default: nms, unless nms-free validates clearly better.")] = None,
    labels: cli.LabelsOption = None,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: CUDA if present.")] = None,
    config: cli.ConfigOption = None,
    resume: Annotated[bool, typer.Option("--resume", help="Resume the interrupted run in --out.")] = False,
) -> None:
    """Fine-tune YOLOv10 on labelled frames, raw footage or both."""
    train(**locals())


@wrap_public_api
def train(
    data: Paths | None = None,
    out: str | PathLike | None = None,
    *,
    footage: Paths | None = None,
    classes: str | Sequence[str] | None = None,
    teacher: str | PathLike | None = None,
    weights: str | PathLike | None = None,
    keep: str | Sequence[str] | None = None,
    rehearse: str | PathLike | None = None,
    epochs: int | None = None,
    imgsz: int | None = None,
    batch: int | None = None,
    seed: int | None = None,
    recipe: str | None = None,
    head: Head | None = None,
    labels: LabelFormat | None = None,
    device: str | None = None,
    config: str | PathLike | None = None,
    resume: bool = False,
) -> "TrainingResult":
    """Fine-tune YOLOv10 on labelled frames, raw footage or both. The keywords are the options of `lowsight train`.

    Args:
        data: a dataset, or several to merge.
        out: a new or empty directory. Default: a numbered one in runs/.
        footage: unlabelled videos, or directories of videos or images.
        classes: the class names to label in `footage`, as for `--class`.
        teacher: the model that pseudo-labels `footage`: a YOLOv10, or an open-vocabulary detector from Hugging Face.
        weights: a name such as "yolov10n", a checkpoint, or a finished run to continue.
        keep: classes of `weights` that the tuned model must retain.
        config: a YAML file of settings, which the keywords override.
        resume: resume the interrupted run in `out`, or else the newest numbered run.
    """
    options = {key: value for key, value in locals().items() if key not in ("out", "classes", "config", "resume")}
    settings = load_settings(config, names=classes, **options)
    rank, world_size, *_ = get_torchrun_ranks()
    if out is None and world_size > 1:
        raise LowsightError(f"Training with {world_size} processes requires --out, so that all use one directory.")
    if out is None and resume and (run_number := get_last_run_number("train")):
        out = RUNS_DIRECTORY / f"train-{run_number}"
    if rank:
        log.setLevel(logging.ERROR)  # Only rank 0 logs progress.
    with open_output_directory(out, "train", resumable=True) as directory:
        if resume and (directory / CONFIG_FILE).exists():
            resolved = load_resumed_config(directory, settings)
        elif (settings := inherit_from_run(settings)).keys() & {"data", "footage"}:
            resolved = resolve_config(settings)
        elif resume:
            raise LowsightError(f"There is no run to resume in {directory}.")
        else:
            raise LowsightError("Pass labelled frames with --data, or raw video with --footage.")
        from train.footage import run

        return run.dispatch_training(resolved, directory, resume)


if __name__ == "__main__":
    cli.run_command(train_command)
