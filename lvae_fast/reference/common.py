"""Precision and reductions, as every op defines them, and other shared pieces."""

import torch
from torch import Tensor


def precision(x: Tensor) -> torch.dtype:
    """The dtype that arithmetic on `x` uses, and that its losses have."""
    return torch.float64 if x.dtype is torch.float64 else torch.float32


def softplus(x: Tensor) -> Tensor:
    """log(1 + e^x), with finite derivatives of every order for every finite x."""
    negative = x < 0
    return torch.where(negative, 0.0, x) + torch.log1p(torch.exp(torch.where(negative, x, -x)))


def reduce(values: Tensor, reduction: str, sampled: bool = False) -> Tensor:
    """Reduces `[B, ...]`, or `[K, B, ...]` if `sampled`."""
    if reduction == "none":
        return values
    if reduction == "sample":
        return values.unsqueeze(-1).flatten(1 + sampled).sum(-1)
    draws = values.shape[0] if sampled else 1
    rows = values.shape[int(sampled)] if reduction == "batchmean" else 1
    return values.sum() / max(draws * rows, 1)


def with_free_bits(kl: Tensor, free_bits: float, reduction: str) -> Tensor:
    """Reduces an elementwise KL with a floor on each coordinate's mean over the batch."""
    rows = kl.shape[0]
    if rows == 0:
        return kl.sum()
    total = kl.sum(0).clamp(min=free_bits * rows).sum()
    return total / rows if reduction == "batchmean" else total


def scaled_by(output: Tensor, size_factor: Tensor, sampled: bool = False) -> Tensor:
    """A log mean times a size factor for each row."""
    shift = size_factor.to(precision(output)).log()
    return output + shift.reshape(shift.shape[0], *(1,) * (output.ndim - 1 - sampled))
