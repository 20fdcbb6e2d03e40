"""Exact statistics of each feature, gathered a chunk of the data at a time."""

from typing import NamedTuple

import torch
from torch import Tensor


def exact_dtype(x: Tensor) -> torch.dtype:
    """The narrower of float32 and float64 that holds the digits of `x`."""
    is_wide = x.dtype in (torch.float64, torch.int64, torch.int32)
    return torch.float64 if is_wide else torch.float32


class FeatureSummary(NamedTuple):
    """Per feature, in float64: the values' number, mean, summed squared deviation and range."""

    number: Tensor
    mean: Tensor
    squares: Tensor
    least: Tensor
    most: Tensor

    @staticmethod
    def of(
        x: Tensor, mask: Tensor | None = None, dtype: torch.dtype = torch.float32
    ) -> "FeatureSummary":
        """The sums are in the higher of `x`'s precision and `dtype`, which is the model's."""
        x = x.detach().to(torch.promote_types(exact_dtype(x), dtype))

        def kept(values: Tensor, otherwise: float = 0) -> Tensor:
            return values if mask is None else torch.where(mask, values, otherwise)

        number = x.new_full(x.shape[1:], len(x)) if mask is None else mask.sum(0)
        rough = kept(x).sum(0) / number.clamp(min=1)
        deviation = kept(x - rough)
        sums = (number, rough, deviation.sum(0), deviation.square_().sum(0))
        number, rough, drift, squares = (t.cpu().double() for t in sums)
        if x.dtype is not torch.float64 and not squares.isfinite().all():
            return FeatureSummary.of(x.cpu().double(), None if mask is None else mask.cpu())
        drift /= number.clamp(min=1)  # the first pass's rounding error
        least, most = kept(x, torch.inf).amin(0), kept(x, -torch.inf).amax(0)
        squares = (squares - number * drift**2).clamp(min=0)
        return FeatureSummary(
            number, rough + drift, squares, least.cpu().double(), most.cpu().double()
        )

    @property
    def std(self) -> Tensor:
        return (self.squares / self.number.clamp(min=1)).sqrt()

    def merged(self, other: "FeatureSummary | None") -> "FeatureSummary":
        if other is None:
            return self
        number, gap = self.number + other.number, other.mean - self.mean
        share = other.number / number.clamp(min=1)
        return FeatureSummary(
            number,
            self.mean + share * gap,
            self.squares + other.squares + self.number * share * gap**2,
            self.least.minimum(other.least),
            self.most.maximum(other.most),
        )

    def pooled(self, axes: tuple[int, ...]) -> "FeatureSummary":
        """The summary of the features along those axes together. The axes are kept, of size 1."""
        if not axes:
            return self
        number = self.number.sum(axes, keepdim=True)
        mean = (self.number * self.mean).sum(axes, keepdim=True) / number.clamp(min=1)
        squares = (self.squares + self.number * (self.mean - mean) ** 2).sum(axes, keepdim=True)
        return FeatureSummary(
            number, mean, squares, self.least.amin(axes, True), self.most.amax(axes, True)
        )
