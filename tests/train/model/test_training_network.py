import pytest
import torch

from train.model.batch import Batch
from train.model.criterion import Criterion
from train.model.network import build_model
from train.model.training_network import TrainingNetwork
from train.recipes import resolve_config


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return build_model("yolov10n", ["car", "bus"]).train().to(memory_format=torch.channels_last)


def build_batch(count):
    torch.manual_seed(1)
    low = torch.rand(count, 3, 2) * 60
    objects = torch.cat([low, low + 8 + 28 * torch.rand(count, 3, 2), torch.randint(2, (count, 3, 1))], 2)
    return Batch(torch.rand(count, 3, 96, 128), objects[:, 1:].contiguous(), objects[:, :1], objects[:, :0])


def compute_losses_and_gradients(model, network, batch):
    model.zero_grad()
    loss, parts = Criterion(model, resolve_config({"data": ".", "epochs": 5}))(network(batch.images), batch)
    loss.backward()
    return parts, {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("fraction", [1.0, 0.25])
def test_only_nms_free_head_gradients_differ_from_ultralytics(model, fraction):
    _, stock = compute_losses_and_gradients(model, model, build_batch(8))
    _, actual = compute_losses_and_gradients(model, TrainingNetwork(model, fraction), build_batch(8))
    changed = {name for name in stock if (actual[name] - stock[name]).norm() > 1e-2 * stock[name].norm() + 1e-3}
    assert (
        actual.keys() == stock.keys() and all("one2one" in name for name in changed) and bool(changed) == (fraction < 1)
    )


@pytest.mark.parametrize(("count", "expected_count"), [(1, 1), (4, 1), (5, 2), (8, 2)])
def test_nms_free_loss_uses_only_the_labels_of_its_images(model, count, expected_count):
    batch = build_batch(count)
    network = TrainingNetwork(model, 0.25)
    assert len(network(batch.images)["one2one"]["scores"]) == expected_count
    (expected, _), _ = compute_losses_and_gradients(model, network, batch)
    for relabelled, is_same in [(slice(expected_count, None), True), (expected_count - 1, False)]:
        objects = batch.objects.clone()
        objects[relabelled] = 0
        (loss, _), _ = compute_losses_and_gradients(model, network, batch._replace(objects=objects))
        assert torch.equal(loss, expected) == is_same
