"""`lowsight ablate`."""

from pathlib import Path
from typing import Annotated

import typer

from pipeline import cli
from pipeline.config import load_settings
from pipeline.outputs import open_output_directory
from train.recipes import TABLES


def ablate(
    data: Annotated[Path, typer.Option(help=f"{cli.DATA_HELP} Its test split is scored, if it has one.")],
    out: cli.ResumableOutOption = None,
    recipes: Annotated[
        str, typer.Option(help=f"Comma-separated recipes or tables ({', '.join(TABLES)}).")
    ] = "stock,paper,default",
    seeds: Annotated[int, typer.Option(min=1, help="The number of runs per recipe.")] = 3,
    weights: cli.WeightsOption = None,
    epochs: cli.EpochsOption = None,
    imgsz: cli.TrainingSizeOption = None,
    labels: cli.LabelsOption = None,
    config: cli.ConfigOption = None,
) -> None:
    """Compare training recipes over several seeds."""
    settings = load_settings(config, data=data, weights=weights, epochs=epochs, imgsz=imgsz, labels=labels)
    names = [name.strip() for name in recipes.split(",")]
    from train import ablation

    with open_output_directory(out, "ablate", resumable=True) as directory:
        summary = ablation.ablate(settings, names, seeds, directory)
        for table in summary["tables"]:
            print(f"{table['title']}\n")
            cli.print_table(table["text"])
            descriptions = [f"- {recipe}: {row['description']}" for recipe, row in table["rows"].items()]
            print("", *descriptions, *filter(None, [table["note"]]), "", sep="\n")
        print(summary["method"], flush=True)


if __name__ == "__main__":
    cli.run_command(ablate)
