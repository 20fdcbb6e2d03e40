import torch
from torch import Tensor

from .counts import Counts, Features


class Poisson(Counts):
    """Counts whose variance equals their mean."""

    name = "poisson"

    def draw_rate(
        self, mean: Tensor, features: Features, generator: torch.Generator | None
    ) -> Tensor:
        return mean
