"""The TensorRT runtime. Each concurrent frame has its own CUDA stream, so that copies overlap with inference."""

import ctypes
import math
import weakref
from queue import SimpleQueue
from typing import Any

import numpy as np
import tensorrt as trt
from numpy.typing import NDArray

from serve.base.errors import LowsightError
from serve.media.images import Pixels
from serve.media.resize import get_image_size
from serve.model.decoding import Rows, candidate_rows, select_top_anchors
from serve.model.letterbox import to_float_nchw
from serve.runtimes import nvidia
from serve.runtimes.base import Graph, Session

INPUT_NAME = "images"
ANCHORS_OUTPUT = "anchors"
"""The output of an engine that leaves top-k to the host: (1, 4 + classes, anchors), with boxes as corners."""
# cudaStreamCaptureModeThreadLocal and cudaStreamNonBlocking: other threads keep working during a capture.
_THREAD_LOCAL = 1
_NON_BLOCKING = 1
# cudaMemcpyKind.
_HOST_TO_DEVICE = 1
_DEVICE_TO_HOST = 2
MIN_TENSORRT_VERSION = (10, 0)


class TensorRtRuntime:
    """Runs an engine that `lowsight verify` built and checked."""

    name = "tensorrt"
    streams = 2

    @staticmethod
    def require_working() -> None:
        """Raise `LowsightError` if TensorRT is too old or the CUDA runtime is missing, before an engine is built."""
        if nvidia.get_tensorrt_version() < MIN_TENSORRT_VERSION:
            raise LowsightError(
                f"Lowsight needs TensorRT 10 or later, but found {trt.__version__}. "
                "On a Jetson, upgrade to JetPack 6.1 or later. Elsewhere, run `pip install --upgrade tensorrt`."
            )
        nvidia.load_cuda_runtime()

    def __init__(self, graph: Graph) -> None:
        self._head = graph.head
        # Polygraphy's loader would let the engine file run host code.
        self._logger = trt.Logger(trt.Logger.ERROR)
        self._loader = trt.Runtime(self._logger)
        self._engine = self._loader.deserialize_cuda_engine(graph.file.read_bytes())
        if self._engine is None:
            raise LowsightError(f"TensorRT cannot load {graph.file}. Delete it, and run `lowsight verify` again.")
        names = map(self._engine.get_tensor_name, range(self._engine.num_io_tensors))
        self._output = next(name for name in names if name != INPUT_NAME)

    def session(self, input_wh: tuple[int, int] | None, streams: int) -> Session:
        """Create `streams` execution contexts. Each accepts any input size in the engine's profile."""
        idle_contexts: SimpleQueue[_ExecutionContext] = SimpleQueue()
        for _ in range(streams):
            idle_contexts.put(_ExecutionContext(self._engine, self._output))
        to_rows = select_top_anchors if self._output == ANCHORS_OUTPUT else candidate_rows

        def run_inference(image: Pixels, min_score: float) -> Rows:
            context = idle_contexts.get()
            try:
                return to_rows(context.infer(image), self._head, min_score)
            finally:
                idle_contexts.put(context)

        return run_inference


class _ExecutionContext:
    """An execution context and CUDA stream, with buffers for the largest input and a graph for the current shape."""

    def __init__(self, engine: Any, output: str) -> None:
        self._context = engine.create_execution_context()
        self._names = (INPUT_NAME, output)
        self._stream = self._create_handle("cudaStreamCreateWithFlags", "cudaStreamDestroy", _NON_BLOCKING)
        self._context.set_input_shape(INPUT_NAME, engine.get_tensor_profile_shape(INPUT_NAME, 0)[-1])
        self._host_buffers = []
        self._device_buffers = []
        for name in self._names:
            count = math.prod(self._context.get_tensor_shape(name))
            pinned = self._create_handle("cudaMallocHost", "cudaFreeHost", ctypes.c_size_t(4 * count))
            self._host_buffers.append(
                np.ctypeslib.as_array(ctypes.cast(pinned, ctypes.POINTER(ctypes.c_float)), (count,))
            )
            self._device_buffers.append(self._create_handle("cudaMalloc", "cudaFree", ctypes.c_size_t(4 * count)))
            self._context.set_tensor_address(name, self._device_buffers[-1].value)
        self._input_wh: tuple[int, int] | None = None
        self._graph_finalizer: weakref.finalize | None = None

    def infer(self, image: Pixels) -> NDArray[np.float32]:
        """Run the engine on a letterboxed image. The returned buffer is valid until the next call."""
        is_new_shape = get_image_size(image) != self._input_wh
        if is_new_shape:
            self._set_input_shape(get_image_size(image))
        to_float_nchw(image[None], out=self._views[0])
        if is_new_shape:
            self._enqueue_inference()  # TensorRT must run a shape once before graph capture.
        else:
            _call_cuda("cudaGraphLaunch", self._graph if self._graph_finalizer else self._capture_graph(), self._stream)
        _call_cuda("cudaStreamSynchronize", self._stream)
        return self._views[1][0]

    def _set_input_shape(self, input_wh: tuple[int, int]) -> None:
        if self._graph_finalizer:
            self._graph_finalizer()
        self._graph_finalizer = None
        if not self._context.set_input_shape(INPUT_NAME, (1, 3, *input_wh[::-1])):
            raise LowsightError("The engine does not accept an input of {}×{}.".format(*input_wh))
        shapes = [tuple(self._context.get_tensor_shape(name)) for name in self._names]
        self._views = [
            host[: math.prod(shape)].reshape(shape) for host, shape in zip(self._host_buffers, shapes, strict=True)
        ]
        self._input_wh = input_wh

    def _enqueue_inference(self) -> None:
        source, result = self._views
        self._copy_async(self._device_buffers[0], ctypes.c_void_p(source.ctypes.data), source.nbytes, _HOST_TO_DEVICE)
        if not self._context.execute_async_v3(self._stream.value):
            raise LowsightError("TensorRT could not run the engine. Run `lowsight verify` on this machine.")
        self._copy_async(ctypes.c_void_p(result.ctypes.data), self._device_buffers[1], result.nbytes, _DEVICE_TO_HOST)

    def _copy_async(self, destination: ctypes.c_void_p, source: ctypes.c_void_p, size: int, kind: int) -> None:
        _call_cuda("cudaMemcpyAsync", destination, source, ctypes.c_size_t(size), kind, self._stream)

    def _capture_graph(self) -> ctypes.c_void_p:
        captured = ctypes.c_void_p()
        self._graph = ctypes.c_void_p()
        _call_cuda("cudaStreamBeginCapture", self._stream, _THREAD_LOCAL)
        try:
            self._enqueue_inference()
        finally:
            _call_cuda("cudaStreamEndCapture", self._stream, ctypes.byref(captured))
        _call_cuda("cudaGraphInstantiateWithFlags", ctypes.byref(self._graph), captured, ctypes.c_ulonglong(0))
        _call_cuda("cudaGraphDestroy", captured)
        self._graph_finalizer = self._register_finalizer("cudaGraphExecDestroy", self._graph)
        return self._graph

    def _create_handle(self, create_function: str, release_function: str, argument: object) -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        _call_cuda(create_function, ctypes.byref(handle), argument)
        self._register_finalizer(release_function, handle)
        return handle

    def _register_finalizer(self, release_function: str, handle: ctypes.c_void_p) -> weakref.finalize:
        finalizer = weakref.finalize(self, _call_cuda, release_function, handle)
        finalizer.atexit = False  # The CUDA runtime may already be unloaded at exit.
        return finalizer


def _call_cuda(function: str, *arguments: object) -> None:
    if status := getattr(nvidia.load_cuda_runtime(), function)(*arguments):
        raise LowsightError(f"{function} failed with CUDA error {status}. Check the GPU's driver and free memory.")
