"""The result type of `export`. This module imports no training library, so it loads quickly."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from export.checks.result import Verification
from serve.model.card import ModelCard

Format = Literal["onnx", "openvino", "tensorrt"]
PrecisionOption = Literal["auto", "fp32", "fp16", "int8"]


@dataclass(frozen=True)
class ExportResult:
    """An exported model directory in which no check failed. It can be used as a path."""

    folder: Path
    card: ModelCard
    """The contents of model.json: class names, input size, head, precision and thresholds."""
    verification: Verification
    """The contents of verify.json."""
    engine_verification: Verification | None = None
    """The checks on the TensorRT engine, if one was built."""

    def __fspath__(self) -> str:
        return str(self.folder)

    def __str__(self) -> str:
        return str(self.folder)
