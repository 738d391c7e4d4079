"""Replaying a training step as a CUDA graph: a small network's step is otherwise spent launching kernels."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from train.model.assigner import get_gpu_memory
from train.model.batch import Batch

MAX_GRAPHS = 16
# Graphs reserve a step's memory, and eager steps need the same amount again.
MAX_MEMORY_FRACTION = 1 / 3


class _CapturedStep(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: Batch
    result: Tensor


def _has_memory_for_graph(device: torch.device) -> bool:
    return torch.cuda.max_memory_allocated(device) <= MAX_MEMORY_FRACTION * get_gpu_memory(device)


class StepGraphs:
    """Runs a step eagerly for the first batch of each shape, and replays a CUDA graph for later ones."""

    def __init__(self) -> None:
        self._constants: Hashable = None
        self._graphs: dict[Hashable, _CapturedStep | None] = {}

    def run_step(self, step: Callable[[Batch], Tensor], batch: Batch, constants: Hashable) -> Tensor:
        """Return `step(batch)`. A graph freezes the Python values that `step` reads, so `constants` must hold them."""
        if constants != self._constants:
            self._constants = constants
            self._graphs = {}
        shapes = tuple(tensor.shape for tensor in batch)
        if shapes not in self._graphs:
            if len(self._graphs) < MAX_GRAPHS:
                self._graphs[shapes] = None
            return step(batch)
        if not self._graphs[shapes] and not _has_memory_for_graph(batch.images.device):
            return step(batch)
        captured = self._graphs[shapes] or self._capture_step(step, batch)
        self._graphs[shapes] = captured
        for static_input, new_input in zip(captured.batch, batch, strict=True):
            static_input.copy_(new_input)
        captured.graph.replay()
        return captured.result.clone()

    def _capture_step(self, step: Callable[[Batch], Tensor], batch: Batch) -> _CapturedStep:
        # The graphs never run at once, and a result is copied before the next one runs, so they can share memory.
        pool = next((other.graph.pool() for other in self._graphs.values() if other), None)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            return _CapturedStep(graph, batch, step(batch))
