"""The `check` command and Python function."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pipeline import cli
from pipeline.api import wrap_public_api
from pipeline.config import Paths, load_settings
from pipeline.outputs import open_output_directory
from serve.base.console import log
from serve.base.counts import format_count
from train.data.formats import LabelFormat
from train.recipes import resolve_config

if TYPE_CHECKING:
    from train.reports.dataset_report import CheckResult

_VERDICTS = {"sound": "The split is sound", "leaks": "The split leaks", "none": "Training will make a validation split"}


def check_command(
    data: Annotated[list[Path], typer.Argument(help=f"{cli.DATA_HELP} Several are merged.")],
    out: cli.OutOption = None,
    labels: cli.LabelsOption = None,
    config: cli.ConfigOption = None,
) -> None:
    """Report a dataset's contents, duplicates, leaks and problems."""
    check(**locals())


@wrap_public_api
def check(
    data: Paths,
    out: str | PathLike | None = None,
    *,
    labels: LabelFormat | None = None,
    config: str | PathLike | None = None,
) -> "CheckResult":
    """Read a dataset as training does, and report its contents, duplicates, train/validation leaks and problems.

    Args:
        data: a dataset, or several to merge.
        out: a new or empty directory. Default: a numbered one in runs/.
        labels: the label format to read, if the dataset has several.
        config: a YAML file of training settings, whose `classes` mapping is applied.
    """
    settings = resolve_config(load_settings(config, data=data, labels=labels))
    with open_output_directory(out, "check") as directory:
        from train.data.inspection import inspect, log_problems
        from train.reports.dataset_report import write_dataset_report

        inspection = inspect(settings.data, settings.labels, settings.classes)
        result = write_dataset_report(inspection, ", ".join(path.name for path in settings.data), directory)
    log_problems(result.problems)
    images = format_count(result.images, "image")
    boxes = format_count(result.boxes, "box", "boxes")
    classes = format_count(len(result.classes), "class", "classes")
    log.info("%s, %s, %s. %s.", images, boxes, classes, _VERDICTS[result.split_verdict])
    log.info("Wrote %s", result.report)
    return result


if __name__ == "__main__":
    cli.run_command(check_command)
