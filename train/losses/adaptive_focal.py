"""Adaptive Focal Loss (Xiao, Kong, Zong and Yang), reconstructed from the paper's prose."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from torch.nn.functional import logsigmoid

from train.losses.ranks import sum_each

P_HAT_MOMENTUM = 0.95
FIXED_ALPHA = 0.25
FIXED_GAMMA = 2.0
# (P+N)/P is in the thousands for a dense detector; this power brings it to about 2.
SOFT_ALPHA_POWER = 0.1


class AdaptiveFocalLoss(nn.Module):
    """Returns one loss for each logit, given targets in [0, 1]. Any target above 0 is a positive.

    Args:
        form: "paper" is the published loss on hard labels, scaled so that a positive weighs 1; with both options
            off it is focal loss. "soft" keeps soft targets and reweights positives only; with both options off
            it is binary cross-entropy.
        adaptive_alpha: balance positives and negatives by their counts in the batch.
        adaptive_gamma: focus by γ = −ln p̂, where p̂ is a moving average of the positives' probability.
    """

    p_hat: Tensor

    def __init__(
        self, form: Literal["soft", "paper"] = "soft", adaptive_alpha: bool = True, adaptive_gamma: bool = True
    ) -> None:
        super().__init__()
        if form not in ("soft", "paper"):
            raise ValueError(f"form must be 'soft' or 'paper', got {form!r}.")
        self.form = form
        self.adaptive_alpha = adaptive_alpha
        self.adaptive_gamma = adaptive_gamma
        self.register_buffer("p_hat", torch.tensor(0.5))

    @property
    def gamma(self) -> Tensor:
        """The current focusing exponent, γ."""
        if self.adaptive_gamma:
            return -self.p_hat.clamp(min=1e-6).log()
        return torch.full_like(self.p_hat, FIXED_GAMMA if self.form == "paper" else 0.0)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of each logit. In training mode, also update p̂."""
        if logits.shape != targets.shape:
            raise ValueError(
                f"logits and targets must have the same shape, got {tuple(logits.shape)} and {tuple(targets.shape)}. "
                "Convert class indices to one-hot targets."
            )
        # On a GPU, this check would synchronise with the host. The tolerance allows for rounding in soft targets.
        if targets.is_cpu and ((targets < 0) | (targets > 1.01)).any():
            raise ValueError(f"targets must be from 0 to 1, got {targets.min():g} to {targets.max():g}. Rescale them.")
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        positive = targets > 0
        p = logits.detach().sigmoid()
        positives, negatives, p_sum = sum_each(positive, ~positive, p * positive, over_ranks=self.training)
        if self.training:
            # The mean is over positives, because negatives would dominate it. A batch without positives is skipped,
            # and so is an FP16 overflow: GradScaler skips that step, but a NaN in p̂ would be permanent.
            batch_p = torch.where((positives > 0) & p_sum.isfinite(), p_sum / positives.clamp(min=1), self.p_hat)
            self.p_hat.lerp_(batch_p.to(self.p_hat.dtype), 1 - P_HAT_MOMENTUM)
        odds = positives.clamp(min=1) / negatives.clamp(min=1)
        if self.form == "paper":
            return self._compute_paper_loss(logits, positive, odds)
        weight = self._compute_soft_weight(p, positive, odds)
        return weight * cross_entropy(logits, targets.to(p.dtype), reduction="none")

    def _compute_paper_loss(self, logits: Tensor, positive: Tensor, odds: Tensor) -> Tensor:
        correct_logit = torch.where(positive, logits, -logits)
        if self.adaptive_alpha:
            alpha = torch.where(positive, 1.0, odds)  # (P+N)/P and (P+N)/N, both divided by the first.
        else:
            alpha = torch.where(positive, FIXED_ALPHA, 1 - FIXED_ALPHA)
        # (1 − p_c)^γ through logarithms, because the power has an infinite slope at 0 when γ < 1.
        focus = (self.gamma * logsigmoid(-correct_logit)).exp()
        return -alpha * focus * logsigmoid(correct_logit)

    def _compute_soft_weight(self, p: Tensor, positive: Tensor, odds: Tensor) -> Tensor:
        focus = (1 - p).clamp(min=1e-6) ** self.gamma
        mean_focus = (focus * positive).sum() / positive.sum().clamp(min=1)
        alpha = (1 + 1 / odds) ** SOFT_ALPHA_POWER if self.adaptive_alpha else 1.0
        return torch.where(positive, alpha * focus / mean_focus.clamp(min=1e-30), 1.0)
