import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .categorical_loss import categorical_loss
from .common import precision, reduce, scaled_by


def softplus(x: Tensor) -> Tensor:
    """log(1 + e^x), with finite derivatives of every order for every finite x."""
    negative = x < 0
    return torch.where(negative, 0.0, x) + torch.log1p(torch.exp(torch.where(negative, x, -x)))


def _times_count(count: Tensor, value: Tensor) -> Tensor:
    """count * value, where no count of an impossible event is zero."""
    return count * torch.where((count == 0) & value.isinf(), 0.0, value)


def _elementwise(likelihood: str, output: Tensor, target: Tensor, spread: Tensor) -> Tensor:
    if likelihood == "squared_error":
        return (output - target) ** 2
    if likelihood == "gaussian":
        return 0.5 * ((output - target) ** 2 * torch.exp(-spread) + spread + math.log(2 * math.pi))
    if likelihood == "bernoulli":
        return target * softplus(-output) + (1 - target) * softplus(output)
    if likelihood == "poisson":
        return output.exp() - _times_count(target, output) + torch.lgamma(target + 1)
    theta, logit = spread.exp(), output - spread
    ways = torch.lgamma(theta + target) - torch.lgamma(theta) - torch.lgamma(target + 1)
    return theta * softplus(logit) + _times_count(target, softplus(-logit)) - ways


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
