"""The `label` command and Python function."""

from collections.abc import Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pipeline import cli
from pipeline.api import wrap_public_api
from pipeline.config import Paths, to_path_list
from pipeline.models import find_model, load_model
from pipeline.outputs import open_output_directory
from serve.base.console import log
from serve.base.counts import format_class_counts, format_count
from serve.base.errors import LowsightError
from serve.model.class_names import split_class_names

if TYPE_CHECKING:
    from train.footage.prelabelling import LabellingResult

DEFAULT_MODEL = "yolov10n"
DEFAULT_FRAMES = 30
MAX_FRAMES = 2000


def label_command(
    footage: cli.FootageArgument,
    model: Annotated[str | None, typer.Option(help=f"The pre-labelling model. Default: {DEFAULT_MODEL}.")] = None,
    teacher: cli.TeacherOption = None,
    classes: cli.ClassesToLabelOption = None,
    frames: Annotated[int, typer.Option(help="The number of frames to select.")] = DEFAULT_FRAMES,
    out: cli.OutOption = None,
) -> None:
    """Select the most informative frames, and pre-label them."""
    label(**locals())


@wrap_public_api
def label(
    footage: Paths,
    out: str | PathLike | None = None,
    *,
    model: str | PathLike | None = None,
    teacher: str | PathLike | None = None,
    classes: str | Sequence[str] | None = None,
    frames: int = DEFAULT_FRAMES,
) -> "LabellingResult":
    """Select the most informative frames, and write them with a model's boxes for CVAT or Label Studio.

    Args:
        footage: videos, or directories of videos or images.
        out: a new or empty directory. Default: a numbered one in runs/.
        model: the pre-labelling model: a model directory, a run, a checkpoint or a name. Default: yolov10n.
        teacher: an open-vocabulary detector from Hugging Face, or a YOLOv10, that pre-labels instead of `model`.
        classes: the class names to label, as for `--class`. Default: those that `model` detects in the footage.
        frames: the number of frames to select.
    """
    if not 1 <= frames <= MAX_FRAMES:
        raise LowsightError(f"--frames must be from 1 to {MAX_FRAMES}, got {frames}.")
    paths = [Path(path).expanduser().resolve() for path in to_path_list(footage)]
    names = split_class_names([classes] if isinstance(classes, str) else classes or [])
    with open_output_directory(out, "label") as directory:
        from train.footage.prelabelling import prelabel_footage
        from train.footage.sampling import find_footage
        from train.footage.teacher import is_checkpoint_name
        from train.model.checkpoint import load_checkpoint
        from train.model.hardware import initialize_hardware

        find_footage(paths)
        teacher_name = fspath(teacher) if teacher else None
        model = model or (teacher_name if teacher_name and is_checkpoint_name(teacher_name) else DEFAULT_MODEL)
        loaded = None
        if not (teacher_name and names):
            path = find_model(model)
            loaded = load_model(path) if path.is_dir() else load_checkpoint(path)
        with initialize_hardware("auto", "auto") as hardware:
            result = prelabel_footage(paths, directory, frames, loaded, teacher_name, names, hardware.device)
    boxes = format_class_counts({name: count for name, count in result.boxes.items() if count or names})
    log.info("Chose %s. Model-labelled boxes: %s.", format_count(len(result.images), "frame"), boxes or "none")
    log.info("To correct them in CVAT or Label Studio, follow %s", directory / "README.md")
    return result


if __name__ == "__main__":
    cli.run_command(label_command)
