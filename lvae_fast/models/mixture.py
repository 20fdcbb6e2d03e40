"""A Gaussian mixture over z, fitted after training, from which tables and images are sampled.

The training rows' codes never fill the prior evenly, and draws from its gaps decode to rows that
are unlike the data (Ghosh et al. 2020).
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .weight_sample import WeightSample

_MOST_COMPONENTS, _ROWS_FOR_A_COMPONENT = 16, 200
_MOST_ROWS, _LEAST_DRAWS, _MOST_COORDINATES = 2**14, 2**13, 32
_ITERATIONS = 40
_LEAST_VARIANCE = 0.05  # of an active coordinate's posterior mean


class Mixture(nn.Module):
    """Over z in the prior's standard units. It is N(0, I) until it is fitted.

    `fitted_to` has the weights of the encoder whose codes it describes. Once a loop of the user's
    has trained that encoder further, the model samples from the prior again.
    """

    weights: Tensor
    means: Tensor
    factors: Tensor  # the Cholesky factors of the covariances

    def __init__(self, latent_dim: int) -> None:
        super().__init__()
        self.register_buffer("weights", torch.full((_MOST_COMPONENTS,), 1 / _MOST_COMPONENTS))
        self.register_buffer("means", torch.zeros(_MOST_COMPONENTS, latent_dim))
        self.register_buffer("factors", torch.zeros(_MOST_COMPONENTS, latent_dim, latent_dim))
        # On the meta device, `eye` would take seconds of imports.
        self.factors.diagonal(0, 1, 2).fill_(1)
        self.fitted_to: WeightSample | None = None

    def is_stale(self, encoder: nn.Module) -> bool:
        return self.fitted_to is not None and not self.fitted_to.matches(encoder)

    def draw(self, rows: int, generator: torch.Generator | None) -> Tensor:
        eps = self.means.new_empty(rows, self.means.shape[1]).normal_(generator=generator)
        if not rows:
            return eps
        chosen = torch.multinomial(self.weights.float(), rows, True, generator=generator)
        each = torch.einsum("kij,bj->bki", self.factors, eps) + self.means
        return each[torch.arange(rows, device=eps.device), chosen]

    def log_ratio(self, z: Tensor) -> Tensor:
        """The log of its density over that of N(0, I), for `z [B, latent_dim]`."""
        weights, means, factors = (
            t.to(z)[self.weights > 0] for t in (self.weights, self.means, self.factors)
        )
        whitened = (z - means[:, None]) @ factors.inverse().mT
        scales = weights.log() - factors.diagonal(0, 1, 2).log().sum(1)
        each = scales[:, None] - whitened.square().sum(2) / 2
        return each.logsumexp(0) + z.square().sum(1) / 2

    def fit(
        self, posteriors: Iterable[tuple[Tensor, Tensor]], total: Callable[[Tensor], Tensor]
    ) -> None:
        """To draws from posteriors, given as chunks of means and standard deviations.

        `total` sums a tensor on the CPU over all processes.
        """
        generator, size = torch.Generator().manual_seed(0), self.means.shape[1]
        mu, sigma = sample_rows(posteriors, size, generator)
        sums = total(torch.stack([mu**0, mu, mu**2]).sum(1))
        rows, variances = int(sums[0, 0]), sums[2] / sums[0] - (sums[1] / sums[0]) ** 2
        active = variances.argsort(descending=True)[:_MOST_COORDINATES]
        active = active[variances[active] > _LEAST_VARIANCE]
        draws = -(-_LEAST_DRAWS // max(rows, 1))
        mu, sigma = (t[:, active].repeat(draws, 1) for t in (mu, sigma))
        count = min(max(rows // _ROWS_FOR_A_COMPONENT, 1), _MOST_COMPONENTS)
        directions = mu.new_empty(len(active), count).normal_(generator=generator)
        z = mu + sigma * torch.empty_like(mu).normal_(generator=generator)
        weights, means, covariances = _expectation_maximisation(
            z, (z @ directions).softmax(1), lambda sums: total(sums) / draws
        )
        embedding = torch.eye(size, dtype=torch.float64, device="cpu")[active]
        whole = embedding.T @ covariances @ embedding + torch.diag(1 - embedding.sum(0))
        self.weights.zero_()[:count].copy_(weights)
        self.means[:count].copy_(means @ embedding)
        self.factors[:count].copy_(torch.linalg.cholesky(whole))


def attach_mixture(model: Any) -> None:
    """Gives the model a mixture, which its `state_dict` holds only while it suits the encoder."""
    model.mixture = Mixture(model.latent_dim)
    model.register_state_dict_post_hook(_write_prior_if_stale)
    model.register_load_state_dict_post_hook(_note_loaded_encoder)


def current_mixture(model: Any) -> Mixture | None:
    """What the model draws z from, or None for the prior."""
    mixture = model.mixture
    return None if mixture is None or mixture.is_stale(model.encoder) else mixture


def _write_prior_if_stale(model: Any, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    if model.mixture.is_stale(model.encoder):
        prior = Mixture(model.latent_dim).to(model.mixture.means)
        state.update(prior.state_dict(prefix=f"{prefix}mixture."))


def _note_loaded_encoder(model: Any, keys: Any) -> None:
    if not any(key.endswith("mixture.means") for key in keys.missing_keys):
        model.mixture.fitted_to = WeightSample.of(model.encoder)


def sample_rows(
    posteriors: Iterable[tuple[Tensor, Tensor]], size: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """A uniform sample, in one pass: the finite rows with the least random keys."""
    parts = [torch.empty(0, 1 + 2 * size, dtype=torch.float32, device="cpu")]

    def least() -> Tensor:
        rows = torch.cat(parts)
        rows = rows[rows.isfinite().all(1)]
        return rows[rows[:, 0].argsort(stable=True)[:_MOST_ROWS]]

    for mu, sigma in posteriors:
        keys = parts[0].new_empty(len(mu), 1).uniform_(generator=generator)
        parts.append(torch.cat([keys, mu.to(keys), sigma.to(keys)], 1))
        if sum(map(len, parts)) > 2 * _MOST_ROWS:
            parts = [least()]
    _, mu, sigma = least().split([1, size, size], 1)
    return mu, sigma


def _expectation_maximisation(
    z: Tensor, shares: Tensor, total: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, means and covariances, from each component's first share of each point.

    Both steps are one product with the points' moments, and processes exchange only their sums.
    """
    padded = nn.functional.pad(z, (1, 0), value=1)
    products = (padded[:, :, None] * padded[:, None]).flatten(1)
    prior = torch.eye(padded.shape[1], dtype=torch.float64, device="cpu")  # one row of N(0, I)
    for _ in range(_ITERATIONS):
        sums = total((shares.T @ products).double()).unflatten(1, prior.shape) + prior
        counts = sums[:, 0, 0]
        moments = sums / counts[:, None, None]
        # The inverse of these moments is the quadratic form of 1 + a Mahalanobis distance squared.
        forms, offsets = moments.inverse().flatten(1), counts.log() - moments.logdet() / 2
        shares = torch.addmm(offsets.to(z), products, forms.T.to(z), alpha=-0.5).softmax(1)
        shares = nn.functional.threshold(shares, 1e-12, 0)  # denormals would slow the product
    means = moments[:, 1:, 0]
    return counts / counts.sum(), means, moments[:, 1:, 1:] - means[:, :, None] * means[:, None]
