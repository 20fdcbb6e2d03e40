"""Standardisation, from statistics gathered a piece of the data at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..ops.internals import member
from ..reference.common import precision


class Moments(NamedTuple):
    """Per feature, in float64: how many values, their mean, and their summed squared deviation."""

    number: Tensor
    mean: Tensor
    squares: Tensor

    @staticmethod
    def of(x: Tensor, mask: Tensor | None = None, dtype: torch.dtype = torch.float32) -> "Moments":
        """The sums are in the higher of `x`'s precision and `dtype`, which is the model's."""
        x = x.detach().to(torch.promote_types(precision(x), dtype))

        def kept(values: Tensor) -> Tensor:
            return values if mask is None else torch.where(mask, values, 0)

        number = x.new_full(x.shape[1:], len(x)) if mask is None else mask.sum(0)
        rough = kept(x).sum(0) / number.clamp(min=1)
        deviation = kept(x - rough)
        number, rough, drift, squares = (
            t.cpu().double() for t in (number, rough, deviation.sum(0), deviation.square_().sum(0))
        )
        drift /= number.clamp(min=1)  # the first pass's rounding error
        return Moments(number, rough + drift, (squares - number * drift**2).clamp(min=0))

    def merged(self, other: "Moments | None") -> "Moments":
        if other is None:
            return self
        number, gap = self.number + other.number, other.mean - self.mean
        share = other.number / number.clamp(min=1)
        return Moments(
            number,
            self.mean + share * gap,
            self.squares + other.squares + self.number * share * gap**2,
        )

    def pooled(self, axes: list[int]) -> "Moments":
        number = self.number.sum(axes, keepdim=True)
        mean = (self.number * self.mean).sum(axes, keepdim=True) / number.clamp(min=1)
        squares = self.squares + self.number * (self.mean - mean) ** 2
        return Moments(number, mean, squares.sum(axes, keepdim=True))


class Scaling(nn.Module):
    """`(x - shift) / scale` on flat rows. It is the identity until `set` is called."""

    shift: Tensor
    scale: Tensor
    is_set: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape, features = tuple(shape), math.prod(shape)
        self.register_buffer("shift", torch.zeros(features))
        self.register_buffer("scale", torch.ones(features))
        self.register_buffer("is_set", torch.tensor(False))

    def set(self, moments: Moments) -> None:
        """Images, `[H, W]` or `[C, ...]` as declared or as given, are scaled channel by channel."""
        shape = self.shape if len(self.shape) > 1 else moments.mean.shape
        moments = Moments(*(t.reshape(shape) for t in moments))
        if len(shape) > 1:
            moments = moments.pooled(list(range(len(shape) > 2, len(shape))))
        mean, std = moments.mean, (moments.squares / moments.number.clamp(min=1)).sqrt()
        constant = std <= mean.abs() * torch.finfo(precision(self.scale)).eps
        std = torch.where(constant, (1e-6 * mean.abs()).clamp(min=1e-3), std)
        self.shift.copy_(mean.expand(shape).flatten())
        self.scale.copy_(std.expand(shape).flatten())
        self.is_set.fill_(True)

    def forward(self, x: Tensor) -> Tensor:
        return (x - member(self, "shift")) / member(self, "scale")

    def inverse(self, values: Tensor, reuse: bool = False) -> Tensor:
        """Back to the data's units. With `reuse`, the result may take the memory of `values`."""
        shift, scale = member(self, "shift"), member(self, "scale")
        return torch.addcmul(shift, values, scale, out=values if reuse else None)
