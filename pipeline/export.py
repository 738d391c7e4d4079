"""The `export` command and Python function."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from export.result import ExportResult, Format, PrecisionOption
from pipeline.api import validate_choice, wrap_public_api
from pipeline.cli import HeadOption, OutOption, parse_size, run_command
from pipeline.models import find_checkpoint
from pipeline.outputs import open_output_directory
from serve.base.console import log
from serve.base.errors import LowsightError
from serve.model.card import ModelCard, Tuning
from serve.model.decoding import Head
from serve.model.letterbox import InputSize, round_up_side

if TYPE_CHECKING:
    from train.scoring.input_size import SizeChoice


def export_command(
    model: Annotated[str, typer.Argument(help="A run, a checkpoint, or a name such as yolov10n.")],
    out: OutOption = None,
    format: Annotated[Format, typer.Option(help="onnx runs on CPUs and GPUs; the others add their files.")] = "onnx",
    precision: Annotated[PrecisionOption, typer.Option(help="auto is the lowest that passes validation.")] = "auto",
    gpu_precision: Annotated[
        PrecisionOption | None, typer.Option(help="For the GPU graph. Default: --precision, but int8 needs TensorRT.")
    ] = None,
    imgsz: Annotated[
        str | None,
        typer.Option(help="The longer side, HxW, or auto (the smallest that is within 1 mAP50). Default: as trained."),
    ] = None,
    head: HeadOption = None,
    data: Annotated[
        Path | None, typer.Option(help="A dataset, images or a video to calibrate and test on. Default: the run's.")
    ] = None,
) -> None:
    """Export and verify a model directory that runs without PyTorch."""
    export(**locals())


@wrap_public_api
def export(
    model: str | PathLike,
    out: str | PathLike | None = None,
    format: Format = "onnx",
    precision: PrecisionOption = "auto",
    imgsz: InputSize | str | None = None,
    head: Head | None = None,
    data: str | PathLike | None = None,
    gpu_precision: PrecisionOption | None = None,
) -> ExportResult:
    """Write a model directory, and verify it against PyTorch and stock YOLOv10.

    Args:
        model: a run, a checkpoint, or a name such as "yolov10n".
        out: a new or empty directory. Default: a numbered one in runs/.
        format: "onnx" runs on CPUs and GPUs. "openvino" and "tensorrt" add files for those runtimes.
        precision: "auto" selects the lowest precision that passes validation on `data`.
        imgsz: the longer side, a fixed (height, width), or "auto" for the smallest that loses at most 1 mAP50.
            Default: as trained.
        head: the detection head. Default: the one that training selected.
        data: a dataset, images or a video to calibrate and test on. Default: the run's dataset.
        gpu_precision: the GPU graph's precision. Default: `precision`, but "int8" only if TensorRT is used.

    Raises:
        LowsightError: if an argument is invalid or a check fails.
    """
    validate_choice("format", format, Format, optional=False)
    validate_choice("precision", precision, PrecisionOption, optional=False)
    validate_choice("gpu_precision", gpu_precision, PrecisionOption)
    validate_choice("head", head, Head)
    with open_output_directory(out, "export") as directory:
        is_auto_size = isinstance(imgsz, str) and imgsz.strip().lower() == "auto"
        size = None if is_auto_size else parse_size(imgsz)
        path = find_checkpoint(model)
        from export.model_directory import ExportRequest, resolve_precisions, write_model_directory
        from pipeline.calibration_data import find_datasets, load_calibration_data
        from train.model.checkpoint import load_checkpoint

        checkpoint = load_checkpoint(path)
        source = _find_data(data)
        tuning = checkpoint.tuning
        head = head or tuning.head
        checkpoint.require_head(head)
        _warn_if_weaker_head(tuning, head)
        precisions = resolve_precisions(format, precision, gpu_precision)
        choices = {}
        if is_auto_size:
            choice = _choose_size(path, head, find_datasets(path, source, tuning))
            size = choice.size
            tuning = choice.tuning
            choices = {"imgsz": choice.to_json()}
        size = size or round_up_side(tuning.imgsz)
        card = ModelCard.from_checkpoint(path, checkpoint.architecture, checkpoint.names, tuning, head, size)
        frames = load_calibration_data(path, source, card, tuning, precisions.values())
        request = ExportRequest(checkpoint.model, card, tuning, frames, format, precisions, choices)
        return write_model_directory(request, directory)


def _warn_if_weaker_head(tuning: Tuning, head: Head) -> None:
    map50 = 100 * (tuning.get_head_result(head).map50 or 0)
    default_map50 = 100 * (tuning.get_head_result(tuning.head).map50 or 0)
    if head == "nms-free" and 0 < map50 < default_map50 - 1:
        log.warning(
            f"The NMS-free head scored {map50:.1f} mAP50 in this run, and the NMS head {default_map50:.1f}. "
            "Train with --head nms-free to improve it."
        )


def _find_data(data: str | PathLike | None) -> Path | None:
    from train.data.archives import extract_zip

    if data is None:
        return None
    path = Path(data).expanduser()
    if not path.exists():
        raise LowsightError(f"There is no file or directory at {path}.")
    return extract_zip(path) if path.suffix.lower() == ".zip" else path


def _choose_size(checkpoint: Path, head: Head, datasets: list[Path]) -> "SizeChoice":
    from train.data.reading import NoLabelsError
    from train.scoring.input_size import choose_input_size

    message = "--imgsz auto compares sizes by mAP50, which needs labels. Pass a dataset as --data, or name a size."
    if not datasets:
        raise LowsightError(message)
    try:
        choice = choose_input_size(checkpoint, head, datasets)
    except NoLabelsError as error:
        raise LowsightError(message) from error
    log.info("%s", choice.summary)
    return choice


if __name__ == "__main__":
    run_command(export_command)
