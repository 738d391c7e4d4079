from copy import deepcopy

import pytest
import torch

from train.fit import step_graphs
from train.fit.step_graphs import StepGraphs
from train.model import assigner
from train.model.batch import Batch
from train.model.criterion import Criterion
from train.model.network import build_model
from train.model.training_network import TrainingNetwork
from train.recipes import resolve_config


def make_random_batch(side, boxes):
    low = torch.rand(4, boxes, 2) * (side - 40)
    objects = torch.cat([low, low + 4 + 36 * torch.rand(4, boxes, 2), torch.randint(2, (4, boxes, 1))], 2)
    return Batch(torch.rand(4, 3, side, side), objects[:, 1:], objects[:, :1], objects[:, 1:2]).pad_to_power_of_two()


def build_step(model):
    criterion = Criterion(model, resolve_config({"data": ".", "epochs": 5}))
    criterion.start_epoch(1)

    def step(batch):
        loss, parts = criterion(TrainingNetwork(model, 0.25)(batch.images), batch)
        loss.backward()
        return parts

    return step, criterion


def test_a_step_never_reads_a_value_back_from_the_device():
    model = build_model("yolov10n", ["car", "bus"]).train()
    strides = model.model[-1].stride
    model.to("meta").model[-1].stride = strides
    # Tensors on this device have no values, so anything that a CUDA graph cannot replay raises.
    parts = build_step(model)[0](Batch(*(tensor.to("meta") for tensor in make_random_batch(64, 3))))
    assert parts.is_meta and parts.shape == (2, 3)


@pytest.mark.parametrize(("object_count", "fits"), [(30, True), (600, False)])
def test_a_crowded_batch_does_not_fit_a_graph_on_a_small_gpu(monkeypatch, object_count, fits):
    monkeypatch.setattr(assigner, "get_gpu_memory", lambda _: 8e9)
    images = torch.empty(8, 3, 640, 640, device="meta")
    boxes = torch.empty(8, object_count, 5, device="meta")
    batch = Batch(images, boxes, boxes[:, :0], boxes[:, :0])
    assert assigner.fits_in_memory(batch.pair_count, images.device) == fits


def test_a_step_that_needs_half_of_the_gpu_is_never_captured(monkeypatch):
    monkeypatch.setattr(step_graphs, "get_gpu_memory", lambda _: 8e9)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 4e9)
    graphs = StepGraphs()
    batch = make_random_batch(64, 3)
    assert [graphs.run_step(lambda _: "plain", batch, None) for _ in range(3)] == ["plain"] * 3


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")
def test_replayed_steps_give_the_losses_and_gradients_of_eager_steps():
    torch.manual_seed(0)
    model = build_model("yolov10n", ["car", "bus"]).train().cuda()
    replica = deepcopy(model)
    graphs = StepGraphs()
    eager, criterion = build_step(model)
    replayed, replica_criterion = build_step(replica)
    for side, boxes in [(128, 5), (160, 9), (128, 90)] * 4:
        batch = make_random_batch(side, boxes).to(torch.device("cuda"))
        torch.testing.assert_close(graphs.run_step(replayed, batch, None), eager(batch), rtol=1e-3, atol=1e-4)
    assert all(graphs._graphs.values())
    eager_gradient, replayed_gradient = (
        torch.cat([p.grad.flatten() for p in m.parameters() if p.grad is not None]) for m in (model, replica)
    )
    assert (eager_gradient - replayed_gradient).norm() < 0.01 * eager_gradient.norm()
    torch.testing.assert_close(replica_criterion.state_dict(), criterion.state_dict(), rtol=1e-3, atol=1)
