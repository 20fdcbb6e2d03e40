"""The Poisson and negative binomial losses, in forms that keep their digits at any count.

The textbook forms subtract terms of the size of k log k to leave a few nats. Here the leading terms
of Stirling's series are merged with the others first, into logarithms of ratios that are near 1
wherever a count is likely. Each `where` also selects its inputs, since the side that is not taken
would otherwise put NaN into the gradients.
"""

import math

import torch
from torch import Tensor

from .common import softplus

# The coefficients of Stirling's series, which is exact in float64 from _SERIES_FROM on.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_SERIES_FROM = 9.0


def _gamma_rest(x: Tensor) -> Tensor:
    """lgamma(x + 1) - (x + 1/2) log(x + 1) + x, which lies between -0.082 and 0."""
    small = x < _SERIES_FROM
    low, inverse = torch.where(small, x, 0.0), 1 / (torch.where(small, _SERIES_FROM, x) + 1)
    square, series = inverse * inverse, torch.zeros_like(inverse)
    for coefficient in reversed(_STIRLING):
        series = series * square + coefficient
    direct = torch.lgamma(low + 1) - (low + 0.5) * low.log1p() + low
    return torch.where(small, direct, series * inverse + (0.5 * math.log(2 * math.pi) - 1))


def _times_count(count: Tensor, value: Tensor) -> Tensor:
    """count * value, where no count of an impossible event is zero."""
    return count * torch.where((count == 0) & value.isinf(), 0.0, value)


def _is_near(log_mean: Tensor, log_count: Tensor) -> Tensor:
    """Whether the mean is so close to the count that a difference of logarithms loses digits."""
    return (log_mean - log_count).abs() < 2


def poisson_nll(log_mean: Tensor, count: Tensor) -> Tensor:
    """m - k + k log((k + 1) / m), and small terms."""
    log_count = count.log1p()
    near = _is_near(log_mean, log_count)
    gap, inverse = log_mean.exp() - count, torch.where(near, -log_mean, 0.0).exp()
    excess = torch.where(near, 1 - gap, 0.0) * inverse
    surprise = torch.where(near, excess.log1p(), log_count - log_mean)
    return (gap + _times_count(count, surprise)) + (0.5 * log_count + _gamma_rest(count))


def negative_binomial_nll(log_mean: Tensor, count: Tensor, log_theta: Tensor) -> Tensor:
    """theta log(a / (c q)) + k log(b / (c p)), and small terms.

    p is m / (m + theta) and q is 1 - p. a, b and c are theta, k and their sum, each plus 1.
    """
    log_largest = math.log(torch.finfo(log_mean.dtype).max)
    # A larger theta is Poisson's limit to within rounding, and its square would overflow.
    log_theta = log_theta.clamp(max=0.47 * log_largest)
    theta, logit, log_count = log_theta.exp(), log_mean - log_theta, count.log1p()
    a, b, c = theta + 1, count + 1, theta + count + 1
    log_c_over_a = (count / a).log1p()

    # Both excesses come from one gap, so that its rounding cancels between the two logarithms.
    near = _is_near(log_mean, log_count) & (log_theta > 0)
    near_log_mean, near_theta = torch.where(near, log_mean, 0.0), torch.where(near, theta, 1.0)
    mean = near_log_mean.exp()
    gap = mean - torch.where(near, count, 1.0)
    first_excess = (gap + mean / near_theta) / torch.where(near, c, 2.0)
    second_excess = (1 - gap) * (-near_log_mean).exp() * (near_theta / torch.where(near, c, 2.0))
    first = torch.where(near, first_excess.log1p(), softplus(logit) - log_c_over_a)
    surprise = torch.where(near, second_excess.log1p(), softplus(-logit) - (theta / b).log1p())

    # log(1 + k / theta), with a floor on theta that keeps the ratio finite.
    floor = log_count.detach() + (3 - log_largest)
    floored = torch.where(log_theta < floor, floor, log_theta)
    growth = (count * (-floored).exp()).log1p() + torch.where(count == 0, 0.0, floored - log_theta)
    rests = _gamma_rest(count) + (_gamma_rest(theta) - _gamma_rest(theta + count))
    return (theta * first + _times_count(count, surprise)) + (
        0.5 * (log_count - log_c_over_a) + growth + rests
    )
