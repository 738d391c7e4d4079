"""`lowsight deploy`."""

from typing import Annotated, Literal

import typer

from pipeline.cli import ModelDirectoryArgument, OutOption, run_command
from pipeline.models import find_model_directory
from pipeline.outputs import open_output_directory
from serve.base.console import log
from serve.base.files import create_directory_atomically
from serve.model.card import ModelCard


def deploy(
    model: ModelDirectoryArgument,
    target: Annotated[Literal["systemd", "frigate", "triton", "deepstream"], typer.Option(help="The target system.")],
    out: OutOption = None,
) -> None:
    """Write files for systemd, Frigate, Triton or DeepStream."""
    from export.deploy.deepstream import write_deepstream
    from export.deploy.frigate import write_frigate
    from export.deploy.systemd import write_systemd
    from export.deploy.triton import write_triton
    from export.notice import write_notice

    writers = {"frigate": write_frigate, "triton": write_triton, "deepstream": write_deepstream}
    model = find_model_directory(model)
    card = ModelCard.load(model)
    with open_output_directory(out, "deploy") as out, create_directory_atomically(out) as directory:
        if target == "systemd":
            write_systemd(model, directory, out)
        else:
            writers[target](model, card, directory)
            write_notice(directory, has_frames=False)
    log.info("Wrote %s", out)


if __name__ == "__main__":
    run_command(deploy)
