from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..ops import reconstruction_loss
from ..ops.internals import member, standard_gamma
from .base import Target
from .counts import Counts, Features


class NegativeBinomial(Counts):
    """Counts of variance `mean + mean^2 / theta`, with a learned theta for each feature."""

    name = "negative_binomial"

    def __init__(self, shape: Sequence[int], library_size: bool = False) -> None:
        super().__init__(shape, library_size)
        self.log_dispersion = nn.Parameter(torch.zeros(self.features))

    def count_nll(self, log_mean: Tensor, target: Target, reduction: str) -> Tensor:
        return reconstruction_loss(
            log_mean,
            target.values,
            self.name,
            log_dispersion=member(self, "log_dispersion"),
            mask=target.mask,
            reduction=reduction,
        )

    def draw_rate(
        self, mean: Tensor, features: Features, generator: torch.Generator | None
    ) -> Tensor:
        theta = self.log_dispersion.to(mean.dtype).exp()[features]
        return mean * standard_gamma(theta.expand_as(mean), generator) / theta
