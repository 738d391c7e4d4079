"""Precision selection per device: the requested precision, or the lowest that passes validation."""

from collections.abc import Mapping
from typing import Any

import openvino as ov

from export.checks.result import CheckResult, Verification
from export.frames import sample_evenly
from export.precision.quantizer import Quantizer, get_graph_name
from export.reference import PARITY_FRAMES
from export.result import PrecisionOption
from serve.base.console import log
from serve.media.images import Pixels
from serve.model.card import Device, ModelCard, Precision
from serve.runtimes import RUNTIMES

# Lowest first. GPU INT8 can only be simulated at export and is slowest to build, so it must be requested explicitly.
CANDIDATE_PRECISIONS: dict[Device, tuple[Precision, ...]] = {"cpu": ("int8", "fp16"), "gpu": ("fp16",)}
MIN_FRAMES = 20
_MORE_FRAMES_ADVICE = "Pass --data with a video or more images that show your objects both near and far"


class PrecisionSelector:
    """Selects each device's precision, writes its graph, and records why lower precisions were rejected."""

    def __init__(self, quantizer: Quantizer, requested: Mapping[Device, PrecisionOption]) -> None:
        self._quantizer = quantizer
        self._requested = requested
        self._selected: dict[Device, Precision] = {}
        automatic_devices = [device for device, option in requested.items() if option == "auto"]
        self._rejections: dict[Device, dict[Precision, str]] = {device: {} for device in automatic_devices}

    def write_graphs(self) -> ModelCard:
        """Resolve each device's precision, write its graph, and return a card that names the graphs."""
        for device, option in self._requested.items():
            self._selected[device] = self._select_precision(device) if option == "auto" else option
        for device, precision in self._reduced_precisions.items():
            self._quantizer.write_graph(precision, device)
        graphs = {device: get_graph_name(precision, device) for device, precision in self._selected.items()}
        return self._quantizer.card.model_copy(update={"precision": self._selected["cpu"], "graphs": graphs})

    def reject_failed_precisions(self, report: Verification) -> bool:
        """Reject the automatic selections that may have caused a failure in `report`. Return True if there were any."""
        name = next((name for name, check in report.checks.items() if check.failed), None)
        if name is None:
            return False
        runtimes = report.checks[name].figures.get("runtimes", {})
        failed_devices = {RUNTIMES[runtime].device for runtime in runtimes if runtimes[runtime]["status"] == "failed"}
        devices = (failed_devices or set(self._selected)) & self._rejections.keys() & self._reduced_precisions.keys()
        for device in devices:
            self._rejections[device][self._selected[device]] = f"the {name} check failed: {report.checks[name].summary}"
            self._quantizer.remove_graph(self._selected[device], device)
        return bool(devices)

    def get_accuracy_results(self) -> dict[str, CheckResult]:
        """Return the accuracy result of each selected FP16 or INT8 graph, by file name."""
        return {
            get_graph_name(precision, device): self._quantizer.get_accuracy_result(precision, device)
            for device, precision in self._reduced_precisions.items()
        }

    def select_reference_frames(self) -> list[Pixels]:
        """Select the frames that the model directory stores for `verify`."""
        if self._reduced_precisions:
            return self._quantizer.accuracy.select_reference_frames()
        return [frame.pixels for frame in sample_evenly(self._quantizer.data.test, PARITY_FRAMES)]

    def to_json(self) -> dict[str, Any]:
        """Convert the automatic selections to their entries in verify.json."""
        return {
            device: {"precision": self._selected[device], "passed_over": reasons}
            for device, reasons in self._rejections.items()
        }

    def log_selection(self) -> None:
        """Log each automatically selected precision, and why lower ones were rejected."""
        for device, reasons in self._rejections.items():
            log.info("Chose %s for %ss.", self._selected[device].upper(), device.upper())
            for reason in dict.fromkeys(reasons.values()):
                names = " and ".join(precision.upper() for precision in reasons if reasons[precision] == reason)
                log.info("  Skipped %s: %s.", names, reason)

    @property
    def _reduced_precisions(self) -> dict[Device, Precision]:
        return {device: precision for device, precision in self._selected.items() if precision != "fp32"}

    def _select_precision(self, device: Device) -> Precision:
        reasons = self._rejections[device]
        for precision in CANDIDATE_PRECISIONS[device]:
            try:
                reason = reasons.get(precision) or self._get_rejection_reason(precision, device)
            except Exception as error:  # A library failure in an optional precision must not abort the export.
                reason = f"conversion or inference failed ({type(error).__name__}: {str(error).strip()[:200]})"
            if not reason:
                return precision
            reasons[precision] = reason
        return "fp32"

    def _get_rejection_reason(self, precision: Precision, device: Device) -> str | None:
        """Return why `precision` is unsuitable for `device`, or None. The cheapest tests run first."""
        data = self._quantizer.data
        frame_count = min(len(data.test), len(data.calibration) or MIN_FRAMES)
        if frame_count < MIN_FRAMES:
            return f"validation needs at least {MIN_FRAMES} frames, got {frame_count}. {_MORE_FRAMES_ADVICE}"
        if (precision, device) == ("fp16", "cpu") and not _has_native_fp16():
            return "this CPU has no 16-bit floating-point arithmetic"
        if shortfall := self._quantizer.accuracy.describe_sample_shortfall(precision):
            return f"{shortfall}. {_MORE_FRAMES_ADVICE}, or force it with --precision {precision}"
        accuracy = self._quantizer.get_accuracy_result(precision, device)
        if not accuracy.passed:
            return f"the accuracy check did not pass: {accuracy.summary}"
        if device == "cpu" and (latency := self._quantizer.measure_latency(precision)).failed:
            return f"its latency on this CPU is {latency.figures['ratio']:.2f}× that of FP32"
        return None


def _has_native_fp16() -> bool:
    return bool(ov.Core().get_property("CPU", "INFERENCE_PRECISION_HINT") != ov.Type.f32)
