"""Queries of the NVIDIA GPU, the CUDA runtime and TensorRT, and the naming of engine files."""

import ctypes
import math
import re
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from serve.base.errors import LowsightError

ENGINE_DIRECTORY = "tensorrt"
_MULTIPROCESSOR_COUNT = 16  # CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT in cuda.h.


class GpuInfo(NamedTuple):
    """Identifies a GPU model. The name is not enough: every Jetson Orin, from the Nano to the AGX, reports "Orin"."""

    name: str
    multiprocessors: int
    gigabytes: int


@cache
def get_gpu_info() -> GpuInfo | None:
    """Query the CUDA driver for the first GPU, or return None. TensorRT can be installed without a GPU."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    device = ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    multiprocessor_count = ctypes.c_int()
    memory_bytes = ctypes.c_size_t()
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(multiprocessor_count), _MULTIPROCESSOR_COUNT, device)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(memory_bytes), device)
    )
    if failed:
        return None
    # Round up, because the system reserves a variable amount of memory.
    return GpuInfo(name.value.decode(), multiprocessor_count.value, math.ceil(memory_bytes.value / 2**30))


@cache
def load_cuda_runtime() -> ctypes.CDLL:
    """Load the CUDA runtime library from wherever pip, conda, JetPack or the CUDA toolkit put it."""
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("cudart").abs_path)
    except DynamicLibNotFoundError as error:
        raise LowsightError(
            "TensorRT needs the CUDA runtime library, which was not found. "
            "Run `pip install nvidia-cuda-runtime`, or on a Jetson `sudo apt install nvidia-jetpack`."
        ) from error


def get_tensorrt_version() -> tuple[int, int]:
    """Return TensorRT's major and minor version."""
    import tensorrt

    major, minor = tensorrt.__version__.split(".")[:2]
    return int(major), int(minor)


def get_device_label() -> str:
    """Return a file name component for this GPU model and TensorRT version, to which an engine is specific."""
    import tensorrt

    gpu_info = get_gpu_info()
    assert gpu_info, "only the TensorRT runtime has engines, and it needs a GPU"
    label = f"{gpu_info.name} {gpu_info.multiprocessors}sm {gpu_info.gigabytes}gb trt{tensorrt.__version__}"
    return re.sub(r"[^a-z0-9.]+", "-", label.lower())


def get_engine_path(directory: Path, graph_digest: str) -> Path:
    """Return the path in `directory` of this machine's engine for the graph with `graph_digest`."""
    return directory / ENGINE_DIRECTORY / f"{get_device_label()}-{graph_digest[:12]}.engine"
