"""Discovery of NVIDIA's libraries and identification of GPU models, without a GPU."""

import ctypes
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest

from serve.base.environment import disable_runtime_telemetry
from serve.runtimes import nvidia

disable_runtime_telemetry()
from serve.runtimes import onnx_runtime  # noqa: E402


def create_fake_driver(multiprocessors, gigabytes):
    def set_output(result, value):
        getattr(result, "_obj", result).value = value

    return SimpleNamespace(
        cuInit=lambda _: 0,
        cuDeviceGet=lambda *_: 0,
        cuDeviceGetName=lambda name, *_: set_output(name, b"Orin"),
        cuDeviceGetAttribute=lambda count, attribute, _: set_output(count, {16: multiprocessors}[attribute]),
        cuDeviceTotalMem_v2=lambda memory, _: set_output(memory, int(gigabytes * 2**30)),
    )


def test_each_orin_model_has_its_own_engine(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorrt", SimpleNamespace(__version__="10.3.0"))
    monkeypatch.setattr(nvidia, "get_gpu_info", nvidia.get_gpu_info.__wrapped__)

    def get_engine_for_device(*device):
        monkeypatch.setattr(ctypes, "CDLL", lambda _: create_fake_driver(*device))
        return nvidia.get_engine_path(tmp_path, "0" * 64)

    assert len({get_engine_for_device(8, 7.4), get_engine_for_device(8, 15.3), get_engine_for_device(16, 61.4)}) == 3
    assert get_engine_for_device(8, 7.4) == get_engine_for_device(8, 7.6)


@pytest.mark.skipif(not find_spec("nvidia"), reason="pip's CUDA libraries are not installed")
def test_pip_cuda_runtime_exports_every_called_function():
    source = Path(nvidia.__file__).with_name("tensorrt_runtime.py").read_text(encoding="utf-8")
    functions = set(re.findall(r'"(cuda[A-Z]\w+)"', source))
    assert len(functions) > 10 and all(hasattr(nvidia.load_cuda_runtime(), name) for name in functions)


def test_probe_succeeds_on_cpu_provider():
    assert onnx_runtime.probe_provider.__wrapped__(onnx_runtime.CPU) is None


@pytest.mark.parametrize("pip_has_cudnn", [True, False])
def test_cuda_probe_fails_without_cudnn(pip_has_cudnn, monkeypatch, capsys):
    loaded = []

    def preload_dlls():
        print("Something that must stay out of verify's JSON")
        loaded.extend(["cudnn"] * pip_has_cudnn)

    def create_session(model, *_, providers):
        def run(*_):
            if onnx.load_from_string(model).graph.node[0].op_type == "Conv" and not loaded:
                raise RuntimeError("libcudnn.so.9: cannot open shared object file")

        return SimpleNamespace(run=run, disable_fallback=lambda: None, get_providers=lambda: providers)

    monkeypatch.setattr(onnx_runtime.ort, "get_available_providers", lambda: [onnx_runtime.CUDA])
    monkeypatch.setattr(onnx_runtime.ort, "preload_dlls", preload_dlls)
    monkeypatch.setattr(onnx_runtime.ort, "InferenceSession", create_session)
    error_message = onnx_runtime.probe_provider.__wrapped__(onnx_runtime.CUDA)
    assert error_message is None if pip_has_cudnn else "libcudnn" in error_message
    assert not capsys.readouterr().out
