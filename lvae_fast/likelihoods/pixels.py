from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import checks, reconstruction_loss
from .base import Target
from .bernoulli import Bernoulli


class Pixels(Bernoulli):
    """Shades from 0 to 1, scored by `weight` times their cross-entropy with the decoder's logits.

    A draw is the mean image, since noise in each pixel would only speckle it. A greater weight
    makes z hold more detail. `mean_image`, of the data, is where a new decoder starts.
    """

    name = "pixels"
    samples_from_mixture = True

    def __init__(
        self, shape: Sequence[int], weight: float = 1.0, mean_image: Tensor | None = None
    ) -> None:
        super().__init__(shape)
        self.weight = checks.finite("the likelihood's weight", weight, 0)
        self._mean_image = mean_image

    def output_start(self) -> Tensor | None:
        return None if self._mean_image is None else self._mean_image.flatten().logit(0.01)

    def config(self) -> dict[str, Any]:
        return {"name": self.name, "weight": self.weight}

    def support(self, dtype: torch.dtype) -> tuple[float, float, str]:
        return 0, 1, "pixels must lie in the range that the model was made for"

    def nll(self, output: Tensor, target: Target, reduction: str = "batchmean") -> Tensor:
        entropy = reconstruction_loss(
            output, target.values, Bernoulli.name, mask=target.mask, reduction=reduction
        )
        return entropy if self.weight == 1 else self.weight * entropy

    def draw(
        self,
        output: Tensor,
        size_factor: Tensor | None,
        reuse: bool,
        generator: torch.Generator | None,
    ) -> Tensor:
        return self.mean(output, None, reuse)

    def extra_repr(self) -> str:
        return f"weight={self.weight:g}"
