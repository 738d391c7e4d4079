"""Verification of a model directory on the current machine, without torch."""

import platform
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from export.checks.agreement import check_agreement, detect_all
from export.checks.graph import check_graph
from export.checks.latency import check_latency, create_inference_call
from export.checks.parity import check_parity
from export.checks.result import CheckResult, Verification, log_check_result, merge_results
from export.checks.tensorrt_fit import check_tensorrt_fit
from export.deploy.engine import TopK, build_engine
from export.graph.baselines import extract_baselines
from export.reference import REFERENCE_FILE, ReferenceData
from serve.base.console import log
from serve.base.environment import get_cpu_count
from serve.base.errors import LowsightError
from serve.base.files import create_file_atomically, write_bytes
from serve.inference.detector import Detector
from serve.media.resize import get_image_size
from serve.model.card import ONNX_FILE, ModelCard
from serve.model.decoding import EVALUATION_CONF
from serve.model.letterbox import MAX_DETECTIONS
from serve.runtimes import Graph, Runtime, RuntimeName, nvidia, open_runtime, require_runtime
from serve.runtimes.loading import LoadedModel, get_onnx_filename, list_compatible_runtimes, resolve_graph


def verify_model(
    directory: Path, card: ModelCard, runtime_names: Sequence[RuntimeName] | None = None, top_k: TopK | None = None
) -> Verification:
    """Check the outputs on each of `runtime_names` (default: all available), and the latency on the first."""
    names = runtime_names or list_compatible_runtimes(card)
    files = list(dict.fromkeys([ONNX_FILE, *card.graphs.values()]))
    card.verify_files(directory, [REFERENCE_FILE, *files])
    reference = ReferenceData.load(directory)
    frame = reference.inputs[0]
    input_wh = get_image_size(frame)
    for name in names:
        require_runtime(name)
    if "tensorrt" in names:
        ensure_engine(directory, card, top_k)
    graphs = [replace(resolve_graph(directory, card, name), digest=None) for name in names]
    runtimes = [open_runtime(graph, name) for graph, name in zip(graphs, names, strict=True)]
    results = {}

    def record_result(name: str, result: CheckResult) -> None:
        results[name] = log_check_result(name, result)

    with extract_baselines(directory, card, files) as baselines:
        graph_results = {name: check_graph(directory / name, baselines[name], input_wh) for name in files}
        record_result("graph", merge_results(graph_results, "files"))
        baseline_file = baselines[get_onnx_filename(card, names[0])]
        if names[0] == "tensorrt":
            engine_file = graphs[0].file.with_suffix(".baseline")
            if top_k or not engine_file.exists():
                write_bytes(engine_file, build_engine(baseline_file, card, input_wh, top_k, engine_file))
            baseline_file = engine_file
        baseline = open_runtime(replace(graphs[0], file=baseline_file), names[0])
        load = partial(create_inference_call, frame=frame)
        record_result("latency", check_latency(partial(load, runtimes[0]), partial(load, baseline)))

    fp32_runtimes = [runtime for runtime, graph in zip(runtimes, graphs, strict=True) if graph.precision == "fp32"]
    reduced_runtimes = [runtime for runtime in runtimes if runtime not in fp32_runtimes]
    record_result("parity", _check_parity(fp32_runtimes or [_open_fp32(directory, card)], card, reference))
    if reduced_runtimes:
        record_result("precision", _check_precision(reduced_runtimes, _open_fp32(directory, card), card, reference))
    if "gpu" in card.graphs:
        record_result("tensorrt_fit", check_tensorrt_fit(directory / card.graphs["gpu"]))
    machine = {"system": platform.system(), "processor": platform.machine(), "cores": get_cpu_count()}
    gpu_info = nvidia.get_gpu_info()
    return Verification(results, list(names), machine | {"gpu": gpu_info.name if gpu_info else None})


def ensure_engine(directory: Path, card: ModelCard, top_k: TopK | None = None) -> None:
    """Build the engine for this GPU and TensorRT version if it is missing. It is kept only if its outputs pass."""
    require_runtime("tensorrt")
    graph = resolve_graph(directory, card, "tensorrt")
    if graph.file.exists() and top_k is None:
        return
    card.verify_files(directory, [REFERENCE_FILE])
    reference = ReferenceData.load(directory)
    log.info("Building an engine for %s. That can take ten minutes on a Jetson.", nvidia.get_device_label())
    input_wh = get_image_size(reference.inputs[0])
    with create_file_atomically(graph.file) as temporary_path:
        temporary_path.write_bytes(build_engine(directory / card.graphs["gpu"], card, input_wh, top_k, graph.file))
        engine = open_runtime(replace(graph, file=temporary_path), "tensorrt")
        if graph.precision == "fp32":
            result = _check_parity([engine], card, reference)
        else:
            result = _check_precision([engine], _open_fp32(directory, card), card, reference)
        if not result.passed:
            advice = "Try --runtime cuda" if graph.precision == "fp32" else "Export again with --gpu-precision fp32"
            raise LowsightError(f"The new engine failed verification and was deleted: {result.summary}. {advice}.")


def _open_fp32(directory: Path, card: ModelCard) -> Runtime:
    return open_runtime(Graph(directory / ONNX_FILE, card.head), "openvino")


def _check_parity(runtimes: Sequence[Runtime], card: ModelCard, reference: ReferenceData) -> CheckResult:
    min_threshold = min([card.thresholds.conf, *card.thresholds.by_class.values()])
    first = reference.inputs[0]
    results = {}
    for runtime in runtimes:
        # Videos use a session with a static shape and images one with a dynamic shape, so both are checked.
        static_session = runtime.session(get_image_size(first), streams=1)
        dynamic_session = runtime.session(None, streams=1)
        actual = [static_session(first, 0), *(dynamic_session(frame, 0) for frame in reference.inputs[1:] or [first])]
        expected = [reference.rows[0], *(reference.rows[1:] or reference.rows)]
        results[runtime.name] = check_parity([rows[:MAX_DETECTIONS] for rows in actual], expected, min_threshold)
    return merge_results(results, "runtimes", "on ")


def _check_precision(
    runtimes: Sequence[Runtime], fp32: Runtime, card: ModelCard, reference: ReferenceData
) -> CheckResult:
    """Compare `runtimes` with the FP32 graph. The stored PyTorch boxes are unsuitable, because they precede NMS."""
    first = reference.inputs[:1]
    others = reference.inputs[1:] or reference.inputs
    fp32_model = LoadedModel(card, fp32)
    expected = detect_all(fp32_model, first + others)
    thresholds = Detector(fp32_model).thresholds
    results = {}
    for runtime in runtimes:
        detector = Detector(LoadedModel(card, runtime), EVALUATION_CONF)
        actual = [*detector.map(first), *map(detector, others)]  # Static and dynamic shapes.
        results[runtime.name] = check_agreement(actual, expected, thresholds, card.input.size, allow_noise=True)
    return merge_results(results, "runtimes", "on ")
