import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from serve.model.card import Tuning
from serve.model.decoding import HEADS
from serve.model.letterbox import MAX_DETECTIONS
from train.model.checkpoint import Checkpoint
from train.model.network import build_model
from train.model.runtime import RUNS_BEFORE_CAPTURE, CheckpointRuntime

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")


@pytest.fixture(scope="module")
def checkpoint():
    torch.manual_seed(0)
    model = build_model("yolov10n", ["car", "bus"])
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    model.train()(torch.rand(2, 3, 128, 128))  # With fitted batch-norm statistics, the output depends on the image.
    return Checkpoint(model.eval(), "yolov10n", ["car", "bus"], Tuning(imgsz=128))


def generate_image(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


class HostOperations(TorchDispatchMode):
    """Records the operations on host memory, which a CUDA graph cannot capture."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if any(isinstance(leaf, torch.Tensor) and leaf.is_cpu for leaf in tree_leaves((args, kwargs, result))):
            self.operations.append(function)
        return result


@pytest.mark.parametrize("head", HEADS)
def test_after_warming_up_nothing_is_copied_between_the_cpu_and_the_device(checkpoint, head):
    runtime = CheckpointRuntime(checkpoint, head, torch.device("cpu"))
    runtime._network.to("meta")
    for layer in runtime._network.modules():
        if hasattr(layer, "anchors") and hasattr(layer, "stride"):
            layer.stride = layer.stride.new_tensor([8.0, 16.0, 32.0], device="cpu")
    source = torch.zeros(128, 160, 3, dtype=torch.uint8, device="meta")
    with HostOperations() as first:
        runtime.forward(source)
    with HostOperations() as second:
        runtime.forward(source)
    assert first.operations and not second.operations


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("head", HEADS)
def test_a_captured_graph_gives_the_eager_result_after_other_sizes_have_run(checkpoint, head):
    runtime = CheckpointRuntime(checkpoint, head, torch.device("cuda", 0))
    wide, tall, any_size = (runtime.session(size, 1) for size in ((192, 128), (128, 256), None))
    for seed in range(RUNS_BEFORE_CAPTURE + 3):
        for session, size in ((wide, (192, 128)), (tall, (128, 256))):
            rows = session(generate_image(*size, seed), 0.0)
            assert len(rows) >= 300
            np.testing.assert_allclose(rows, any_size(generate_image(*size, seed), 0.0), atol=1e-3)


def test_the_nms_free_head_returns_as_many_rows_as_its_export(checkpoint):
    session = CheckpointRuntime(checkpoint, "nms-free", torch.device("cpu")).session(None, 1)
    assert len(session(generate_image(256, 256), 0.0)) == MAX_DETECTIONS
