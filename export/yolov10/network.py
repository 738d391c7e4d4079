"""YOLOv10 as an ultralytics PyTorch model: export preparation, reference inference, and the stock baseline."""

from copy import deepcopy
from typing import Any

import torch

from serve.base.environment import configure_ultralytics_environment
from serve.media.images import Pixels
from serve.model.decoding import Head, Rows, candidate_rows
from serve.model.letterbox import MAX_DETECTIONS, to_float_nchw

# ultralytics makes the class branches as wide as the number of classes, but no wider than this.
MAX_CLASS_BRANCH_WIDTH = 100


def build_baseline(architecture: str, class_count: int, class_branch_width: int) -> Any:
    """Build a stock YOLOv10 with random weights from ultralytics' model YAML, as the baseline for an export.

    Stock fine-tuning keeps the pretrained class branches: a 3-class yolov10n has 80 channels there, not 64.
    The baseline gets its width in the same way, so only a width that stock ultralytics can produce will match.
    """
    configure_ultralytics_environment()
    from ultralytics.nn.tasks import DetectionModel

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = DetectionModel(f"{architecture}.yaml", nc=class_count, verbose=False)
        if get_class_branch_width(model) != class_branch_width <= MAX_CLASS_BRANCH_WIDTH:
            model.load(DetectionModel(f"{architecture}.yaml", nc=class_branch_width, verbose=False), verbose=False)
        _binarize_weights(model)
        _calibrate_batch_norm(model)
    return model.eval()


def get_class_branch_width(model: Any) -> int:
    """Return the number of channels that feed the class scores."""
    head = model.model[-1]
    return (head.one2one_cv3 or head.cv3)[0][-1].in_channels


def _binarize_weights(model: Any) -> None:
    """Reduce each layer's weights to two values. Latency is unchanged, and the graph compresses tenfold."""
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d) and module.weight.requires_grad:
            module.weight.data = module.weight.data.abs().mean() * module.weight.data.sign()


def _calibrate_batch_norm(model: Any) -> None:
    """Fit the BatchNorm statistics. Otherwise activations decay to denormals and ties, which distort the timing."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.rand(2, 3, 128, 128))


def prepare_for_export(model: Any, head: Head, is_dynamic: bool) -> torch.nn.Module:
    """Return a fused copy with one head, and with the flags that ultralytics' exporter sets."""
    network = deepcopy(model).float().eval().requires_grad_(False)
    network.end2end = head == "nms-free"
    network.fuse(verbose=False)
    head_module = network.model[-1]
    head_module.format = "onnx"
    head_module.dynamic = is_dynamic
    head_module.shape = None
    head_module.max_det = MAX_DETECTIONS
    head_module.agnostic_nms = False
    head_module.xyxy = False
    for module in network.modules():
        if hasattr(module, "export"):
            module.export = True  # Besides the head, SPPF reads it: otherwise it splits each MaxPool in two.
        if hasattr(module, "inplace"):
            module.inplace = False  # Checkpoints differ in this, and it changes which shapes the exporter folds.
        if hasattr(module, "forward_split"):
            module.forward = module.forward_split
    return network


def compute_reference_rows(model: Any, head: Head, inputs: list[Pixels]) -> list[Rows]:
    """Run the unfused PyTorch model on letterboxed `inputs`, so that the parity check also covers fusion.

    The boxes are returned before NMS, which would amplify rounding differences.
    """
    network = deepcopy(model).float().eval()
    network.end2end = head == "nms-free"
    with torch.no_grad():
        outputs = [network(torch.from_numpy(to_float_nchw(frame[None])))[0][0].numpy() for frame in inputs]
    return [candidate_rows(output, head, 0)[:MAX_DETECTIONS] for output in outputs]
