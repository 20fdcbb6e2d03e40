"""log p(x) by importance sampling from the posterior (Burda et al. 2016)."""

import math

import torch
from torch import Tensor

from ..ops import checks
from ..reference.common import precision
from .batch import Batch
from .core import CLAMP, Autoencoder

_ELEMENTS = 2**21  # decoded at a time


def log_likelihood(
    model: Autoencoder, batch: Batch, samples: int, generator: torch.Generator | None
) -> Tensor:
    likelihood, like = model.observation, model.anchor
    if not likelihood.is_density:
        raise ValueError(
            f"the {likelihood.name!r} likelihood is no density, so there is no log_likelihood"
        )
    samples = checks.count("samples", samples)
    decodes = max(_ELEMENTS // max(likelihood.output_width, model.latent_dim, 256), 1)
    draws = min(samples, decodes)
    result = like.new_full(batch.target.values.shape[:1], -math.inf, dtype=precision(like))
    for first in range(0, len(result), decodes // draws):
        rows = slice(first, first + decodes // draws)
        for done in range(0, samples, draws):
            shape = min(draws, samples - done), len(result[rows]), model.latent_dim
            eps = result.new_empty(shape).normal_(generator=generator)
            weights = _log_weights(model, batch.part(rows), eps)
            result[rows] = torch.logaddexp(result[rows], weights.logsumexp(0))
    return result - math.log(samples)


def _log_weights(model: Autoencoder, batch: Batch, eps: Tensor) -> Tensor:
    """log p(x | z) + log p(z) - log q(z | x), as `[draws, B]`, for noise `[draws, B, latent]`."""
    terms = model.terms(batch, samples=len(eps), eps=eps)
    z, logvar = terms.z.to(eps.dtype), terms.logvar.to(eps.dtype).clamp(*CLAMP)
    if terms.prior_mu is None or terms.prior_logvar is None:
        surprise = z**2
    else:
        surprise = (z - terms.prior_mu) ** 2 / terms.prior_logvar.exp() + terms.prior_logvar
    return 0.5 * (eps**2 + logvar - surprise).sum(2) - terms.nll
