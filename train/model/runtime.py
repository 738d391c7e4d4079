"""Running a checkpoint with PyTorch, behind the same interface as an exported model."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from serve.media.images import Pixels
from serve.model.card import ModelCard
from serve.model.decoding import Head, Rows, candidate_rows
from serve.model.letterbox import InputSize, round_up_side
from serve.runtimes import Session
from serve.runtimes.loading import LoadedModel
from train.model.checkpoint import Checkpoint, load_checkpoint
from train.model.hardware import select_device
from train.model.network import SingleHead

WARMUP_RUNS = 3
# Capturing a CUDA graph costs about this many eager runs, so a rare input size is never captured.
RUNS_BEFORE_CAPTURE = 8
# cuDNN plans each convolution again in every new thread, which takes seconds for each input size.
_GPU_THREAD = ThreadPoolExecutor(1)


def load_for_detection(path: Path, head: Head | None = None, size: InputSize | None = None) -> LoadedModel:
    """Load a checkpoint file, by default with the head and input size that it was trained for."""
    return prepare_for_detection(load_checkpoint(path), head, size)


def prepare_for_detection(
    checkpoint: Checkpoint, head: Head | None = None, size: InputSize | None = None, device: torch.device | None = None
) -> LoadedModel:
    """Wrap a copy of the checkpoint's current weights as a model that `Detector` can run."""
    tuning = checkpoint.tuning
    head = head or tuning.head
    size = size or round_up_side(tuning.imgsz)
    card = ModelCard.from_checkpoint(checkpoint.path, checkpoint.architecture, checkpoint.names, tuning, head, size)
    return LoadedModel(card, CheckpointRuntime(checkpoint, head, device or select_device("auto")))


class CheckpointRuntime:
    """Runs in float32 on a CPU. On CUDA it runs in float16, and replays a CUDA graph for each fixed input size."""

    streams = 1

    def __init__(self, checkpoint: Checkpoint, head: Head, device: torch.device) -> None:
        checkpoint.require_head(head)
        self._head = head
        self._device = device
        self._lock = threading.Lock()
        self.name = "PyTorch on CUDA, in half precision" if device.type == "cuda" else "PyTorch on the CPU"
        self._network = SingleHead(checkpoint.model, head).to(device).to(memory_format=torch.channels_last)

    def session(self, input_wh: tuple[int, int] | None, streams: int) -> Session:
        """Return a function that runs one letterboxed image of size `input_wh`, or of any size if that is None."""
        infer: Callable[[Tensor], Tensor] = self.forward
        run_counter = count()

        def compute_output(image: Pixels) -> np.ndarray:
            nonlocal infer
            with self._lock:
                if next(run_counter) == RUNS_BEFORE_CAPTURE and self._device.type == "cuda" and input_wh:
                    infer = self._capture_graph(input_wh)
                return infer(torch.from_numpy(image).to(self._device)).cpu().numpy()

        def run_image(image: Pixels, min_score: float) -> Rows:
            on_gpu = self._device.type == "cuda"
            output = _GPU_THREAD.submit(compute_output, image).result() if on_gpu else compute_output(image)
            return candidate_rows(output, self._head, min_score)

        return run_image

    @torch.no_grad()
    def forward(self, image: Tensor) -> Tensor:
        """Return the network's output for one letterboxed image on the device."""
        return self._network(image[None].permute(0, 3, 1, 2).float() / 255)[0]

    def _capture_graph(self, input_wh: tuple[int, int]) -> Callable[[Tensor], Tensor]:
        with torch.cuda.device(self._device):
            static_input = torch.zeros(*input_wh[::-1], 3, dtype=torch.uint8, device=self._device)
            # The warm-up also caches the anchors. Building them copies from the host, which a capture forbids.
            for _ in range(WARMUP_RUNS):
                self.forward(static_input)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                static_output = self.forward(static_input)

        # The graph reads these anchors, so they must outlive the head's cache.
        def replay_graph(image: Tensor, _anchors: object = self._network.anchors) -> Tensor:
            static_input.copy_(image)
            graph.replay()
            return static_output

        return replay_graph
