import torch
from torch import Tensor

from ..ops import reconstruction_loss
from .base import Target
from .counts import Counts


class Poisson(Counts):
    """Counts whose variance equals their mean."""

    name = "poisson"

    def nll(self, output: Tensor, target: Target, reduction: str = "batchmean") -> Tensor:
        return reconstruction_loss(
            output,
            target.values,
            self.name,
            size_factor=target.size_factor,
            mask=target.mask,
            reduction=reduction,
        )

    def draw_rate(self, mean: Tensor, generator: torch.Generator | None) -> Tensor:
        return mean
