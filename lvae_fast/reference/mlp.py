from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .common import precision

LEAKY_SLOPE = 0.2


def activate(x: Tensor, activation: str, slope: float) -> Tensor:
    if activation == "leaky_relu":
        return functional.leaky_relu(x, slope)
    if activation == "silu":
        return functional.silu(x)
    return x if activation == "identity" else getattr(torch, activation)(x)


def with_one_hot(x: Tensor, classes: Tensor, counts: Sequence[int]) -> Tensor:
    """`x [B, D]` and then a code of each column of `classes`; all NaN for what is not a class."""
    parts, classes = [x], classes[:, None] if classes.ndim == 1 else classes
    for column, count in enumerate(counts):
        code = (classes[:, column, None] == torch.arange(count, device=x.device)).to(x.dtype)
        parts.append(code / code.sum(1, keepdim=True))
    return torch.cat(parts, 1)


def mlp(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    activations: Sequence[str],
    *,
    slope: float = LEAKY_SLOPE,
    classes: Tensor | None = None,
    counts: Sequence[int] = (),
) -> Tensor:
    """The twin of the op behind `lvae_fast.MLP`."""
    dtype = precision(x)
    h = x.to(dtype) if classes is None else with_one_hot(x.to(dtype), classes, counts)
    for weight, bias, activation in zip(weights, biases, activations, strict=True):
        h = functional.linear(h, weight.to(dtype), None if bias is None else bias.to(dtype))
        h = activate(h, activation, slope)
    return h.to(x.dtype) if h.dtype is dtype else h


def head_logits(
    z: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    *,
    mask: Tensor | None = None,
    activation: str = "leaky_relu",
) -> Tensor:
    """The twin of `lvae_fast.head_logits`."""
    dtype = precision(z)
    h = z.to(dtype)
    (first, *later), (first_bias, *later_biases) = (
        [p.to(dtype) for p in each] for each in (weights, biases)
    )
    if mask is None or not later:  # the first layers are one wider layer
        first = first if mask is None else first * mask[:, None]
        h = functional.linear(h, first.flatten(0, 1), first_bias.flatten())
        h = h.unflatten(1, first_bias.shape).transpose(0, 1)
    else:
        h = torch.baddbmm(first_bias[:, None], torch.where(mask[:, None], h, 0.0), first.mT)
    for weight, bias in zip(later, later_biases, strict=True):
        h = torch.baddbmm(bias[:, None], activate(h, activation, LEAKY_SLOPE), weight.mT)
    h = h.transpose(0, 1).contiguous()
    return h.to(z.dtype) if h.dtype is dtype else h  # under autocast, its dtype
