"""`lowsight quickstart`, which `make demo` runs."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from pipeline import cli
from pipeline.demo import demo
from pipeline.sample_model import create_footage_model, create_sample_model, list_demo_models
from serve.base.errors import LowsightError


def quickstart(
    out: cli.OutOption = None,
    weights: cli.WeightsOption = None,
    footage: Annotated[list[Path] | None, typer.Option(help="Unlabelled videos or images to adapt to.")] = None,
    classes: cli.ClassesToLabelOption = None,
) -> None:
    """Create and verify a first model, and open the demo.

    The demo opens only in an interactive terminal.
    """
    if classes and not footage:
        raise LowsightError("--class names the classes to label in your footage, so it requires --footage.")
    out = create_footage_model(out, weights, footage, classes) if footage else create_sample_model(out, weights)
    if sys.stdin.isatty() and sys.stdout.isatty():
        demo(list_demo_models(out), open_browser=True, footage=footage)


if __name__ == "__main__":
    cli.run_command(quickstart)
