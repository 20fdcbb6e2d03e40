import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .categorical_loss import categorical_loss
from .common import precision, reduce, scaled_by
from .counts import negative_binomial_nll, poisson_nll


def _bernoulli_nll(logit: Tensor, target: Tensor) -> Tensor:
    """target * softplus(-logit) + (1 - target) * softplus(logit), which share one logarithm."""
    negative = logit < 0
    size = torch.where(negative, -logit, logit)  # unlike `abs`, it has a derivative at 0
    return torch.where(negative, target, 1 - target) * size + torch.log1p(torch.exp(-size))


def _elementwise(likelihood: str, output: Tensor, target: Tensor, spread: Tensor) -> Tensor:
    if likelihood == "squared_error":
        return (output - target) ** 2
    if likelihood == "gaussian":
        return 0.5 * ((output - target) ** 2 * torch.exp(-spread) + spread + math.log(2 * math.pi))
    if likelihood == "bernoulli":
        return _bernoulli_nll(output, target)
    if likelihood == "poisson":
        return poisson_nll(output, target)
    return negative_binomial_nll(output, target, spread)


def reconstruction_loss(
    output: Tensor,
    target: Tensor,
    likelihood: str,
    *,
    logvar: Tensor | float | None = None,
    log_dispersion: Tensor | float | None = None,
    size_factor: Tensor | None = None,
    classes: Sequence[int] | None = None,
    mask: Tensor | None = None,
    reduction: str = "batchmean",
) -> Tensor:
    """The twin of `lvae_fast.reconstruction_loss`."""
    if classes is not None:
        return categorical_loss(output, target, classes, mask=mask, reduction=reduction)
    dtype, sampled = precision(output), output.ndim > target.ndim
    if size_factor is not None:
        output = scaled_by(output, size_factor, sampled)
    spread = log_dispersion if logvar is None else logvar
    if not isinstance(spread, Tensor):
        spread = output.new_full((), spread or 0.0, dtype=dtype)
    inputs = [x.to(dtype) for x in (output, target, spread)]
    if mask is None:
        return reduce(_elementwise(likelihood, *inputs), reduction, sampled)
    # Selecting the inputs as well keeps a masked NaN out of the gradients.
    mask = mask.bool()
    values = _elementwise(likelihood, *(torch.where(mask, x, 0.0) for x in inputs))
    return reduce(torch.where(mask, values, 0.0), reduction, sampled)
