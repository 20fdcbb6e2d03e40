"""What the likelihoods of counts share."""

import torch
from torch import Tensor

from ..reference.common import precision
from .base import Likelihood, Target


class Counts(Likelihood):
    """The decoder gives the log of the mean count, and a row's size factor multiplies that mean."""

    takes_size_factor = True

    def support(self, dtype: torch.dtype) -> tuple[float, float, str]:
        return 0, torch.finfo(dtype).max, "counts must be finite and not negative"

    def encoder_input(self, target: Target) -> Tensor:
        counts, size_factor = target.values, target.size_factor
        return (counts if size_factor is None else counts / size_factor[:, None]).log1p()

    def mean(self, output: Tensor, size_factor: Tensor | None, reuse: bool) -> Tensor:
        out = output if reuse else None
        mean = torch.exp(output, out=out)
        return mean if size_factor is None else torch.mul(mean, size_factor[:, None], out=out)

    def draw(
        self,
        output: Tensor,
        size_factor: Tensor | None,
        reuse: bool,
        generator: torch.Generator | None,
    ) -> Tensor:
        mean = self.mean(output, size_factor, reuse)
        rate = self.draw_rate(mean.to(precision(mean)), generator)
        return torch.poisson(rate, generator).to(mean.dtype)

    def draw_rate(self, mean: Tensor, generator: torch.Generator | None) -> Tensor:
        """The rate of the Poisson distribution that each count is drawn from."""
        raise NotImplementedError
