import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..ops import reconstruction_loss, reparameterize_kl
from ..ops.internals import member
from ..ops.soft_floor import soft_floor
from .base import Likelihood, Target
from .endings import Ending
from .scaling import Scaling
from .units import Spread

LEAST_LOGVAR = math.log(1e-3)  # in standardised units


def initial_logvar(features: int) -> float:
    """Low enough that the decoder uses z before the noise explains everything.

    Many features see to that by themselves, and a low start would only give them gradients so large
    that Adam takes hundreds of steps to forget them.
    """
    return min(max(math.log(features / 800), -3.0), 0.0)


class Gaussian(Likelihood):
    """The decoder gives the mean of the standardised data. Each feature's variance is learned."""

    name = "gaussian"
    least_logvar: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__(shape)
        self.scaling = Scaling(shape)
        self.excess_logvar = nn.Parameter(
            torch.full((self.features,), initial_logvar(self.features))
        )
        self.register_buffer("least_logvar", torch.full((self.features,), LEAST_LOGVAR))

    def data_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return self.scaling.data_dtype(dtype)

    def check_ending(self, ending: Ending) -> None:
        reason = "but the data is standardised, and so has no such bounds"
        raise ending.refusal(reason, "standardised means")

    def lacks_statistics(self) -> bool:
        return not self.scaling.is_set

    def summarize(
        self,
        x: Tensor,
        mask: Tensor | None,
        size_factor: Tensor | None,
        dtype: torch.dtype,
        first_row: int,
    ) -> Spread:
        return self.scaling.summarize(x, mask, dtype, first_row)

    def set_statistics(self, summary: Spread) -> None:
        # A constant feature's variance could only fall, and a held-out value that differs would
        # then cost more with every epoch. Its scale is tiny already.
        is_constant = self.scaling.set(summary).is_constant
        self.least_logvar.copy_(torch.where(is_constant, 0.0, LEAST_LOGVAR))

    def logvar(self) -> Tensor:
        """In standardised units. The floor is soft, so a variance can leave it again."""
        return soft_floor(member(self, "excess_logvar"), member(self, "least_logvar"))

    def target(
        self, x: Tensor, mask: Tensor | None, size_factor: Tensor | None, dtype: torch.dtype
    ) -> Target:
        values, log_jacobian = member(self, "scaling").with_log_jacobian(x, mask)
        return Target(values, mask, None, log_jacobian)

    def nll(self, output: Tensor, target: Target, reduction: str = "batchmean") -> Tensor:
        values, mask, _, log_jacobian = target
        nll = reconstruction_loss(
            output, values, self.name, logvar=self.logvar(), mask=mask, reduction=reduction
        )
        assert log_jacobian is not None
        if reduction == "sample":
            return nll + log_jacobian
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
