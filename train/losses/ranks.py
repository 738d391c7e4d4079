"""Sums over the ranks of a distributed run, so that all ranks hold the same loss statistics."""

import torch
from torch import Tensor, distributed


def sum_over_ranks(values: Tensor) -> Tensor:
    """Return the all-reduced sum of `values`, or `values` itself outside distributed training."""
    if distributed.is_available() and distributed.is_initialized():
        values = values.clone()
        distributed.all_reduce(values)
    return values


def sum_each(*values: Tensor, over_ranks: bool) -> tuple[Tensor, ...]:
    """Return the sum of each tensor. With `over_ranks`, one all-reduce also sums them over the ranks."""
    totals = torch.stack([value.sum().float() for value in values])
    return (sum_over_ranks(totals) if over_ranks else totals).unbind()
