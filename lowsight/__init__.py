"""Fine-tune, export and run YOLOv10 on night, fog and underwater footage.

    import lowsight

    run = lowsight.train(data="frames", epochs=10, out="run")
    lowsight.export("run", out="model")
    detections = lowsight.Detector("model")("night.jpg")

Each name is imported on first use, so inference with an exported model never loads PyTorch.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.check import check as check
    from pipeline.detector import Detector as Detector
    from pipeline.evaluate import evaluate as evaluate
    from pipeline.export import export as export
    from pipeline.label import label as label
    from pipeline.search import search as search
    from pipeline.train import train as train
    from pipeline.watch import watch as watch
    from serve import Detections as Detections
    from serve import LowsightError as LowsightError
    from train.losses import AdaptiveFocalLoss as AdaptiveFocalLoss
    from train.losses import SmoothCIoULoss as SmoothCIoULoss
    from train.model.ultralytics_trainer import DetectionTrainer as DetectionTrainer

    __version__: str

_MODULES = {
    "AdaptiveFocalLoss": "train.losses",
    "DetectionTrainer": "train.model.ultralytics_trainer",
    "Detections": "serve",
    "Detector": "pipeline.detector",
    "LowsightError": "serve",
    "SmoothCIoULoss": "train.losses",
    "check": "pipeline.check",
    "evaluate": "pipeline.evaluate",
    "export": "pipeline.export",
    "label": "pipeline.label",
    "search": "pipeline.search",
    "train": "pipeline.train",
    "watch": "pipeline.watch",
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name == "__version__":
            from importlib.metadata import version

            return version("lowsight")
        if name not in _MODULES:
            raise AttributeError(f"module 'lowsight' has no attribute {name!r}")
        from lowsight._packages import import_package_module

        return globals().setdefault(name, getattr(import_package_module(_MODULES[name]), name))

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
