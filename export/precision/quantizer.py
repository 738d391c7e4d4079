"""Conversion of a model to FP16 or INT8, with an accuracy check of each graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
from onnx import ModelProto

from export.checks.agreement import detect_all
from export.checks.latency import check_latency, create_inference_call
from export.checks.result import CheckResult
from export.frames import sample_evenly
from export.graph.baselines import get_baseline_name, save_baseline
from export.precision.accuracy import AccuracyCheck
from export.precision.calibration import CalibrationData
from export.precision.fp16 import to_fp16
from export.precision.int8 import calibrate_activations, simulate_in_float, to_int8
from export.precision.sensitivity import rank_by_sensitivity
from serve.base.console import log
from serve.base.counts import format_count
from serve.detections import Detections
from serve.model.card import ONNX_FILE, Device, ModelCard, Precision
from serve.runtimes import Graph, open_runtime
from serve.runtimes.loading import LoadedModel
from serve.runtimes.openvino_runtime import OpenVinoRuntime

# The number of most sensitive blocks that stay in float, for each attempt.
FLOAT_BLOCK_COUNTS = (0, 3, 6, 10)
RANKING_FRAMES = 16


def get_graph_name(precision: Precision, device: Device) -> str:
    """Return the file name of a graph in the model directory. Only INT8 has separate graphs for CPU and GPU."""
    if precision == "fp32":
        return ONNX_FILE
    return "model.int8-cpu.onnx" if (precision, device) == ("int8", "cpu") else f"model.{precision}.onnx"


class Quantizer:
    """Converts, checks and writes FP16 and INT8 graphs for a model directory that contains the FP32 graph."""

    def __init__(self, directory: Path, card: ModelCard, baseline: ModelProto, data: CalibrationData) -> None:
        self.card = card
        self.data = data
        self._directory = directory
        self._baseline = baseline
        self._fp32_model = onnx.load(directory / ONNX_FILE)
        self._converted: dict[str, tuple[ModelProto, CheckResult]] = {}

    @cached_property
    def accuracy(self) -> AccuracyCheck:
        """The accuracy check. It runs FP32 on all test frames, so it is created on first use."""
        log.info("Running the FP32 reference on %s and augmented copies", format_count(len(self.data.test), "frame"))
        return AccuracyCheck(self._fp32, self.data)

    @cached_property
    def _fp32(self) -> LoadedModel:
        return LoadedModel(self.card, open_runtime(Graph(self._directory / ONNX_FILE, self.card.head), "openvino"))

    def get_accuracy_result(self, precision: Precision, device: Device) -> CheckResult:
        """Return the accuracy result of the graph for `precision` and `device`, converting it on first use."""
        return self._get_or_convert(precision, device)[1]

    def measure_latency(self, precision: Precision) -> CheckResult:
        """Compare the CPU graph's latency with FP32's. A CPU that emulates `precision` is slower in it."""
        load = partial(create_inference_call, frame=self.data.test[0].pixels)
        with self._load_graph(self._get_or_convert(precision, "cpu")[0], precision) as model:
            return check_latency(partial(load, model.runtime), partial(load, self._fp32.runtime))

    def write_graph(self, precision: Precision, device: Device) -> None:
        """Write the graph for `precision` and `device`, and a baseline converted in the same way."""
        file = self._directory / get_graph_name(precision, device)
        if file.exists():
            return
        model, result = self._get_or_convert(precision, device)
        onnx.save(model, file)
        if precision == "fp16":
            baseline = to_fp16(self._baseline)
        else:
            # Only its structure and speed matter, so one calibration frame is enough.
            statistics = calibrate_activations(self._baseline, [self.data.test[0].pixels], device)
            baseline = to_int8(self._baseline, statistics, device, result.figures["float_blocks"])
        save_baseline(baseline, self._directory, file.name)

    def remove_graph(self, precision: Precision, device: Device) -> None:
        """Delete the graph for `precision` and `device`, and its baseline."""
        for name in (get_graph_name(precision, device), get_baseline_name(get_graph_name(precision, device))):
            (self._directory / name).unlink(missing_ok=True)

    def _get_or_convert(self, precision: Precision, device: Device) -> tuple[ModelProto, CheckResult]:
        name = get_graph_name(precision, device)
        if name not in self._converted:
            log.info("Converting to %s for %ss", precision.upper(), device.upper())
            if precision == "int8":
                self._converted[name] = self._convert_to_int8(device)
            else:
                model = to_fp16(self._fp32_model)
                self._converted[name] = model, self._check_accuracy(model, "fp16")
        return self._converted[name]

    def _convert_to_int8(self, device: Device) -> tuple[ModelProto, CheckResult]:
        """Quantize to INT8, keeping more of the sensitive blocks in float after each failed accuracy check."""
        inputs = self.data.create_calibration_inputs(self._fp32)
        statistics = calibrate_activations(self._fp32_model, inputs, device)
        # A GPU's graph is simulated in float, because a CPU's integer kernels saturate on its 8-bit weights.
        precision: Precision = "int8" if device == "cpu" else "fp32"

        def prepare_graph(graph: ModelProto) -> ModelProto:
            return graph if device == "cpu" else simulate_in_float(graph)

        def detect_for_ranking(graph: ModelProto) -> list[Detections]:
            with self._load_graph(prepare_graph(graph), precision) as loaded:
                return detect_all(loaded, sample_evenly(inputs, RANKING_FRAMES))

        ranking: list[str] = []
        for count in FLOAT_BLOCK_COUNTS:
            if count:
                ranking = ranking or rank_by_sensitivity(self._fp32_model, statistics, device, detect_for_ranking)
                log.info("Retrying with the %d most sensitive blocks in float", count)
            model = to_int8(self._fp32_model, statistics, device, ranking[:count])
            result = self._check_accuracy(prepare_graph(model), precision)
            if not result.failed or not result.figures["confident"]:
                break
            log.info("  Accuracy check failed: %s", result.summary)
        return model, replace(result, figures=result.figures | {"float_blocks": ranking[:count]})

    def _check_accuracy(self, graph: ModelProto, precision: Precision) -> CheckResult:
        with self._load_graph(graph, precision) as loaded:
            return self.accuracy.compare_detections(self.accuracy.detect_test_sets(loaded), precision)

    @contextmanager
    def _load_graph(self, graph: ModelProto, precision: Precision) -> Iterator[LoadedModel]:
        with TemporaryDirectory(dir=self._directory) as temporary_directory:
            file = Path(temporary_directory, ONNX_FILE)
            onnx.save(graph, file)
            # Only a simulated GPU graph is loaded as fp32. Its box branch is quantized, so it has no sparse head.
            runtime = OpenVinoRuntime(Graph(file, self.card.head, precision), sparse=precision != "fp32")
            yield LoadedModel(self.card, runtime)
