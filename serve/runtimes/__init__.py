"""The registry of inference runtimes.

To add one, write a module here with a class that implements `Runtime`, and add an entry to `RUNTIMES`.
"""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from serve.base.console import warn_once
from serve.base.environment import disable_runtime_telemetry
from serve.base.errors import LowsightError
from serve.model.card import Device
from serve.runtimes import nvidia
from serve.runtimes.base import Graph, Runtime, Session

__all__ = ["Graph", "Runtime", "RuntimeName", "Session", "list_available_runtimes", "open_runtime", "require_runtime"]

RuntimeName = str
"""A key of `RUNTIMES`."""


@dataclass(frozen=True)
class RuntimeSpec:
    """The metadata of a runtime, available without importing its library, which is slow."""

    implementation: str
    """The `module.Class` within this package. A GPU runtime's class also has a static `require_working()`."""
    device: Device
    requires: tuple[str, ...]
    """The top-level packages that it imports. "package/pattern" also requires a matching file in the package."""
    install: str
    """The command that installs it."""
    automatic: bool = True
    """Whether it may be selected when the user specifies no runtime."""


_TENSORRT_INSTALL = (
    "pip install tensorrt polygraphy cuda-pathfinder nvidia-cuda-runtime (on a Jetson, see docs/jetson.md)"
)
_ORT_GPU_INSTALL = 'pip uninstall onnxruntime; pip install "onnxruntime-gpu[cuda,cudnn]"'
_ORT_GPU_REQUIREMENTS = ("onnxruntime/capi/*onnxruntime_providers_cuda*",)
# Fastest first. ONNX Runtime's TensorRT provider builds an unverified engine, so it is never selected automatically.
RUNTIMES: dict[RuntimeName, RuntimeSpec] = {
    "tensorrt": RuntimeSpec("tensorrt_runtime.TensorRtRuntime", "gpu", ("tensorrt", "polygraphy"), _TENSORRT_INSTALL),
    "cuda": RuntimeSpec("onnx_runtime.CudaRuntime", "gpu", _ORT_GPU_REQUIREMENTS, _ORT_GPU_INSTALL),
    "openvino": RuntimeSpec("openvino_runtime.OpenVinoRuntime", "cpu", ("openvino",), "pip install openvino"),
    "onnxruntime": RuntimeSpec("onnx_runtime.OnnxRuntime", "cpu", ("onnxruntime",), "pip install onnxruntime"),
    "onnxruntime-tensorrt": RuntimeSpec(
        "onnx_runtime.OrtTensorRtRuntime", "gpu", _ORT_GPU_REQUIREMENTS, _ORT_GPU_INSTALL, False
    ),
}


def list_available_runtimes() -> list[RuntimeName]:
    """Return the working runtimes that may be selected automatically, fastest first."""
    return [name for name, spec in RUNTIMES.items() if spec.automatic and _is_installed(spec) and _is_working(spec)]


def require_runtime(name: RuntimeName) -> None:
    """Raise a `LowsightError` that names the missing dependency, unless the runtime works on this machine."""
    if name not in RUNTIMES:
        raise LowsightError(f"There is no runtime {name!r}. Choose from: {', '.join(RUNTIMES)}.")
    spec = RUNTIMES[name]
    if not _is_installed(spec):
        problem = "needs an NVIDIA GPU with its driver, and" if spec.device == "gpu" else "is not installed. Run"
        raise LowsightError(f"The {name} runtime {problem}: {spec.install}")
    _require_working(spec)


def open_runtime(graph: Graph, name: RuntimeName) -> Runtime:
    """Load a graph on the named runtime."""
    require_runtime(name)
    return _import_runtime_class(RUNTIMES[name])(graph)


def _is_installed(spec: RuntimeSpec) -> bool:
    disable_runtime_telemetry()
    return all(map(_is_requirement_met, spec.requires)) and (spec.device == "cpu" or nvidia.get_gpu_info() is not None)


def _is_requirement_met(requirement: str) -> bool:
    package, _, pattern = requirement.partition("/")
    module_spec = find_spec(package)
    return module_spec is not None and (not pattern or any(Path(module_spec.origin or "").parent.glob(pattern)))


def _is_working(spec: RuntimeSpec) -> bool:
    try:
        _require_working(spec)
    except LowsightError as error:
        warn_once(f"Skipped a GPU runtime. {error}")
        return False
    return True


def _require_working(spec: RuntimeSpec) -> None:
    if spec.device == "gpu":
        try:
            _import_runtime_class(spec).require_working()  # type: ignore[attr-defined]
        except ImportError as error:
            raise LowsightError(f"A GPU library failed to load ({error}). Run: {spec.install}") from error


def _import_runtime_class(spec: RuntimeSpec) -> type:
    module, name = spec.implementation.split(".")
    return getattr(import_module(f"{__name__}.{module}"), name)
