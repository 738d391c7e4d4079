"""Shared command-line options, and the entry point that reports a user error as one message."""

import gc
import re
import signal
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from pipeline.api import translate_errors
from serve.base.console import console, enable_console_logging, log
from serve.base.errors import LowsightError
from serve.model.decoding import Head
from serve.model.letterbox import InputSize, validate_side
from serve.runtimes import RUNTIMES, RuntimeName
from train.config import TrainConfig
from train.data.formats import LabelFormat


def describe_default(setting: str) -> str:
    """Return the help text for the default of a training `setting`. Its option defaults to None, so --config wins."""
    return f"Default: {TrainConfig.model_fields[setting].default}."


DATA_HELP = "A dataset directory, zip or label file."
ModelArgument = Annotated[str, Argument(help="A model directory, a run, a checkpoint, or a name such as yolov10n.")]
ModelDirectoryArgument = Annotated[Path, Argument(help="A model directory written by `export`.")]
FootageArgument = Annotated[list[str], Argument(help="Videos, or directories of videos or images.")]
OutOption = Annotated[Path | None, Option(help="A new or empty output directory. Default: a numbered one in runs/.")]
ResumableOutOption = Annotated[
    Path | None, Option(help="A new output directory, or one to resume. Default: a numbered one in runs/.")
]
HeadOption = Annotated[Head | None, Option(help="The YOLOv10 detection head to use. Default: as trained.")]
LabelsOption = Annotated[
    LabelFormat | None, Option(help="The label format to read, if the dataset has several. Default: the most complete.")
]
ConfigOption = Annotated[Path | None, Option(help="A YAML file of settings. Command-line options override it.")]
WeightsOption = Annotated[
    str | None, Option(help=f"yolov10n, s, m, b, l or x, a checkpoint, or a run. {describe_default('weights')}")
]
ClassesToLabelOption = Annotated[
    list[str] | None, Option("--class", help="A class to label in the footage; repeatable. Default: all detected.")
]
ClassFilterOption = Annotated[
    list[str] | None, Option("--class", help="Report only this class; repeatable or comma-separated. Default: all.")
]
TeacherOption = Annotated[
    str | None,
    Option(
        help="The model that pseudo-labels the footage: a YOLOv10, or an OWL model from Hugging Face. "
        "Default: the initial model, and OWL-ViT for classes that it lacks."
    ),
]
EpochsOption = Annotated[int | None, Option(help="Training epochs. Default: 30 to 150, more for a smaller dataset.")]
TrainingSizeOption = Annotated[int | None, Option(help=f"The input's longer side. {describe_default('imgsz')}")]
RuntimeOption = Annotated[RuntimeName | None, Option(help=f"{', '.join(RUNTIMES)}. Default: the fastest available.")]
ConfOption = Annotated[float | None, Option(help="The score threshold, from 0 to 1. Default: the model's thresholds.")]
DurationOption = Annotated[
    float | None, Option(min=0, max=1e9, help="Stop live streams after this many seconds. Default: at Ctrl-C.")
]
SuppressStationaryOption = Annotated[
    bool, Option(help="When tracking, report one event per stationary object, however often it is detected again.")
]


def parse_size(size: InputSize | str | None) -> InputSize | None:
    """Parse --imgsz into the longer side or a fixed (height, width)."""
    if size is None:
        return None
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    match = re.fullmatch(r"\s*(\d{1,6})\s*(?:[x×X,]\s*(\d{1,6})\s*)?", text)
    if not match:
        raise LowsightError(f"--imgsz must be a number such as 640, or height by width such as 384x640, got {text!r}.")
    try:
        first = validate_side(int(match[1]))
        return (first, validate_side(int(match[2]))) if match[2] else first
    except ValueError as error:
        raise LowsightError(f"--imgsz: {error}.") from error


def print_table(table: list[list[str]]) -> None:
    """Print rows as a Markdown table. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in (table[0], ["-" * width for width in widths], *table[1:]):
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)), "|", flush=True)


class _SingleDataCommand(TyperCommand):
    """Rejects a repeated --data unless the command merges datasets. Typer would silently use the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, parameters = self.make_parser(ctx).parse_args(args=list(args))
        if sum("--data" in parameter.opts and not parameter.multiple for parameter in parameters) > 1:
            ctx.fail("This command takes only one --data. Run it once for each dataset.")
        return super().parse_args(ctx, args)


def run_command(command: Callable[..., object]) -> None:
    """Run a single command, as `python -m pipeline.VERB` does."""
    run_app({command.__name__: command})


def run_app(commands: Mapping[str, Callable[..., object]], **settings: Any) -> None:
    """Run a Typer application with these `commands`. A user error exits with one message, with credentials redacted."""
    # Typer's Rich help truncates long option names in an 80-column terminal.
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, **settings)
    for name, command in commands.items():
        app.command(name, cls=_SingleDataCommand)(command)
    enable_console_logging()
    gc.freeze()  # Excludes the imported modules from garbage collection, which saves about 0.3 s of CPU time.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM then cleans up as Ctrl-C does.
    try:
        with translate_errors():
            result = app(standalone_mode=False, help_option_names=["-h", "--help"])
    except LowsightError as error:
        log.error("%s", error)
        sys.exit(1)
    except typer.TyperException as error:
        # Typer's own error output would repeat a password that is in a misplaced argument.
        if context := getattr(error, "ctx", None):
            console.print(context.get_usage())
        log.error("%s\nAdd --help to see every option.", error.format_message())
        sys.exit(error.exit_code)
    except typer.Abort:
        sys.exit(1)
    if isinstance(result, int):  # Typer returns the exit status of --help and Ctrl-C.
        sys.exit(result)
