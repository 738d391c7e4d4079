"""`lowsight verify`."""

import json
from typing import Annotated, Literal

import typer

from pipeline.cli import ModelDirectoryArgument, RuntimeOption, run_command
from pipeline.models import find_model_directory
from serve.model.card import ModelCard


def verify(
    model: ModelDirectoryArgument,
    runtime: RuntimeOption = None,
    top_k: Annotated[
        Literal["inside", "outside"] | None, typer.Option(help="Rebuild the TensorRT engine with or without top-k.")
    ] = None,
) -> None:
    """Repeat the export checks on this machine.

    Prints the results as JSON, and builds a missing TensorRT engine.
    """
    from export import verification

    directory = find_model_directory(model)
    runtime = runtime or ("tensorrt" if top_k else None)
    report = verification.verify_model(directory, ModelCard.load(directory), [runtime] if runtime else None, top_k)
    print(json.dumps(report.to_json(), indent=2))
    report.require_usable("Do not use this model here. Try another --runtime, or export again.")


if __name__ == "__main__":
    run_command(verify)
