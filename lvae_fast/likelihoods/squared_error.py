import torch
from torch import Tensor

from .base import Likelihood
from .endings import Ending


class SquaredError(Likelihood):
    """The decoder gives the mean. There is no density, so a draw is that mean too."""

    name = "squared_error"
    is_density = False
    has_unit_range = True

    def check_ending(self, ending: Ending) -> None:
        """The output is the mean, so any activation means what it says."""

    def mean(self, output: Tensor, size_factor: Tensor | None, reuse: bool) -> Tensor:
        return output

    def draw(
        self,
        output: Tensor,
        size_factor: Tensor | None,
        reuse: bool,
        generator: torch.Generator | None,
    ) -> Tensor:
        return output
