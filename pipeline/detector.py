"""`lowsight.Detector`."""

from collections.abc import Sequence
from os import PathLike

import serve
from pipeline.api import wrap_public_api
from pipeline.models import load_model
from serve.runtimes import RuntimeName
from serve.runtimes.loading import LoadedModel


class Detector(serve.Detector):
    """Detects objects in images, videos and streams. It is thread-safe.

    Args:
        model: a model directory, a run, a checkpoint, or a name such as "yolov10n". All but the first need PyTorch.
        conf: the score threshold. Default: the model's thresholds.
        runtime: the inference runtime for a model directory. Default: the fastest available.
        classes: the class names to report. Default: all.
        tile: also run on full-resolution tiles of large images, to detect small objects.
    """

    @wrap_public_api
    def __init__(
        self,
        model: str | PathLike | LoadedModel,
        conf: float | None = None,
        runtime: RuntimeName | None = None,
        classes: Sequence[str] | None = None,
        tile: bool = False,
    ) -> None:
        loaded = model if isinstance(model, LoadedModel) else load_model(model, runtime)
        super().__init__(loaded, conf, None, classes, tile)
