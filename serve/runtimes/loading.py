"""Loading of a model directory on a runtime."""

import threading
from functools import lru_cache
from pathlib import Path

from serve.base.console import log
from serve.base.errors import LowsightError
from serve.model.card import OPENVINO_FILE, ModelCard
from serve.runtimes import RUNTIMES, RuntimeName, list_available_runtimes, nvidia, open_runtime, require_runtime
from serve.runtimes.base import Graph, Runtime, Session

# Each compiled session holds a copy of the weights. Tiling and motion crops use up to 12 for one image size.
MAX_CACHED_SESSIONS = 16


class LoadedModel:
    """A model that is ready to run: its card, its runtime, and a cache of compiled sessions."""

    def __init__(self, card: ModelCard, runtime: Runtime) -> None:
        self.card = card
        self.runtime = runtime
        self._compile_session = lru_cache(MAX_CACHED_SESSIONS)(runtime.session)
        self._compile_lock = threading.Lock()

    @classmethod
    def from_directory(
        cls, directory: Path, name: RuntimeName | None = None, card: ModelCard | None = None
    ) -> "LoadedModel":
        """Load `directory` on the runtime `name`, with no fallback. If `name` is None, use the fastest ready one."""
        card = card or ModelCard.load(directory)
        name = name or _select_runtime(directory, card)
        require_runtime(name)
        graph = resolve_graph(directory, card, name)
        if not graph.file.exists():
            raise LowsightError(
                f"{directory} has no engine for this GPU and TensorRT. Run `lowsight verify {directory}`."
            )
        return cls(card, open_runtime(graph, name))

    def get_session(self, input_wh: tuple[int, int] | None, streams: int) -> Session:
        """Return the session for `input_wh`, or for a dynamic shape if None. It is compiled on first use."""
        with self._compile_lock:
            return self._compile_session(input_wh, streams)


def get_onnx_filename(card: ModelCard, name: RuntimeName) -> str:
    """Return the name of the ONNX file for the device of the runtime `name`."""
    device = RUNTIMES[name].device
    if device not in card.graphs:
        raise LowsightError(f"The model has no graph for a {device.upper()}. Export it again without --format.")
    return card.graphs[device]


def resolve_graph(directory: Path, card: ModelCard, name: RuntimeName) -> Graph:
    """Return the graph that the runtime `name` loads from `directory`. A TensorRT engine may not exist yet."""
    filename = get_onnx_filename(card, name)
    file = directory / filename
    digest = card.files[filename]
    if name == "tensorrt":
        file = nvidia.get_engine_path(directory, digest)
    elif name == "openvino" and OPENVINO_FILE in card.files:
        file = directory / OPENVINO_FILE
    return Graph(file, card.head, card.get_precision(RUNTIMES[name].device), digest)


def list_compatible_runtimes(card: ModelCard) -> list[RuntimeName]:
    """Return the available runtimes for whose device the model has a graph, fastest first."""
    return [name for name in list_available_runtimes() if RUNTIMES[name].device in card.graphs] or ["openvino"]


def _select_runtime(directory: Path, card: ModelCard) -> RuntimeName:
    fastest, *fallbacks = list_compatible_runtimes(card)
    if fallbacks and not resolve_graph(directory, card, fastest).file.exists():
        log.warning("TensorRT would be faster. To build and check its engine, run `lowsight verify %s`.", directory)
        return fallbacks[0]
    return fastest
