import math

import torch
from torch import Tensor

from .common import precision, reduce, with_free_bits
from .noise import draw_seed, draw_seed_to_keep, normal_noise


def _exp_excess(v: Tensor) -> Tensor:
    """e^v - 1 - v, by its series where the difference would cancel."""
    small = v.abs() < 0.25
    x = torch.where(small, v, 0.0)
    series = torch.zeros_like(x)
    for n in range(13 if v.dtype is torch.float64 else 7, 1, -1):
        series = series * x + 1 / math.factorial(n)
    return torch.where(small, x * x * series, torch.expm1(v) - v)


def reparameterize_kl(
    mu: Tensor,
    logvar: Tensor,
    prior_mu: Tensor | None = None,
    prior_logvar: Tensor | None = None,
    *,
    eps: Tensor | None = None,
    seed: Tensor | None = None,
    generator: torch.Generator | None = None,
    clamp: tuple[float, float] | None = None,
    free_bits: float = 0.0,
    samples: int | None = None,
    reduction: str = "batchmean",
) -> tuple[Tensor, Tensor]:
    """The twin of `lvae_fast.reparameterize_kl`."""
    dtype = precision(mu)
    mean, logvar = mu.to(dtype), logvar.to(dtype)
    if clamp is not None:
        logvar = logvar.clamp(*clamp)
    if eps is None:
        if seed is None and generator is None and torch.compiler.is_compiling():
            seed = draw_seed_to_keep(mu.device)
        elif seed is None:
            seed = draw_seed(mu.device, generator)
        eps = normal_noise(torch.as_tensor(seed, device=mu.device), mu.shape, samples, dtype)
    z = (mean + torch.exp(0.5 * logvar) * eps.to(dtype)).to(mu.dtype)

    gap = mean if prior_mu is None else mean - prior_mu.to(dtype)
    distance = gap * gap
    if prior_logvar is not None:
        prior_logvar = prior_logvar.to(dtype)
        distance, logvar = distance * torch.exp(-prior_logvar), logvar - prior_logvar
    kl = 0.5 * (_exp_excess(logvar) + distance)
    return z, with_free_bits(kl, free_bits, reduction) if free_bits else reduce(kl, reduction)
