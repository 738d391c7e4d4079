"""ONNX Runtime, on the CPU or through its CUDA or TensorRT provider."""

import io
import threading
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import cache
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from serve.base.environment import get_cpu_count
from serve.base.errors import LowsightError
from serve.media.images import Pixels
from serve.model.decoding import Rows, candidate_rows
from serve.model.letterbox import to_float_nchw
from serve.runtimes.base import MAX_CPU_STREAMS, Graph, Session

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
LOG_LEVEL_ERROR = 3
LOG_LEVEL_FATAL = 4
# A convolution, because a simpler operator runs without cuDNN.
_PROBE_GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
probe (float[1, 1, 4, 4] images) => (float[1, 1, 3, 3] sums) <float[1, 1, 2, 2] ones = {1, 1, 1, 1}>
{ sums = Conv(images, ones) }
"""


class OnnxRuntime:
    """ONNX Runtime on the CPU."""

    name = "onnxruntime"
    providers: tuple[str, ...] = (CPU,)

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._on_gpu = self.providers != (CPU,)
        self.streams = 2 if self._on_gpu else min(get_cpu_count(), MAX_CPU_STREAMS)

    def session(self, input_wh: tuple[int, int] | None, streams: int) -> Session:
        """Create an inference session for `input_wh`, or for a dynamic shape if None."""
        options = ort.SessionOptions()
        options.log_severity_level = LOG_LEVEL_ERROR
        # Each calling thread also computes, so the pool has one thread fewer than this.
        options.intra_op_num_threads = max(1, get_cpu_count() - streams + 1)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.disable_quant_qdq", str(int(self._graph.precision != "int8")))
        for dimension, pixels in zip(("width", "height"), input_wh or (), strict=False):
            options.add_free_dimension_override_by_name(dimension, pixels)
        providers = [(name, self._get_provider_options(name)) for name in self.providers]
        session = ort.InferenceSession(self._graph.file, options, providers=providers)
        # ONNX Runtime silently falls back to the CPU, both at creation and after a run-time error.
        session.disable_fallback()
        if session.get_providers()[0] != self.providers[0]:
            raise LowsightError(f"ONNX Runtime could not start {self.providers[0]}. Check CUDA, or change --runtime.")
        run_bound = create_io_binding_runner(session, "cuda") if self._on_gpu else None

        def run_inference(image: Pixels, min_score: float) -> Rows:
            images = to_float_nchw(image[None])
            output = run_bound(images) if run_bound else session.run(None, {"images": images})[0]
            return candidate_rows(output[0], self._graph.head, min_score)

        return run_inference

    def _get_provider_options(self, provider: str) -> dict[str, Any]:
        precision = self._graph.precision
        if provider == TENSORRT:
            return {"trt_fp16_enable": precision == "fp16", "trt_int8_enable": precision == "int8"}
        # TF32 has a 10-bit mantissa, so it would not give the requested float32 precision.
        return {"use_tf32": "0"} if provider == CUDA else {}


class CudaRuntime(OnnxRuntime):
    """ONNX Runtime on an NVIDIA GPU."""

    name = "cuda"
    providers: tuple[str, ...] = (CUDA,)

    @classmethod
    def require_working(cls) -> None:
        """Raise an error that names the missing library, unless the provider can run a convolution."""
        if problem := probe_provider(cls.providers[0]):
            raise LowsightError(
                f"ONNX Runtime cannot use {cls.providers[0]}: {problem}. "
                'Run: pip uninstall onnxruntime; pip install "onnxruntime-gpu[cuda,cudnn]"'
            )


class OrtTensorRtRuntime(CudaRuntime):
    """ONNX Runtime's TensorRT provider, which builds an engine of its own at each start."""

    name = "onnxruntime-tensorrt"
    providers = (TENSORRT, CUDA)


def create_io_binding_runner(session: Any, device: str) -> Callable[[NDArray[np.float32]], NDArray[np.float32]]:
    """Return an inference function that reuses each thread's buffers on `device` until the input shape changes."""
    thread_local = threading.local()

    def infer(images: NDArray[np.float32]) -> NDArray[np.float32]:
        if getattr(thread_local, "shape", None) != images.shape:
            thread_local.shape = images.shape
            thread_local.input = ort.OrtValue.ortvalue_from_numpy(images, device, 0)
            thread_local.binding = session.io_binding()
            thread_local.binding.bind_ortvalue_input("images", thread_local.input)
            thread_local.binding.bind_output("output0", device, 0)
        thread_local.input.update_inplace(images)
        session.run_with_iobinding(thread_local.binding)
        return thread_local.binding.copy_outputs_to_cpu()[0]

    return infer


@cache
def probe_provider(provider: str) -> str | None:
    """Run a test graph on `provider`, and return the error message or None.

    `get_available_providers` is not enough, because it lists a provider even if its libraries are missing.
    """
    import onnx.parser

    if provider not in ort.get_available_providers():
        return "the installed package is not the GPU build"
    options = ort.SessionOptions()
    options.log_severity_level = LOG_LEVEL_FATAL
    # ONNX Runtime prints errors to standard output, where `verify` writes its JSON.
    with redirect_stdout(io.StringIO()) as captured_output:
        try:
            ort.preload_dlls()  # The dynamic loader does not search pip's CUDA and cuDNN packages.
            if provider == TENSORRT:
                with suppress(ImportError):
                    import tensorrt  # noqa: F401  Likewise, this loads pip's TensorRT libraries.
            probe = onnx.parser.parse_model(_PROBE_GRAPH).SerializeToString()
            session = ort.InferenceSession(probe, options, providers=[provider])
            session.disable_fallback()
            session.run(None, {"images": np.ones((1, 1, 4, 4), np.float32)})
        except Exception as error:  # ONNX Runtime's exceptions have no common base class.
            return str(error).strip()
    if session.get_providers()[0] != provider:
        return captured_output.getvalue().strip("*\n ").partition("\n")[0] or "CUDA or cuDNN did not load"
    return None
