"""Reference frames and PyTorch's outputs on them, stored in a model directory for verification without torch."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from serve.media.images import Pixels
from serve.model.decoding import Rows

REFERENCE_FILE = "reference/frames.npz"
# The number of frames that an FP32 export is checked on.
PARITY_FRAMES = 6
MAX_REFERENCE_FRAMES = 12


@dataclass(frozen=True)
class ReferenceData:
    """Letterboxed frames, and PyTorch's boxes for each before NMS."""

    inputs: list[Pixels]
    rows: list[Rows]

    def save(self, directory: Path) -> None:
        """Write the arrays into a model directory."""
        np.savez_compressed(directory / REFERENCE_FILE, *self.inputs, *self.rows)

    @classmethod
    def load(cls, directory: Path) -> "ReferenceData":
        """Read the arrays from a model directory."""
        with np.load(directory / REFERENCE_FILE, allow_pickle=False) as archive:
            arrays = [archive[f"arr_{i}"] for i in range(len(archive))]
        return cls(arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :])
