import torch
from torch import Tensor

from .counts import Counts


class Poisson(Counts):
    """Counts whose variance equals their mean."""

    name = "poisson"

    def draw_rate(self, mean: Tensor, generator: torch.Generator | None) -> Tensor:
        return mean
