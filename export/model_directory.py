"""Export of a PyTorch YOLOv10 to a verified model directory."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx

from export.checks.result import Verification, log_check_result, merge_results
from export.graph.baselines import save_baseline
from export.graph.conversion import write_onnx, write_openvino
from export.notice import NOTICE_FILE, write_notice
from export.precision.calibration import CalibrationData
from export.precision.quantizer import Quantizer
from export.precision.selection import PrecisionSelector
from export.reference import ReferenceData
from export.result import ExportResult, Format, PrecisionOption
from export.verification import verify_model
from export.yolov10.network import build_baseline, compute_reference_rows, get_class_branch_width
from serve.base.console import log
from serve.base.errors import LowsightError
from serve.base.files import compute_sha256, create_directory_atomically, walk_files, write_json
from serve.media.images import Pixels
from serve.model.card import ONNX_FILE, OPENVINO_FILE, TUNING_FILE, VERIFY_FILE, Device, ModelCard, Tuning
from serve.runtimes import list_available_runtimes
from serve.runtimes.loading import list_compatible_runtimes


@dataclass(frozen=True)
class ExportRequest:
    """A loaded checkpoint, its calibration data, and the output format and precisions."""

    model: Any
    """An ultralytics DetectionModel."""
    card: ModelCard
    tuning: Tuning
    data: CalibrationData
    format: Format
    precisions: dict[Device, PrecisionOption]
    choices: dict[str, Any] = field(default_factory=dict)
    """Earlier automatic selections, to be recorded in verify.json."""


def resolve_precisions(
    format: Format, precision: PrecisionOption, gpu_precision: PrecisionOption | None
) -> dict[Device, PrecisionOption]:
    """Return the precision for each device that gets a graph."""
    if gpu_precision is None and format == "openvino" and precision in ("auto", "int8"):
        return {"cpu": "int8"} if precision == "int8" else {"cpu": "auto", "gpu": "fp32"}
    if gpu_precision is None and precision == "int8":
        gpu_precision = "int8" if format == "tensorrt" or "tensorrt" in list_available_runtimes() else "auto"
    return {"cpu": precision, "gpu": gpu_precision or precision}


def write_model_directory(request: ExportRequest, output_directory: Path) -> ExportResult:
    """Convert and verify the model, and write the model directory.

    If a check fails, the directory has verify.json but no model.json, so it cannot be loaded.
    """
    card = request.card
    with create_directory_atomically(output_directory) as directory:
        log.info("Exporting %s with its %s head", card.provenance.architecture, card.head)
        write_onnx(request.model, card.head, card.input.size, directory / ONNX_FILE)
        baseline = _export_baseline(request)
        save_baseline(baseline, directory, ONNX_FILE)
        write_json(directory / TUNING_FILE, request.tuning.model_dump(mode="json"))
        selector = PrecisionSelector(Quantizer(directory, card, baseline, request.data), request.precisions)
        while True:
            card = selector.write_graphs()
            card, report = _finalize_and_verify(request, directory, card, selector.select_reference_frames())
            if not selector.reject_failed_precisions(report):
                break
            log.info("Trying a higher precision")
        write_notice(directory, has_frames=True)
        if accuracy := selector.get_accuracy_results():
            report.checks["accuracy"] = log_check_result("accuracy", merge_results(accuracy, "files"))
        report = replace(report, choices=request.choices | selector.to_json())
        write_json(directory / VERIFY_FILE, report.to_json())
        if report.usable:
            card.save(directory)
    advice = "The model cannot be used."
    if {"fp16", "int8"}.intersection(request.precisions.values()):
        advice = "Pass more varied --data that shows your objects, or use --precision auto."
    report.require_usable(f"{advice} The measurements are in {output_directory / VERIFY_FILE}.")
    selector.log_selection()
    log.info("Wrote %s. It contains sample frames: read its %s before you share it.", output_directory, NOTICE_FILE)
    engine_report = _build_and_verify_engine(output_directory, card) if request.format == "tensorrt" else None
    return ExportResult(output_directory, card, report, engine_report)


def _export_baseline(request: ExportRequest) -> onnx.ModelProto:
    card = request.card
    baseline = build_baseline(card.provenance.architecture, len(card.names), get_class_branch_width(request.model))
    with TemporaryDirectory(prefix="lowsight-") as temporary_directory:
        path = Path(temporary_directory, ONNX_FILE)
        write_onnx(baseline, card.head, card.input.size, path)
        return onnx.load(path)


def _finalize_and_verify(
    request: ExportRequest, directory: Path, card: ModelCard, frames: list[Pixels]
) -> tuple[ModelCard, Verification]:
    """Write the files that depend on the selected graphs, record all checksums in the card, and run the checks."""
    if request.format == "openvino":
        write_openvino(directory / card.graphs["cpu"], directory / OPENVINO_FILE)
    ReferenceData(frames, compute_reference_rows(request.model, card.head, frames)).save(directory)
    files = {path.relative_to(directory).as_posix(): compute_sha256(path) for path in walk_files(directory)}
    card = card.model_copy(update={"files": files})
    return card, verify_model(directory, card, [name for name in list_compatible_runtimes(card) if name != "tensorrt"])


def _build_and_verify_engine(directory: Path, card: ModelCard) -> Verification:
    if "tensorrt" not in list_available_runtimes():
        raise LowsightError(
            f"No engine was built, because this machine lacks an NVIDIA GPU, TensorRT or Polygraphy. {directory} is "
            "otherwise complete and runs here. Copy it to the device, and run `lowsight verify` on it there."
        )
    report = verify_model(directory, card, ["tensorrt"])
    report.require_usable("Run this model with --runtime cuda.")
    return report
