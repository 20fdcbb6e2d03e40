from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..layers import MLP
from ..likelihoods import LikelihoodChoice
from ..ops import checks
from ..ops.internals import member
from .batch import as_batch, as_conditions, as_latents, on_device
from .condition import Classes, Condition, Values
from .core import CLAMP, Autoencoder, Sizes
from .defaults import build_for_data, condition_arguments
from .generation import generate, observe
from .importance import log_likelihood
from .modes import inference


class CVAE(Autoencoder):
    """loss = -E[log p(x | z, c)] + beta * KL(q(z | x, c) || p(z | c))  (Sohn et al. 2015).

    Args:
        n_classes: for a class as the condition; a sequence for several categorical columns.
        condition_dim: in its place, the size or shape of a real-valued condition.
        learned_prior: whether p(z | c) is a network's Gaussian rather than N(0, I).

    The rest is as for `VAE`; your own `encoder` and `decoder` get `c` as a second argument.
    """

    def __init__(
        self,
        data_dim: Sizes,
        latent_dim: int,
        n_classes: Sizes | None = None,
        hidden: Sizes = 128,
        likelihood: LikelihoodChoice = "gaussian",
        *,
        condition_dim: Sizes | None = None,
        learned_prior: bool = False,
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
    ) -> None:
        if (n_classes is None) == (condition_dim is None):
            raise ValueError("give either n_classes or condition_dim")
        condition: Condition
        if n_classes is None:
            condition = Values(checks.counts("condition_dim", condition_dim))
        else:
            condition = Classes(checks.counts("n_classes", n_classes), not np.iterable(n_classes))
        super().__init__(data_dim, latent_dim, hidden, likelihood, encoder, decoder, condition)
        # With a Linear layer's own start, one input among many pixels is too faint: z learns the
        # class before the networks notice it, and samples then ignore their condition.
        bound = min(0.35 * self.observation.input_width**0.25, 2)
        for given, network in ((encoder, self.encoder), (decoder, self.decoder)):
            if given is None and n_classes is not None:
                nn.init.uniform_(
                    network.get_parameter("0.weight")[:, -condition.width :], -bound, bound
                )
        self.learned_prior = bool(learned_prior)
        if learned_prior:
            self.prior_network = MLP.from_widths(
                [1 + condition.width, *self.hidden, 2 * latent_dim]
            )

    @classmethod
    def for_data(cls, x: Any, y: Any, **arguments: Any) -> "CVAE":
        """As `VAE.for_data`, with the kind and size of the condition taken from `y`."""
        return build_for_data(cls, x, condition_arguments(y, arguments), arguments)

    def prior(self, c: Any) -> tuple[Tensor | None, Tensor | None]:
        if not self.learned_prior:
            return None, None
        nothing = self.anchor.new_zeros(c.shape[0], 1)  # the engine wants a real input beside c
        mean, logvar = self.condition.feed(self.prior_network, nothing, c).chunk(2, 1)
        return mean, logvar.clamp(*CLAMP)

    def encode(
        self, x: Any, c: Any, *, mask: Any = None, size_factor: Any = None
    ) -> tuple[Tensor, Tensor]:
        """`mu` and `logvar` of q(z | x, c)."""
        return self.posterior(as_batch(self, x, self._each(c, len(x)), mask, size_factor))

    def decode(self, z: Any, c: Any, *, size_factor: Any = None) -> Tensor:
        """The mean of p(x | z, c), in the data's units."""
        z = as_latents(self, z)
        return observe(self, z, self._conditions(c, z.shape[0]), size_factor)

    @inference
    def sample(
        self,
        c: Any,
        n: int | None = None,
        noise: bool = True,
        *,
        size_factor: Any = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """A draw for each row of `c`, or `n` for one condition; without `noise`, the means."""
        c = self._each(c, None if n is None else checks.count("n", n, 0))
        rows = c.shape[0] if n is None else n
        return generate(self, rows, as_conditions(self, c, rows), size_factor, noise, generator)

    @inference
    def transfer(
        self, x: Any, source: Any, target: Any, *, mask: Any = None, size_factor: Any = None
    ) -> Tensor:
        """`x`, encoded under the condition `source` and decoded under `target`.

        With a learned prior, z keeps its place relative to each condition's prior.
        """
        z = self.encode(x, source, mask=mask, size_factor=size_factor)[0]
        if self.learned_prior:
            priors: list[Any] = [self.prior(self._conditions(c, len(z))) for c in (source, target)]
            (old_mean, old_logvar), (new_mean, new_logvar) = priors
            z = new_mean + (z - old_mean) * torch.exp(0.5 * (new_logvar - old_logvar))
        return self.decode(z, target, size_factor=size_factor)

    @inference
    def log_likelihood(
        self,
        x: Any,
        c: Any,
        samples: int = 100,
        *,
        mask: Any = None,
        size_factor: Any = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """An importance-sampled estimate of log p(x | c) for each row, in the data's units."""
        return log_likelihood(
            self, as_batch(self, x, self._each(c, len(x)), mask, size_factor), samples, generator
        )

    def config(self) -> dict[str, Any]:
        condition = self.condition
        if isinstance(condition, Classes):
            kind: dict[str, Sizes] = {
                "n_classes": condition.counts if condition.shape else condition.counts[0]
            }
        else:
            kind = {"condition_dim": condition.shape}
        return {**super().config(), **kind, "learned_prior": self.learned_prior}

    def _conditions(self, c: Any, rows: int) -> Tensor | None:
        return as_conditions(self, self._each(c, rows), rows)

    def _each(self, c: Any, rows: int | None) -> Tensor:
        """`c` with a batch axis: one condition stands for every row."""
        c, shape = on_device(self, "c", c), member(self, "condition").shape
        if c.ndim == 0 or (c.shape == shape and shape != (1,)):
            if rows is None:
                raise ValueError("c is one condition, so n must say how many rows to draw")
            c = c[None]
        return c.expand(rows, *c.shape[1:]) if rows is not None and c.shape[0] == 1 else c
