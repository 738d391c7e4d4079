"""The interface that every runtime implements."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from serve.media.images import Pixels
from serve.model.card import Precision
from serve.model.decoding import Head, Rows

Session = Callable[[Pixels, float], Rows]
"""Runs inference on a letterboxed (H, W, 3) uint8 image with a minimum score. Thread-safe."""

# More concurrent frames only add memory, because video decoding becomes the bottleneck.
MAX_CPU_STREAMS = 4


@dataclass(frozen=True)
class Graph:
    """A model file for a runtime to load, with the metadata needed to decode its output."""

    file: Path
    head: Head
    precision: Precision = "fp32"
    digest: str | None = None
    """The file's hash, which is the key of the compiled-model cache. None disables caching."""


class Runtime(Protocol):
    """A `Graph` loaded by an inference library. The class is constructed from the graph alone."""

    name: str
    streams: int
    """The number of concurrent frames that gives the highest throughput."""

    def session(self, input_wh: tuple[int, int] | None, streams: int) -> Session:
        """Compile for `input_wh`, or for a dynamic shape if None, and for `streams` concurrent callers."""
