"""The `evaluate` command and Python function."""

from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, get_args

import typer

from pipeline import cli
from pipeline.api import validate_choice, wrap_public_api
from pipeline.models import find_model
from pipeline.outputs import open_output_directory
from serve.base.errors import LowsightError
from serve.model.decoding import Head
from serve.model.letterbox import InputSize
from train.config import Condition
from train.data.formats import LabelFormat

if TYPE_CHECKING:
    from train.evaluation import EvaluationResult

SplitChoice = Literal["train", "val", "test", "all"]


def evaluate_command(
    model: cli.ModelArgument,
    data: Annotated[Path, typer.Option(help=cli.DATA_HELP)],
    out: cli.OutOption = None,
    split: Annotated[SplitChoice | None, typer.Option(help="Default: val, or else all images not trained on.")] = None,
    against: Annotated[str | None, typer.Option(help="A second model to compare with.")] = None,
    degraded: Annotated[bool, typer.Option(help="Also score simulated night, fog and underwater copies.")] = True,
    tile: Annotated[bool, typer.Option("--tile", help="Use tiled inference, as `detect --tile` does.")] = False,
    imgsz: Annotated[str | None, typer.Option(help="The input's longer side, or HxW. Default: as trained.")] = None,
    head: cli.HeadOption = None,
    labels: cli.LabelsOption = None,
) -> None:
    """Score a model on labelled frames, or compare two."""
    evaluate(**locals())


@wrap_public_api
def evaluate(
    model: str | PathLike,
    data: str | PathLike,
    out: str | PathLike | None = None,
    *,
    split: SplitChoice | None = None,
    against: str | PathLike | None = None,
    degraded: bool = True,
    tile: bool = False,
    imgsz: InputSize | str | None = None,
    head: Head | None = None,
    labels: LabelFormat | None = None,
) -> "EvaluationResult":
    """Score a model on labelled frames. The keywords are the options of `lowsight evaluate`.

    Args:
        model: a model directory, a run, a checkpoint, or a name such as "yolov10n".
        split: the split to score. Default: "val", or else every image that the model was not trained on.
        against: a second model, which is run at the same size and compared on the classes common to both.
        degraded: also score simulated night, fog and underwater copies of the frames.
        tile: use tiled inference for both models.
    """
    if isinstance(data, list | tuple):
        raise LowsightError("evaluate takes one dataset, not a list. Call it once for each.")
    validate_choice("split", split, SplitChoice)
    validate_choice("head", head, Head)
    validate_choice("label format", labels, LabelFormat)
    size = cli.parse_size(imgsz)
    with open_output_directory(out, "evaluate") as directory:
        paths = [(find_model(name), fspath(name)) for name in (model, against) if name is not None]
        from train import evaluation
        from train.scoring.models import open_model

        models = [open_model(path, label) for path, label in paths]
        conditions = get_args(Condition) if degraded else ()
        return evaluation.evaluate(models, Path(data), directory, split, conditions, head, size, labels, tile)


if __name__ == "__main__":
    cli.run_command(evaluate_command)
