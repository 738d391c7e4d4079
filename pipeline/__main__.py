"""The `lowsight` command and its subcommands."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from pipeline.ablate import ablate
from pipeline.bench.command import bench
from pipeline.check import check_command
from pipeline.cli import run_app
from pipeline.demo import demo
from pipeline.deploy import deploy
from pipeline.detect import detect
from pipeline.evaluate import evaluate_command
from pipeline.export import export_command
from pipeline.label import label_command
from pipeline.quickstart import quickstart
from pipeline.search import search_command
from pipeline.train import train_command
from pipeline.verify import verify
from pipeline.watch import watch_command

COMMANDS: dict[str, Callable[..., None]] = {
    "quickstart": quickstart,
    "detect": detect,
    "search": search_command,
    "watch": watch_command,
    "demo": demo,
    "label": label_command,
    "check": check_command,
    "train": train_command,
    "evaluate": evaluate_command,
    "ablate": ablate,
    "export": export_command,
    "verify": verify,
    "deploy": deploy,
    "bench": bench,
}


def _handle_global_options(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Object detection in night, fog and underwater footage."""
    if show_version or not context.invoked_subcommand:
        print(f"lowsight {version('lowsight')}" if show_version else context.get_help())
        raise typer.Exit


def main() -> None:
    """Run the subcommand named in `sys.argv`."""
    run_app(COMMANDS, callback=_handle_global_options, invoke_without_command=True)


if __name__ == "__main__":
    main()
