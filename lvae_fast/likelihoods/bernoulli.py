import torch
from torch import Tensor

from ..reference.common import precision
from .base import Likelihood
from .endings import Ending


def _is_probability(ending: Ending) -> bool:
    return (ending.least, ending.most) == (0, 1)


class Bernoulli(Likelihood):
    """The decoder gives logits, and the data may be any value from 0 to 1."""

    name = "bernoulli"
    has_unit_range = True

    def support(self, dtype: torch.dtype) -> tuple[float, float, str]:
        return 0, 1, "'bernoulli' data must be from 0 to 1"

    def check_ending(self, ending: Ending) -> None:
        if not _is_probability(ending):
            raise ending.refusal("which gives neither probabilities nor logits", "logits")

    def link(self, result: Tensor, ending: Ending) -> Tensor:
        if not _is_probability(ending):
            return result
        # Unlike a clamp, the margin leaves a gradient to a probability near 0 or 1.
        chance = result.to(precision(result))
        margin = torch.finfo(chance.dtype).eps
        return (chance + margin).log() - ((1 - chance) + margin).log()

    def mean(self, output: Tensor, size_factor: Tensor | None, reuse: bool) -> Tensor:
        return torch.sigmoid(output, out=output if reuse else None)

    def draw(
        self,
        output: Tensor,
        size_factor: Tensor | None,
        reuse: bool,
        generator: torch.Generator | None,
    ) -> Tensor:
        return torch.bernoulli(self.mean(output, None, reuse), generator=generator)
