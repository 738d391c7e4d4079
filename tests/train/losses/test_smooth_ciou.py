import copy
import math

import pytest
import torch

from train.losses import SmoothCIoULoss


def generate_box_pairs(count=500):
    generator = torch.Generator().manual_seed(0)
    corners, sides = (scale * torch.rand(2, count, 2, generator=generator, dtype=torch.float64) for scale in (30, 40))
    return torch.cat([corners, corners + sides + 1], -1).unbind()


def test_loss_matches_formula():
    predicted = torch.tensor([[0.0, 0, 4, 2]])
    target = torch.tensor([[1.0, 0, 5, 4]])
    iou = 6 / 18
    r = 2 / 41
    k = 0.01
    theta = math.atan(1) - math.atan(2)
    v = 4 * theta**2 / math.pi**2
    expected = 1 - iou + (2 * math.sqrt(k * r) - k) + (v / (1 - iou + v)) ** 0.75 * v / (1 + abs(theta))
    assert SmoothCIoULoss(knee=k)(predicted, target).item() == pytest.approx(expected, rel=1e-5)


def test_each_switch_changes_only_its_own_term():
    plain, distance, aspect, both = (
        SmoothCIoULoss(*switches, knee=0.01)(*generate_box_pairs()) for switches in ((0, 0), (1, 0), (0, 1), (1, 1))
    )
    assert not torch.allclose(distance, plain) and not torch.allclose(aspect, plain)
    assert torch.allclose(both - plain, (distance - plain) + (aspect - plain))


def test_gradcheck_passes_without_detached_alpha():
    predicted, target = generate_box_pairs(20)
    loss = SmoothCIoULoss(knee=0.02, detach_alpha=False).eval()
    assert torch.autograd.gradcheck(loss, (predicted.requires_grad_(), target))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"knee": 0.01}, {"detach_alpha": False}, {"average_alpha": True}])
@pytest.mark.parametrize(
    ("predicted", "target"),
    [
        pytest.param([], [], id="absent"),
        pytest.param([[10, 10, 600, 500]], [[10, 10, 600, 500]], id="identical"),
        pytest.param([[20, 20, 40, 40]], [[10, 10, 50, 50]], id="concentric"),
        pytest.param([[5, 5, 6, 6]], [[5, 5, 6, 6]], id="one-pixel"),
        pytest.param([[5, 5, 6, 6]], [[0, 0, 640, 9]], id="one-pixel-in-large"),
        pytest.param([[5, 5, 5, 5]], [[4, 4, 6, 6]], id="empty"),
    ],
)
def test_gradients_stay_finite(predicted, target, options, dtype):
    predicted, target = (torch.tensor(boxes, dtype=dtype).reshape(-1, 4) for boxes in (predicted, target))
    loss = SmoothCIoULoss(**options)(predicted.requires_grad_(), target)
    loss.sum().backward()
    assert loss.isfinite().all() and predicted.grad.isfinite().all()


def test_fitted_knee_is_the_requested_quantile():
    loss = SmoothCIoULoss()
    predicted, target = generate_box_pairs(3000)
    loss(predicted, target)
    loss.fit_knee(0.7)
    assert loss.get_fraction_past_knee() == pytest.approx(0.3, abs=0.02)
    smoothed = SmoothCIoULoss(aspect=False, knee=loss.knee.item())(predicted, target)
    is_reduced = smoothed < SmoothCIoULoss(False, False)(predicted, target) - 1e-9
    assert is_reduced.float().mean() == pytest.approx(0.3, abs=0.02)


def test_alpha_average_has_momentum_and_updates_only_in_training():
    loss = SmoothCIoULoss(average_alpha=True)
    predicted, target = generate_box_pairs()
    loss(predicted, target)
    first = loss.mean_alpha.item()
    loss(target, target)
    assert loss.mean_alpha.item() == pytest.approx(0.95 * first, rel=1e-3)
    loss.eval()(predicted, target)
    assert loss.mean_alpha.item() == pytest.approx(0.95 * first, rel=1e-3)


@pytest.mark.parametrize("weight_shape", [(500,), (500, 1)])
def test_weights_of_either_shape_apply_box_by_box(weight_shape):
    predicted, target = generate_box_pairs()
    weight = torch.linspace(0, 1, 500).double()
    losses = SmoothCIoULoss()(predicted.requires_grad_(), target)
    expected = torch.dot(losses, weight)
    weight = weight.view(weight_shape)
    iou = 1 - losses
    for total in ((losses * weight).sum(), (weight * losses).sum(), ((1.0 - iou) * weight).sum()):
        assert type(total) is torch.Tensor and total.requires_grad
        torch.testing.assert_close(total, expected)


@pytest.mark.parametrize("shapes", [[(5, 4), (1, 4)], [(5, 1, 4), (5, 4)], [(5, 6), (5, 6)], [(5, 4), (5, 4), (5, 1)]])
def test_wrong_shapes_are_refused(shapes):
    with pytest.raises(ValueError, match="shape"):
        SmoothCIoULoss()(*map(torch.ones, shapes))


def test_a_batch_with_nan_boxes_does_not_affect_later_batches():
    predicted, target = generate_box_pairs()
    loss = SmoothCIoULoss(average_alpha=True)
    assert loss(predicted * math.nan, target).isnan().all()
    assert torch.equal(loss(predicted, target), SmoothCIoULoss(average_alpha=True)(predicted, target))


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda losses: losses[losses > -1], id="mask"),
        pytest.param(lambda losses: losses.clamp(max=1), id="clamp"),
        pytest.param(lambda losses: losses**2, id="power"),
        pytest.param(lambda losses: -losses, id="negation"),
        pytest.param(lambda losses: torch.exp(losses.float()), id="function"),
        pytest.param(lambda losses: copy.deepcopy(losses.detach()), id="copy"),
    ],
)
def test_transformed_losses_do_not_broadcast_against_a_column(transform):
    predicted, target = generate_box_pairs(5)
    losses = transform(SmoothCIoULoss()(predicted.requires_grad_(), target))
    weight = torch.arange(1, 6, dtype=losses.dtype)[:, None]
    expected = losses.unsqueeze(-1) * weight
    for actual in (losses * weight, weight * losses, torch.mul(weight, losses), losses.clone().mul_(weight)):
        assert torch.equal(actual, expected)
    assert (weight / losses).shape == (weight - losses).shape == (5, 1)


def test_losses_are_saved_as_a_plain_tensor(tmp_path):
    losses = SmoothCIoULoss()(*generate_box_pairs(5)).detach()
    torch.save(losses, tmp_path / "losses.pt")
    loaded = torch.load(tmp_path / "losses.pt", weights_only=True)
    assert type(loaded) is torch.Tensor and torch.equal(loaded, losses)


@pytest.mark.parametrize("quantile", [70, 0, -0.5, math.nan])
def test_quantile_out_of_range_is_refused(quantile):
    with pytest.raises(ValueError, match="quantile"):
        SmoothCIoULoss().fit_knee(quantile)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_module_can_be_cast_to_another_dtype(dtype):
    predicted, target = (boxes.to(dtype) for boxes in generate_box_pairs())
    expected = SmoothCIoULoss(average_alpha=True)(predicted, target)
    assert torch.allclose(SmoothCIoULoss(average_alpha=True).to(dtype)(predicted, target), expected, atol=0.01)
