"""What the likelihoods of counts share."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.internals import member
from ..reference.common import precision
from .base import Likelihood, Target
from .endings import LOG_SOFTMAX, SOFTMAX, Ending
from .feature_summary import FeatureSummary
from .library_size import LibrarySize

_LEAST_FACTOR = 1e-12
Features = slice | Tensor  # which feature each place along a last axis belongs to


class CountSummary(NamedTuple):
    """`counts` and `exposure` are, for each feature, the sums of its counts and of their sizes."""

    counts: Tensor
    exposure: Tensor
    log_size: FeatureSummary

    def merged(self, other: "CountSummary") -> "CountSummary":
        return CountSummary(
            self.counts + other.counts,
            self.exposure + other.exposure,
            self.log_size.merged(other.log_size),
        )


class Counts(Likelihood):
    """mean = exp(output + log_mean) * size_factor / typical_size.

    So a decoder that gives 0 is right on average, whatever the units of counts and size factors.

    Args:
        library_size: whether each row's total stands in for its size factor, as in `LibrarySize`.

    Attributes:
        log_mean: of each feature in the training data, at the typical size.
        typical_size: the geometric mean of the training data's size factors.
        has_fixed_units: whether `typical_size` stays when training first meets size factors.
        needs_size_factor: whether the model was trained with size factors.
    """

    takes_size_factor = True
    log_mean: Tensor
    typical_size: Tensor
    is_set: Tensor
    has_fixed_units: Tensor
    needs_size_factor: Tensor

    def __init__(self, shape: Sequence[int], library_size: bool = False) -> None:
        super().__init__(shape)
        self.library = LibrarySize() if library_size else None
        self.register_buffer("log_mean", torch.zeros(self.features))
        self.register_buffer("typical_size", torch.ones(()))
        for flag in ("is_set", "has_fixed_units", "needs_size_factor"):
            self.register_buffer(flag, torch.tensor(False))

    def write_buffers(self, *_: Any) -> None:
        super().write_buffers()
        self.needs_size_factor.data.fill_(self.notes.needs_size_factor)

    def read_buffers(self, *_: Any) -> None:
        super().read_buffers()
        self.notes.needs_size_factor = bool(self.needs_size_factor)

    def config(self) -> str | dict[str, Any]:
        return self.name if self.library is None else {"name": self.name, "library_size": True}

    def support(self, dtype: torch.dtype) -> tuple[float, float, str]:
        return 0, torch.finfo(dtype).max, "counts must be finite and not negative"

    def check_size_factor(self, is_given: bool) -> None:
        if self.notes.needs_size_factor and not is_given:
            raise ValueError(
                "size_factor is required, because the model was trained with size factors: give "
                "each row's, in the same units"
            )

    def check_ending(self, ending: Ending) -> None:
        if ending.most < math.inf and ending not in (SOFTMAX, LOG_SOFTMAX):
            raise ending.refusal("but mean counts have no upper bound", "log means")

    def link(self, result: Tensor, ending: Ending) -> Tensor:
        """A softmax gives shares of the typical total, and others a factor on the typical mean."""
        output = result.to(precision(result))
        if ending != LOG_SOFTMAX:
            output = (output + _LEAST_FACTOR).log()
        return output - self.log_mean.log_softmax(0) if ending in (SOFTMAX, LOG_SOFTMAX) else output

    def lacks_statistics(self) -> bool:
        return not self.is_set

    def summarize(
        self,
        x: Tensor,
        mask: Tensor | None,
        size_factor: Tensor | None,
        dtype: torch.dtype,
        first_row: int,
    ) -> CountSummary:
        x, mask = x.detach().flatten(1), None if mask is None else mask.flatten(1)
        x = x.to(torch.promote_types(torch.float32, dtype))
        if mask is not None:
            x = x.where(mask, 0)
        if size_factor is not None:
            size = size_factor.detach()
        elif self.library is not None:
            size = self.library.rough_totals(x, mask)
        else:
            size = x.new_ones(len(x))
        size = size.cpu().double()
        exposure = size.sum().expand(x.shape[1]) if mask is None else size @ mask.cpu().double()
        log_size = FeatureSummary.of(size.log())
        return CountSummary(x.sum(0).cpu().double(), exposure, log_size)

    def set_statistics(self, summary: CountSummary) -> None:
        typical_size = summary.log_size.mean.exp()
        # Half a count keeps the mean of a feature that was never seen above zero.
        rows = (summary.exposure / typical_size).clamp(min=0.5)
        self.log_mean.copy_((summary.counts.clamp(min=0.5) / rows).log())
        self.typical_size.copy_(typical_size)
        self.is_set.fill_(True)
        if self.library is not None:
            self.library.set_spread(summary.log_size.std)

    def set_size_units(self, log_size: FeatureSummary) -> None:
        if not (self.has_fixed_units or self.notes.needs_size_factor):
            self.typical_size.copy_(log_size.mean.exp())
        self.notes.needs_size_factor = True

    def target(
        self, x: Tensor, mask: Tensor | None, size_factor: Tensor | None, dtype: torch.dtype
    ) -> Target:
        counts = super().target(x, mask, None, dtype).values
        if size_factor is None and self.library is not None:
            size_factor = self.library.size_factors(counts, mask, self.log_mean) * self.typical_size
        return Target(counts, mask, size_factor)

    def encoder_input(self, target: Target) -> Tensor:
        counts, size = target.values, self._relative(target.size_factor)
        return (counts if size is None else counts / size).log1p()

    def _relative(self, size_factor: Tensor | None) -> Tensor | None:
        """`[B, 1]`, where 1 is the typical size."""
        return None if size_factor is None else size_factor[:, None] / member(self, "typical_size")

    def nll(self, output: Tensor, target: Target, reduction: str = "batchmean") -> Tensor:
        log_mean, size = output + member(self, "log_mean"), self._relative(target.size_factor)
        if size is None:
            return self.count_nll(log_mean, target, reduction)
        if self.library is None:
            return self.count_nll(log_mean + size.to(precision(size)).log(), target, reduction)
        shift, size_nll = self.library.score(log_mean, self.log_mean, size, target.mask, reduction)
        return self.count_nll(log_mean + shift, target, reduction) + size_nll

    def mean(self, output: Tensor, size_factor: Tensor | None, reuse: bool) -> Tensor:
        return self._mean(output, size_factor, reuse, noise=False, generator=None)

    def draw(
        self,
        output: Tensor,
        size_factor: Tensor | None,
        reuse: bool,
        generator: torch.Generator | None,
    ) -> Tensor:
        mean = self._mean(output, size_factor, reuse, noise=True, generator=generator)
        return self._counts(mean, slice(None), generator)

    def completed(
        self,
        x: Tensor,
        mask: Tensor,
        output: Tensor,
        size_factor: Tensor | None,
        generator: torch.Generator | None,
    ) -> Tensor:
        """A count takes longer to draw than to decode, so only the missing ones are drawn."""
        mean = self._mean(output, size_factor, reuse=False, noise=True, generator=generator)
        rows, features = (~mask).nonzero(as_tuple=True)
        drawn = self._counts(mean[rows, features], features, generator)
        dtype = torch.promote_types(x.dtype, drawn.dtype)
        return x.to(dtype).index_put((rows, features), drawn.to(dtype))

    def _counts(
        self, mean: Tensor, features: Features, generator: torch.Generator | None
    ) -> Tensor:
        rate = self.draw_rate(mean.to(precision(mean)), features, generator)
        return torch.poisson(rate, generator).to(mean.dtype)

    def _mean(
        self,
        output: Tensor,
        size_factor: Tensor | None,
        reuse: bool,
        noise: bool,
        generator: torch.Generator | None,
    ) -> Tensor:
        out = output if reuse else None
        mean = torch.add(output, member(self, "log_mean"), out=out).exp_()
        if (factor := self._relative(size_factor)) is not None:
            if self.library is not None:
                factor = factor * self.library.to_typical(mean, self.log_mean)
        elif self.library is not None:
            factor = self.library.departures(mean, noise, generator)
        else:
            return mean
        return torch.mul(mean, factor, out=out)

    # What each distribution supplies.

    def count_nll(self, log_mean: Tensor, target: Target, reduction: str) -> Tensor:
        """`log_mean` is complete: it includes the size factors."""
        return super().nll(log_mean, target, reduction)

    def draw_rate(
        self, mean: Tensor, features: Features, generator: torch.Generator | None
    ) -> Tensor:
        """The rate of the Poisson distribution that each count is drawn from."""
        raise NotImplementedError
