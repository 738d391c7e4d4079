"""The device, precision and processes that a run trains on."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar, cast

import torch
from torch import distributed

from serve.base.counts import format_count
from serve.base.environment import get_cpu_count
from serve.base.errors import LowsightError
from train.environment import enlarge_kernel_caches, get_torchrun_ranks

Result = TypeVar("Result")

# From malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


@dataclass(frozen=True)
class Hardware:
    """This process's device, mixed-precision dtype and rank in distributed training."""

    device: torch.device
    dtype: torch.dtype
    rank: int = 0
    world_size: int = 1
    local_processes: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def autocast(self) -> torch.autocast:
        """Return the mixed-precision context, which is disabled in float32."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def wait_for_all(self) -> None:
        """Wait until every training process has reached this point."""
        if self.world_size > 1:
            distributed.barrier()

    def broadcast_from_main(self, compute: Callable[[], Result]) -> Result:
        """Call `compute` on rank 0, and broadcast its result to every rank."""
        values = [compute() if self.is_main else None]
        if self.world_size > 1:
            distributed.broadcast_object_list(values)
        return cast(Result, values[0])

    def __str__(self) -> str:
        is_cuda = self.device.type == "cuda"
        threads = format_count(torch.get_num_threads(), "CPU thread")
        name = torch.cuda.get_device_name(self.device) if is_cuda else threads
        processes = f"{self.world_size} processes, each with " if self.world_size > 1 else ""
        return f"{processes}{name}, {str(self.dtype).removeprefix('torch.')}"


@contextmanager
def initialize_hardware(device_name: str, precision: str) -> Iterator[Hardware]:
    """Select the device and dtype, and join the process group if torchrun started this process."""
    rank, world_size, local_rank, local_processes = get_torchrun_ranks()
    device = select_device(device_name, local_rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(max(1, get_cpu_count() // local_processes))
    _keep_freed_memory()
    enlarge_kernel_caches()
    if world_size > 1:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        dtype = torch.float32 if precision == "fp32" else _select_fastest_dtype(device)
        yield Hardware(device, dtype, rank, world_size, local_processes)
    finally:
        if world_size > 1:
            distributed.destroy_process_group()


def select_device(name: str, local_rank: int = 0) -> torch.device:
    """Resolve `name`, which is "auto", "cpu", "cuda" or "cuda:N", to an available device."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or local_rank)
    if index >= torch.cuda.device_count():
        available = format_count(torch.cuda.device_count(), "CUDA device")
        raise LowsightError(f"CUDA device {index} is needed, but torch reports {available}. Use --device cpu.")
    return torch.device("cuda", index)


def _keep_freed_memory() -> None:
    """Stop glibc from returning large allocations to the OS, which causes page faults in every training step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _select_fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    # Without these instructions bfloat16 is emulated, and slower than float32.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
