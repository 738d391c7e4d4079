"""A simulation of TensorRT and CUDA on ONNX Runtime and host memory. It tests only Lowsight's resource handling."""

import ctypes
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np

from serve.runtimes.onnx_runtime import ort


class Cuda:
    """Work is queued until the stream is synchronised, or recorded while it is captured."""

    def __init__(self):
        self.allocations = {}
        self.queue = []
        self.launches = 0

    def cudaMalloc(self, result, size):
        result._obj.value = ctypes.addressof(memory := ctypes.create_string_buffer(size.value))
        self.allocations[result._obj.value] = memory

    def cudaStreamCreateWithFlags(self, result, _):
        self.cudaMalloc(result, ctypes.c_size_t(1))

    def cudaFree(self, handle):
        del self.allocations[handle.value]

    def cudaMemcpyAsync(self, destination, source, size, kind, stream):
        self.queue.append(lambda: ctypes.memmove(destination, source, size.value))

    def cudaStreamSynchronize(self, _):
        while self.queue:
            self.queue.pop(0)()

    def cudaStreamBeginCapture(self, *_):
        assert not self.queue

    def cudaStreamEndCapture(self, _, result):
        work = self.queue
        self.queue = []
        result._obj.value = id(work)
        self.allocations[id(work)] = work

    def cudaGraphInstantiateWithFlags(self, result, graph, _):
        work = list(self.allocations[graph.value])
        result._obj.value = id(work)
        self.allocations[id(work)] = work

    def cudaGraphLaunch(self, graph, _):
        self.queue = self.queue + self.allocations[graph.value]
        self.launches += 1

    cudaMallocHost = cudaMalloc
    cudaFreeHost = cudaStreamDestroy = cudaGraphDestroy = cudaGraphExecDestroy = cudaFree


class Context:
    def __init__(self, session, cuda):
        self.session = session
        self.cuda = cuda
        self.addresses = {}
        self.shapes = {}
        self.set_tensor_address = self.addresses.__setitem__
        self.get_tensor_shape = self.shapes.get
        self.output = session.get_outputs()[0].name

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape
        self.shapes[self.output] = self.session.run(None, {name: np.zeros(shape, np.float32)})[0].shape
        return True

    def execute_async_v3(self, _):
        source, result = (
            np.ctypeslib.as_array(ctypes.cast(self.addresses[name], ctypes.POINTER(ctypes.c_float)), self.shapes[name])
            for name in ("images", self.output)
        )
        self.cuda.queue.append(lambda: np.copyto(result, self.session.run(None, {"images": source})[0]))
        return True


def create_tensorrt_mock(cuda, side):
    """Return a mock `tensorrt` module, in which a serialized engine is the bytes of its ONNX graph."""

    def deserialize_engine(data):
        session = ort.InferenceSession(data)
        return SimpleNamespace(
            num_io_tensors=2,
            get_tensor_name=["images", session.get_outputs()[0].name].__getitem__,
            get_tensor_profile_shape=lambda *_: [(1, 3, side, side)] * 3,
            create_execution_context=lambda: Context(session, cuda),
        )

    tensorrt = Mock(__version__="10.3.0", __spec__=ModuleSpec("tensorrt", None))
    tensorrt.Runtime.return_value.deserialize_cuda_engine = deserialize_engine
    return tensorrt
