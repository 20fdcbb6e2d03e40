import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..ops import reconstruction_loss, reparameterize_kl
from ..ops.internals import member
from ..reference.common import precision
from .base import Likelihood, Target
from .scaling import Moments, Scaling

LEAST_VARIANCE = 1e-3  # in standardised units


def initial_logvar(features: int) -> float:
    """Low enough that the decoder uses z before the noise explains everything.

    Many features see to that by themselves, and a low start would only give them gradients so large
    that Adam takes hundreds of steps to forget them.
    """
    return min(max(math.log(features / 800), -3.0), 0.0)


class Gaussian(Likelihood):
    """The decoder gives the mean of the standardised data. Each feature's variance is learned."""

    name = "gaussian"

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__(shape)
        self.scaling = Scaling(shape)
        self.excess_logvar = nn.Parameter(
            torch.full((self.features,), initial_logvar(self.features))
        )

    def lacks_statistics(self) -> bool:
        return not self.scaling.is_set

    def summarize(
        self,
        x: Tensor,
        mask: Tensor | None,
        size_factor: Tensor | None,
        dtype: torch.dtype,
        first_row: int,
    ) -> Moments:
        return Moments.of(x, mask, dtype)

    def set_statistics(self, summary: Moments) -> None:
        self.scaling.set(summary)

    def logvar(self) -> Tensor:
        """In standardised units. The floor is soft, so a variance can leave it again."""
        excess = member(self, "excess_logvar")
        return torch.logaddexp(excess, excess.new_full((), math.log(LEAST_VARIANCE)))

    def target(
        self, x: Tensor, mask: Tensor | None, size_factor: Tensor | None, dtype: torch.dtype
    ) -> Target:
        scaling = member(self, "scaling")
        values = scaling(x.to(dtype))
        log_scale = member(scaling, "scale").to(precision(values)).log()
        if mask is None:
            return Target(values, log_jacobian=log_scale.sum().expand(x.shape[0]))
        log_jacobian = torch.where(mask, log_scale, 0.0).sum(1)
        return Target(torch.where(mask, values, 0.0), mask, log_jacobian=log_jacobian)

    def nll(self, output: Tensor, target: Target, reduction: str = "batchmean") -> Tensor:
        values, mask, _, log_jacobian = target
        nll = reconstruction_loss(
            output, values, self.name, logvar=self.logvar(), mask=mask, reduction=reduction
        )
        assert log_jacobian is not None
        if reduction == "sample":
            return nll + log_jacobian
        if mask is None and len(values):
            return nll + log_jacobian[0]
        return nll.add(log_jacobian.sum(), alpha=1 / max(values.shape[0], 1))

    def mean(self, output: Tensor, size_factor: Tensor | None, reuse: bool) -> Tensor:
        return member(self, "scaling").inverse(output, reuse)

    def draw(
        self,
        output: Tensor,
        size_factor: Tensor | None,
        reuse: bool,
        generator: torch.Generator | None,
    ) -> Tensor:
        values = reparameterize_kl(output, self.logvar().expand_as(output), generator=generator)[0]
        return self.mean(values, None, reuse)
