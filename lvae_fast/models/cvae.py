from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.inputs import Chunk
from ..layers import MLP
from ..likelihoods import LikelihoodChoice
from ..ops import checks
from . import methods
from .batch import as_batch, as_conditions
from .condition import Classes, ClassesAndValues, Condition, Values
from .core import CLAMP, Autoencoder, Sizes
from .defaults import build_for_data, conditions_of
from .generation import observe_changed
from .method_call import MethodCall
from .modes import inference


class CVAE(Autoencoder):
    """loss = -E[log p(x | z, c)] + beta * KL(q(z | x, c) || p(z | c))  (Sohn et al. 2015).

    Args:
        n_classes: for a class as the condition; a sequence for several categorical columns.
        condition_dim: the size or shape of a real-valued condition. With `n_classes` too, a row of
            `c` holds the classes and then the real values.
        learned_prior: whether p(z | c) is a network's Gaussian rather than N(0, I).

    The rest is as for `VAE`; your own `encoder` and `decoder` get `c` as a second argument, or
    its classes and its real values as two.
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
        convolutions: Sequence[int] = (),
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
    ) -> None:
        if n_classes is None and condition_dim is None:
            raise ValueError("give n_classes or condition_dim")
        condition: Condition
        if n_classes is None:
            condition = Values(checks.counts("condition_dim", condition_dim))
        elif condition_dim is None:
            condition = Classes(checks.counts("n_classes", n_classes), not np.iterable(n_classes))
        else:
            counts = checks.counts("n_classes", n_classes)
            condition = ClassesAndValues(counts, checks.count("condition_dim", condition_dim))
        super().__init__(
            data_dim, latent_dim, hidden, likelihood, encoder, decoder, condition, convolutions
        )
        # With a Linear layer's own start, one input among many pixels is too faint: z learns the
        # class before the networks notice it, and samples then ignore their condition.
        bound = min(0.35 * self.observation.input_width**0.25, 2)
        for given, network in ((encoder, self.encoder), (decoder, self.decoder)):
            if given is None and n_classes is not None:
                dense = network.get_submodule("dense") if self.convolutions else network
                codes = dense.get_parameter("0.weight")[:, -sum(condition.counts) :]
                nn.init.uniform_(codes, -bound, bound)
        self.learned_prior = bool(learned_prior)
        if learned_prior:
            self.prior_network = MLP.from_widths(
                [1 + condition.width, *self.hidden, 2 * latent_dim]
            )

    @classmethod
    def for_data(cls, x: Any, y: Any = None, **arguments: Any) -> "CVAE":
        """As `VAE.for_data`, with the kind and size of the condition taken from `y`."""
        return build_for_data(cls, x, *conditions_of(x, y, arguments), arguments)

    def prior(self, c: Any) -> tuple[Tensor | None, Tensor | None]:
        if not self.learned_prior:
            return None, None
        nothing = self.anchor.new_zeros(c.shape[0], 1)  # the engine wants a real input beside c
        mean, logvar = self.condition.feed(self.prior_network, nothing, c).chunk(2, 1)
        return mean, logvar.clamp(*CLAMP)

    def encode(
        self, x: Any, c: Any = None, *, mask: Any = None, size_factor: Any = None
    ) -> tuple[Tensor, Tensor]:
        """`mu` and `logvar` of q(z | x, c). A Dataset or a DataLoader may bring its own `c`."""
        return methods.encode(self, x, c, mask, size_factor)

    def decode(self, z: Any, c: Any, *, size_factor: Any = None) -> Any:
        """The mean of p(x | z, c), in the data's units."""
        return methods.decode(self, z, c, size_factor)

    @inference
    def sample(
        self,
        c: Any,
        n: int | None = None,
        noise: bool = True,
        *,
        size_factor: Any = None,
        generator: torch.Generator | None = None,
    ) -> Any:
        """A draw for each row of `c`, or `n` for one condition; without `noise`, the means."""
        n = None if n is None else checks.count("n", n, 0)
        return methods.sample(self, n, c, noise, size_factor, generator)

    @inference
    def transfer(
        self, x: Any, source: Any, target: Any, *, mask: Any = None, size_factor: Any = None
    ) -> Any:
        """`x`, encoded under the condition `source` and decoded under `target`.

        With a learned prior, z keeps its place relative to each condition's prior.
        """
        call = MethodCall.on_data(self, x, source, mask, size_factor, "source")
        targets = call.other_conditions("target", target)

        def moved(chunk: Chunk) -> Tensor:
            batch = as_batch(self, *chunk.data)
            z = mu = self.posterior(batch)[0]
            new = as_conditions(self, targets(chunk), len(z))
            if self.learned_prior:
                priors: list[Any] = [self.prior(c) for c in (batch.c, new)]
                (old_mean, old_logvar), (new_mean, new_logvar) = priors
                z = new_mean + (z - old_mean) * torch.exp(0.5 * (new_logvar - old_logvar))
            return observe_changed(self, batch, mu, z, new, chunk.data.size_factor)

        return call.rows(moved)

    @inference
    def impute(
        self,
        x: Any,
        c: Any,
        *,
        samples: int = 256,
        mask: Any = None,
        size_factor: Any = None,
        generator: torch.Generator | None = None,
    ) -> Any:
        """As `VAE.impute`, given each row's condition."""
        return methods.impute(self, x, c, samples, mask, size_factor, generator)

    @inference
    def log_likelihood(
        self,
        x: Any,
        c: Any = None,
        samples: int = 100,
        *,
        mask: Any = None,
        size_factor: Any = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """An importance-sampled estimate of log p(x | c) for each row, in the data's units."""
        return methods.log_likelihood(self, x, c, samples, mask, size_factor, generator)

    def config(self) -> dict[str, Any]:
        return {**super().config(), **self.condition.config(), "learned_prior": self.learned_prior}
