from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..likelihoods import LikelihoodChoice
from ..ops import checks
from . import methods
from .condition import Condition
from .core import Autoencoder, Sizes
from .defaults import build_for_data
from .modes import inference


class VAE(Autoencoder):
    """loss = -E[log p(x | z)] + beta * KL(q(z | x) || N(0, I))  (Kingma and Welling 2014).

    Args:
        data_dim: the number of features, or a row's shape, such as `(3, 32, 32)`.
        hidden: the width of the built-in networks' two hidden layers, or a tuple of widths.
        likelihood: as for `reconstruction_loss`. "gaussian" standardises the data and learns the
            observation variance.
        convolutions: for images, the channels of each stage of built-in convolutional networks,
            such as `(16, 32, 64)`. Each stage halves the image, and `hidden` follows the last.
        encoder: your own module, from `x` to `(mu, logvar)`.
        decoder: your own module, from `z` to logits, standardised means or log means, as the
            likelihood needs. It must not end in a Sigmoid.
    """

    def __init__(
        self,
        data_dim: Sizes,
        latent_dim: int,
        hidden: Sizes = 128,
        likelihood: LikelihoodChoice = "gaussian",
        *,
        convolutions: Sequence[int] = (),
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
    ) -> None:
        super().__init__(
            data_dim, latent_dim, hidden, likelihood, encoder, decoder, Condition(), convolutions
        )

    @classmethod
    def for_data(cls, x: Any, **arguments: Any) -> "VAE":
        """A model whose likelihood, sizes and training defaults suit `x`. Its repr shows them.

        Any of the constructor's `arguments` that is given is used as it is.
        """
        return build_for_data(cls, x, None, {}, arguments)

    def encode(self, x: Any, *, mask: Any = None, size_factor: Any = None) -> tuple[Tensor, Tensor]:
        """`mu` and `logvar` of q(z | x)."""
        return methods.encode(self, x, None, mask, size_factor)

    def decode(self, z: Any, *, size_factor: Any = None) -> Any:
        """The mean of p(x | z), in the data's units."""
        return methods.decode(self, z, None, size_factor)

    @inference
    def sample(
        self,
        n: int,
        noise: bool = True,
        *,
        size_factor: Any = None,
        generator: torch.Generator | None = None,
    ) -> Any:
        """`n` draws from the model, or without `noise` the decoded means of `n` draws of z."""
        return methods.sample(self, checks.count("n", n, 0), None, noise, size_factor, generator)

    @inference
    def impute(
        self,
        x: Any,
        *,
        samples: int = 256,
        mask: Any = None,
        size_factor: Any = None,
        generator: torch.Generator | None = None,
    ) -> Any:
        """A copy of `x` with its missing values filled in: those that are NaN, or False in `mask`.

        A number gets its mean given the rest of the row, and a category its likeliest value. Both
        are estimated from that many `samples` of z.
        """
        return methods.impute(self, x, None, samples, mask, size_factor, generator)

    @inference
    def log_likelihood(
        self,
        x: Any,
        samples: int = 100,
        *,
        mask: Any = None,
        size_factor: Any = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """An importance-sampled estimate of log p(x) for each row, in the data's units."""
        return methods.log_likelihood(self, x, None, samples, mask, size_factor, generator)
