"""Checkpoints in ultralytics' format. Lowsight adds one key of plain data, so stock ultralytics can load them."""

import shutil
import zipfile
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from pydantic import ValidationError

from serve.base.errors import LowsightError, format_validation_error
from serve.base.files import create_file_atomically
from serve.model.card import Tuning
from serve.model.decoding import HEADS, Head
from train.model.ultralytics_api import ROOT, YAML, DetectionModel, torch_safe_load, v10Detect

FORMAT_VERSION = 2
DEFAULT_IMGSZ = 640
# The model size, by the first layer's channel count and the first stage's depth.
_SIZES = {(16, 1): "n", (32, 1): "s", (48, 2): "m", (64, 2): "b", (64, 3): "l", (80, 3): "x"}


@dataclass(frozen=True)
class Checkpoint:
    """A PyTorch model with its class names, and the head, input size and thresholds that training selected."""

    model: DetectionModel
    architecture: str
    names: list[str]
    tuning: Tuning
    path: Path | None = None
    """The file that it was loaded from."""

    @property
    def heads(self) -> tuple[Head, ...]:
        """The available heads. Fusing a model deletes one."""
        last_layer = self.model.model[-1]
        branches = {"nms-free": last_layer.one2one_cv2, "nms": last_layer.cv2}
        return tuple(head for head in HEADS if branches[head] is not None)

    def require_head(self, head: Head) -> None:
        """Raise `LowsightError` if fusing has deleted `head`."""
        if head not in self.heads:
            raise LowsightError(f"The checkpoint was fused, which removed its {head} head. Pass the other --head.")


def load_checkpoint(path: Path) -> Checkpoint:
    """Load a YOLOv10 checkpoint. Only allow-listed layer classes are unpickled."""
    if not zipfile.is_zipfile(path):
        raise LowsightError(f"{path} is not a PyTorch checkpoint, or is truncated. Copy or download it again.")
    contents = _load_restricted(path)
    model = contents.get("ema") or contents.get("model")
    if not isinstance(model, DetectionModel) or not isinstance(model.model[-1], v10Detect):
        raise LowsightError(f"{path} is not a YOLOv10 detector. Use yolov10n, s, m, b, l or x, or a fine-tune of one.")
    size = _SIZES.get((model.model[0].conv.out_channels, len(getattr(model.model[2], "m", ()))))
    if size is None:
        raise LowsightError(f"{path} has a modified architecture. Use a stock yolov10n, s, m, b, l or x.")
    if not all(tensor.isfinite().all() for tensor in model.state_dict().values()):
        raise LowsightError(f"{path} has NaN or infinite weights: its training diverged. Train it again.")
    names = [str(model.names[class_id]) for class_id in range(model.model[-1].nc)]
    if names == [str(class_id) for class_id in range(80)]:  # The YOLOv10 authors' COCO checkpoints.
        names = load_coco_names()
    return Checkpoint(model.float().eval(), f"yolov10{size}", names, _read_tuning(contents, path), path)


def load_coco_names() -> list[str]:
    """Return the class names of the pretrained weights."""
    return list(YAML.load(ROOT / "cfg/datasets/coco.yaml")["names"].values())


def _load_restricted(path: Path) -> dict:
    # ultralytics treats the path as an asset name: it removes apostrophes, and requires the suffix .pt.
    with TemporaryDirectory() as directory:
        temporary_path = Path(directory) / "checkpoint.pt"
        try:
            shutil.copyfile(path, temporary_path)
        except OSError as error:
            raise LowsightError(
                f"Cannot copy {path} to the temporary directory {Path(directory).parent}: {error.strerror}. "
                "If that disk is full, free some space, or set TMPDIR to a directory on another disk."
            ) from error
        try:
            return torch_safe_load(temporary_path, safe_only=True)[0]
        except Exception as error:
            raise LowsightError(
                f"{path} is damaged, or holds objects other than YOLOv10's layers, which could run code if loaded. "
                "Use a checkpoint from ultralytics, the YOLOv10 authors or Lowsight."
            ) from error


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Write a checkpoint that both Lowsight and stock ultralytics can load."""
    model = deepcopy(checkpoint.model).to("cpu", memory_format=torch.contiguous_format).requires_grad_(False)
    model.names = dict(enumerate(checkpoint.names))
    model.end2end = checkpoint.tuning.head == "nms-free"
    model.args = {"task": "detect", "imgsz": checkpoint.tuning.imgsz}
    metadata = {"format_version": FORMAT_VERSION, **checkpoint.tuning.model_dump(mode="json")}
    with create_file_atomically(path) as temporary_path:
        torch.save({"model": model, "train_args": model.args, "epoch": -1, "lowsight": metadata}, temporary_path)


def _read_tuning(contents: dict, path: Path) -> Tuning:
    metadata = dict(contents.get("lowsight") or {})
    if not metadata:
        imgsz = (contents.get("train_args") or {}).get("imgsz") or DEFAULT_IMGSZ
        return Tuning(imgsz=max(imgsz) if isinstance(imgsz, list | tuple) else imgsz)
    if metadata.pop("format_version", None) not in (1, FORMAT_VERSION):
        raise LowsightError(f"{path} was written by a newer Lowsight. Upgrade Lowsight to open it.")
    try:
        return Tuning.model_validate(metadata)
    except ValidationError as error:
        raise LowsightError(f"{path} has invalid metadata:\n{format_validation_error(error)}") from error
