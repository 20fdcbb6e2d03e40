import torch
from torch import Tensor

from .base import Likelihood
from .endings import Ending


class Bernoulli(Likelihood):
    """The decoder gives logits, and the data may be any value from 0 to 1."""

    name = "bernoulli"
    has_unit_range = True

    def support(self, dtype: torch.dtype) -> tuple[float, float, str]:
        return 0, 1, "'bernoulli' data must be from 0 to 1"

    def check_ending(self, ending: Ending) -> None:
        raise ending.refusal("but the likelihood applies the sigmoid itself", "logits")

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
