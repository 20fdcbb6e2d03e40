"""The best guess at each missing value, by adaptive importance sampling of p(z | what is observed).

Each round completes a row in several ways, encodes each completion, and draws z from the mixture of
those posteriors. Only the observed values weigh the draws, so a guess never confirms itself, as it
does when reconstructions are simply fed back (Simkus and Gutmann 2023).
"""

import torch
from torch import Tensor

from ..data import Data
from ..reference.common import precision
from .batch import Batch, as_batch
from .core import CLAMP, Autoencoder
from .method_call import rows_at_once
from .mixture import Mixture, current_mixture

_COMPLETIONS = 16  # of a row, in each round


def best_guesses(
    model: Autoencoder, data: Data, samples: int, generator: torch.Generator | None
) -> Tensor:
    """x, in which each row that the mask hides anything of is replaced by the model's guess."""
    data = data.to(model.anchor.device)
    assert data.mask is not None
    result = data.x.flatten(1).to(
        torch.promote_types(precision(data.x), model.anchor.dtype), copy=True
    )
    incomplete = (~data.mask).flatten(1).any(1).nonzero()[:, 0]
    for rows in incomplete.split(max(rows_at_once(model) // _COMPLETIONS, 1)):
        if len(rows):
            result[rows] = _guess(model, data.take(rows), samples, generator).to(result.dtype)
    return result.view(data.x.shape)


def _guess(
    model: Autoencoder, data: Data, samples: int, generator: torch.Generator | None
) -> Tensor:
    likelihood, rows, count = model.observation, len(data.x), _COMPLETIONS
    given = as_batch(model, *data)
    # From here on, a row's completions follow each other along the first axis.
    batch = given.part(torch.arange(rows, device=data.x.device).repeat_interleave(count))
    assert data.mask is not None
    x, mask = (t.flatten(1).repeat_interleave(count, 0) for t in (data.x, data.mask))
    size_factor, prior = batch.target.size_factor, model.prior(given.c)
    mixture = current_mixture(model)
    completed, means, log_masses = batch, [], []
    for _ in range(-(-samples // count)):
        z, log_ratio = _propose(model, completed, prior, mixture, rows, generator)
        output = model.output(z, batch.c).flatten(1)
        nll = likelihood.nll(output, batch.target, "sample").view(rows, count)
        log_weights = log_ratio - nll
        weights = log_weights.softmax(1)
        expectations = likelihood.expectations(output, size_factor).unflatten(0, (rows, count))
        means.append((expectations * weights[..., None]).sum(1))
        log_masses.append(log_weights.logsumexp(1, keepdim=True))
        chosen = torch.multinomial(weights, count, True, generator=generator)
        chosen += count * torch.arange(rows, device=chosen.device)[:, None]
        filled = likelihood.completed(x, mask, output[chosen.flatten()], size_factor, generator)
        completed = batch._replace(
            target=likelihood.target(filled, None, size_factor, model.anchor.dtype)
        )
    mean = (torch.stack(log_masses).softmax(0) * torch.stack(means)).sum(0)
    return likelihood.best_guess(mean, torch.where(mask[::count], x[::count], torch.nan))


def _propose(
    model: Autoencoder,
    completed: Batch,
    prior: tuple[Tensor | None, Tensor | None],
    mixture: Mixture | None,
    rows: int,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor]:
    """A z from each completion's posterior, and log p(z) - log q(z) for their mixture q."""
    mu, logvar = (t.to(precision(t)).unflatten(0, (rows, -1)) for t in model.posterior(completed))
    logvar = logvar.clamp(*CLAMP)
    prior_mu, prior_logvar = (torch.zeros_like(mu[:, 0]) if t is None else t for t in prior)
    # One draw is the prior's, which bounds the weights wherever the encoder is wrong.
    mu[:, 0], logvar[:, 0] = prior_mu, prior_logvar
    z = mu + (logvar / 2).exp() * torch.empty_like(mu).normal_(generator=generator)
    gaps = (z[:, :, None] - mu[:, None]) * (-logvar / 2).exp()[:, None]
    log_densities = -0.5 * (gaps.square().sum(3) + logvar.sum(2)[:, None])
    log_ratio = log_densities[..., 0] - log_densities.logsumexp(2)
    if mixture is not None:
        standard = gaps[:, :, 0].flatten(0, 1)
        log_ratio += mixture.log_ratio(standard).view_as(log_ratio)
    return z.flatten(0, 1).to(model.anchor.dtype), log_ratio
