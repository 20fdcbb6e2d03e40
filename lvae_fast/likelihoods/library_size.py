"""Size factors that are taken from the rows themselves."""

import math

import torch
from torch import Tensor, nn

from ..ops.reconstruction_loss import reconstruction_loss
from ..ops.soft_floor import soft_floor

_LEAST_LOGVAR = math.log(1e-4)  # of a log total: a spread of 1%


def _totals(counts: Tensor, mask: Tensor | None) -> Tensor:
    """`[..., 1]`. The extra count keeps the total of an empty row above zero."""
    return (counts if mask is None else torch.where(mask, counts, 0.0)).sum(-1, keepdim=True) + 1


class LibrarySize(nn.Module):
    """Splits a row of counts into its total, the library size, and each feature's share of it.

    The decoder's means are rescaled to the row's own total, as in scVI (Lopez et al. 2018), so z
    need not hold it. That total is lognormal about the sum of the decoder's means. So samples have
    the totals that go with their condition, and no size factor has to be given.
    """

    initial_logvar: Tensor
    least_logvar: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.excess_logvar = nn.Parameter(torch.zeros(1))
        self.register_buffer("initial_logvar", torch.zeros(1))
        self.register_buffer("least_logvar", torch.full((1,), _LEAST_LOGVAR))

    @staticmethod
    def rough_totals(counts: Tensor, mask: Tensor | None) -> Tensor:
        """`[B]`, for statistics. A missing count is taken to be the mean of the row's others."""
        totals = _totals(counts, None)[:, 0]
        return totals if mask is None else totals * mask.shape[1] / mask.sum(1).clamp(min=1)

    def set_spread(self, std: Tensor) -> None:
        """Takes the standard deviation of the training data's log totals."""
        self.initial_logvar.copy_((2 * std.log()).clamp(min=_LEAST_LOGVAR))

    def logvar(self) -> Tensor:
        return soft_floor(self.initial_logvar + self.excess_logvar, self.least_logvar)

    def size_factors(self, counts: Tensor, mask: Tensor | None, log_typical: Tensor) -> Tensor:
        """Each row's total over that of the typical row, in the features that it has."""
        return (_totals(counts, None) / _totals(log_typical.exp(), mask)).squeeze(1)

    def score(
        self,
        log_mean: Tensor,
        log_typical: Tensor,
        size: Tensor,
        mask: Tensor | None,
        reduction: str,
    ) -> tuple[Tensor, Tensor]:
        """What to add to the log means for the rows' own totals, and the nll of those totals.

        `size [B, 1]` is relative to the typical row's.
        """
        actual = (size * _totals(log_typical.exp(), mask)).log()
        expected = _totals(log_mean.exp(), mask).log()
        nll = reconstruction_loss(
            expected, actual, "gaussian", logvar=self.logvar(), reduction=reduction
        )
        # The density is of the total's logarithm, and this makes it that of the total.
        units = actual[:, 0] if reduction == "sample" else actual.sum() / max(actual.shape[0], 1)
        return actual - expected, nll + units

    def to_typical(self, mean: Tensor, log_typical: Tensor) -> Tensor:
        """`[B, 1]`, the factors that give the rows of means the typical row's total."""
        return _totals(log_typical.exp(), None) / mean.sum(1, keepdim=True)

    def departures(self, mean: Tensor, noise: bool, generator: torch.Generator | None) -> Tensor:
        """The factor between each row's total and the sum of its means: drawn, or on average."""
        variance = self.logvar().exp()
        if not noise:
            return (variance / 2).exp()
        return (mean.new_empty(len(mean), 1).normal_(generator=generator) * variance.sqrt()).exp()
