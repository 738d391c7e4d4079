import math

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from torchvision.ops import sigmoid_focal_loss

from train.losses import AdaptiveFocalLoss

LOGITS = torch.tensor([1.0, -1.0, 0.5, -2.0, -3.0, 0.0])
TARGETS = torch.tensor([0.9, 0.4, 0, 0, 0, 0])


def test_paper_form_without_adaptation_equals_focal_loss():
    expected = sigmoid_focal_loss(LOGITS, (TARGETS > 0).float(), alpha=0.25, gamma=2)
    assert torch.allclose(AdaptiveFocalLoss("paper", False, False)(LOGITS, TARGETS), expected)


def test_the_papers_form_follows_its_formula():
    loss = AdaptiveFocalLoss("paper")
    values = loss(LOGITS.abs(), TARGETS)
    p = LOGITS.abs().sigmoid()
    p_hat = 0.95 * 0.5 + 0.05 * p[0].item()
    p_correct = torch.where(TARGETS > 0, p, 1 - p)
    alpha = torch.where(TARGETS > 0, 6 / 2, 6 / 4)
    assert loss.gamma.item() == pytest.approx(-math.log(p_hat))
    assert torch.allclose(values, -alpha / (6 / 2) * (1 - p_correct) ** -math.log(p_hat) * p_correct.log())


@pytest.mark.parametrize("adaptive_alpha", [False, True])
@pytest.mark.parametrize("adaptive_gamma", [False, True])
def test_the_soft_form_reweights_only_positives(adaptive_alpha, adaptive_gamma):
    values = AdaptiveFocalLoss("soft", adaptive_alpha, adaptive_gamma)(LOGITS, TARGETS)
    weights = values / cross_entropy(LOGITS, TARGETS, reduction="none")
    assert weights[2:].tolist() == [1, 1, 1, 1]
    assert weights[:2].mean().item() == pytest.approx(3**0.1 if adaptive_alpha else 1)
    assert (weights[1] > weights[0] + 0.01) == adaptive_gamma


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", ["soft", "paper"])
@pytest.mark.parametrize("targets", [[], [0, 0, 0], [1, 1, 1], [1, 0, 0], [0, 0, 1]])
def test_gradients_are_finite_for_saturated_logits(form, targets, dtype):
    logits = torch.tensor([200, 0, -200][: len(targets)], dtype=dtype, requires_grad=True)
    loss = AdaptiveFocalLoss(form)
    values = loss(logits, torch.tensor(targets, dtype=dtype))
    values.sum().backward()
    assert values.isfinite().all() and logits.grad.isfinite().all() and loss.gamma.isfinite()


def test_p_hat_ignores_validation_and_batches_without_objects():
    loss = AdaptiveFocalLoss()
    loss(LOGITS, torch.zeros(6))
    loss.eval()(LOGITS.abs(), TARGETS)
    assert loss.p_hat.item() == 0.5


@pytest.mark.parametrize("form", ["soft", "paper"])
@pytest.mark.parametrize("target_shape", [(3,), (3, 1)])
def test_targets_of_another_shape_are_refused(form, target_shape):
    with pytest.raises(ValueError, match="one-hot"):
        AdaptiveFocalLoss(form)(torch.zeros(3, 3), torch.ones(target_shape))


@pytest.mark.parametrize("form", ["soft", "paper"])
def test_a_batch_with_nan_logits_does_not_affect_later_batches(form):
    loss = AdaptiveFocalLoss(form)
    assert loss(torch.tensor([1.0, math.nan]), torch.tensor([1.0, 0])).isnan().any()
    torch.testing.assert_close(loss(LOGITS, TARGETS), AdaptiveFocalLoss(form)(LOGITS, TARGETS))


@pytest.mark.parametrize("targets", [255 * TARGETS, -TARGETS, (255 * TARGETS).byte()])
def test_targets_out_of_range_are_refused(targets):
    with pytest.raises(ValueError, match="from 0 to 1"):
        AdaptiveFocalLoss()(LOGITS, targets)
