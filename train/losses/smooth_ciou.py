"""Smooth CIoU: CIoU with a Huber-like distance term and a damped aspect term."""

import math

import torch
from torch import Tensor, nn

from train.losses.box_losses import BoxLosses
from train.losses.ranks import sum_each, sum_over_ranks

EPS = 1e-7
ALPHA_MOMENTUM = 0.95
# The histogram of r has logarithmic bins: fixed memory, no transfer to the host, and 2% precision for the knee.
R_BINS = 1024
R_DECADES = 8


class SmoothCIoULoss(nn.Module):
    """Returns one loss for each pair of xyxy boxes. With `distance` and `aspect` off it is 1 − CIoU.

    Args:
        distance: past the knee, the penalty grows with the centre distance instead of its square.
        aspect: damp the aspect penalty by β and flatten its weight α.
        knee: k, in units of r = ρ²/c². Overlapping boxes have r ≤ 0.25; see `fit_knee`.
        detach_alpha: treat α as a constant, as CIoU does.
        average_alpha: use a moving average of α, which is less noisy in small batches.
    """

    knee: Tensor
    mean_alpha: Tensor
    r_counts: Tensor

    def __init__(
        self,
        distance: bool = True,
        aspect: bool = True,
        knee: float = 0.3,
        detach_alpha: bool = True,
        average_alpha: bool = False,
    ) -> None:
        super().__init__()
        if not knee > 0:
            raise ValueError(f"knee must be positive, got {knee}.")
        self.distance = distance
        self.aspect = aspect
        self.detach_alpha = detach_alpha
        self.average_alpha = average_alpha
        self.register_buffer("knee", torch.tensor(float(knee)))
        self.register_buffer("mean_alpha", torch.tensor(-1.0))  # Negative until the first batch.
        self.register_buffer("r_counts", torch.zeros(R_BINS, dtype=torch.int64))

    def forward(self, predicted: Tensor, target: Tensor, counted: Tensor | None = None) -> Tensor:
        """Return the loss of each pair of xyxy boxes. The mask `counted` selects the pairs that update k and α."""
        if predicted.shape != target.shape or predicted.shape[-1:] != (4,):
            shapes = f"{tuple(predicted.shape)} and {tuple(target.shape)}"
            raise ValueError(f"predicted and target must have the same shape (..., 4), got {shapes}.")
        if counted is not None and counted.shape != predicted.shape[:-1]:
            raise ValueError(f"counted must have shape {tuple(predicted.shape[:-1])}, got {tuple(counted.shape)}.")
        # Squared pixel distances overflow half precision.
        dtype = torch.promote_types(predicted.dtype, torch.float32)
        low, high = predicted.to(dtype).chunk(2, -1)
        target_low, target_high = target.to(dtype).chunk(2, -1)
        wh = high - low
        target_wh = target_high - target_low

        overlap = _compute_area((high.minimum(target_high) - low.maximum(target_low)).clamp(min=0))
        iou = overlap / (_compute_area(wh) + _compute_area(target_wh) - overlap + EPS)
        rho_squared = (target_low + target_high - low - high).square().sum(-1) / 4
        c_squared = (high.maximum(target_high) - low.minimum(target_low)).square().sum(-1) + EPS
        r = rho_squared / c_squared
        theta = _compute_diagonal_angle(target_wh) - _compute_diagonal_angle(wh)

        counted = torch.ones_like(r, dtype=torch.bool) if counted is None else counted
        if self.training:
            self.r_counts.index_add_(0, _get_bin_index(r.detach().flatten()), counted.flatten().long())
        score = iou - self._compute_distance_term(r) - self._compute_aspect_term(theta, iou, counted)
        return (1 - (score.clamp(-1, 1) if self.distance or self.aspect else score)).as_subclass(BoxLosses)

    def _compute_distance_term(self, r: Tensor) -> Tensor:
        if not self.distance:
            return r
        k = self.knee
        # The inner `where` keeps r = 0 out of the root, whose infinite slope would give NaN even in the unused branch.
        return torch.where(r < k, r, 2 * (k * torch.where(r < k, k, r)).sqrt() - k)

    def _compute_aspect_term(self, theta: Tensor, iou: Tensor, counted: Tensor) -> Tensor:
        v = 4 * theta.square() / math.pi**2
        alpha = v / ((1 - iou).clamp(min=0) + v + EPS)
        if not self.aspect:
            return alpha.detach() * v
        alpha = alpha.clamp(min=EPS) ** 0.75  # The power has an infinite slope at 0.
        if self.average_alpha:
            alpha = self._update_mean_alpha(alpha.detach(), counted)
        beta = 1 / (1 + theta.abs())
        return (alpha.detach() if self.detach_alpha else alpha) * beta * v

    def _update_mean_alpha(self, alpha: Tensor, counted: Tensor) -> Tensor:
        total, count = sum_each(alpha * counted, counted, over_ranks=self.training)
        previous = self.mean_alpha.float()  # `half()` and `double()` also cast the buffers.
        # GradScaler skips the step after an FP16 overflow, but a NaN in mean_alpha would be permanent.
        batch_mean = torch.where((count > 0) & total.isfinite(), total / count.clamp(min=1), previous)
        mean = torch.where(previous < 0, batch_mean, previous.lerp(batch_mean, 1 - ALPHA_MOMENTUM))
        if self.training:
            self.mean_alpha.copy_(mean)
        return mean

    def fit_knee(self, quantile: float = 0.7) -> None:
        """Set the knee to the `quantile` of r over the boxes seen since `reset_counts`."""
        if not 0 < quantile <= 1:
            raise ValueError(f"quantile must be above 0 and at most 1, such as 0.7, got {quantile}.")
        cumulative_counts = sum_over_ranks(self.r_counts).cumsum(0)
        if cumulative_counts[-1] > 0:
            bin_count = (cumulative_counts < quantile * cumulative_counts[-1]).sum() + 1
            self.knee.copy_(10 ** (R_DECADES * (bin_count / R_BINS - 1)))

    def get_fraction_past_knee(self) -> float:
        """Return the fraction of the boxes seen since `reset_counts` whose r is at least the knee."""
        counts = sum_over_ranks(self.r_counts)
        # A fitted knee lies on a bin's edge, where rounding could pick the bin below.
        return float(counts[int(_get_bin_index(self.knee * 1.0001)) :].sum() / counts.sum().clamp(min=1))

    def reset_counts(self) -> None:
        """Clear the histogram of r that `fit_knee` uses."""
        self.r_counts.zero_()


def _compute_diagonal_angle(wh: Tensor) -> Tensor:
    # The gradient grows as 1/size, so the sides of a degenerate box are clamped.
    return torch.atan2(*wh.clamp(min=1e-4).unbind(-1))


def _get_bin_index(r: Tensor) -> Tensor:
    return ((r.float().log10() / R_DECADES + 1) * R_BINS).nan_to_num(0).clamp(0, R_BINS - 1).long()


def _compute_area(wh: Tensor) -> Tensor:
    return wh[..., 0] * wh[..., 1]  # The gradient of `prod` synchronises with the host.
