"""The count likelihoods against 120 digits, over the whole range of counts and parameters."""

import functools
import itertools
import math

import mpmath
import pytest
import torch

import lvae_fast as lv
from lvae_fast.ops.checks import COUNT_LIKELIHOODS

COUNTS = [0, 0.25, 1, 2, 5, 9, 30, 1000, 123_456, 2_000_001, 16_000_000, 2**30]
LOG_DISPERSIONS = [-200, -100, -86, -20, -3, -0.1, 0, 2.3, 7, 14, 20, 35, 40, 60, 100]
RESULTS = ["loss", "output's gradient", "target's gradient", "log_dispersion's gradient"]


def log_means(count):
    """Means that make the count likely, unlikely and all but impossible."""
    deviation = 2 / math.sqrt(count + 4)
    shifts = [0, -deviation, deviation, -0.4, 0.3, -1.9, 2.1]
    return [math.log(count + 0.5) + shift for shift in shifts] + [-150, -90, -30, 0, 22]


@functools.cache
def gamma_terms(x):
    return mpmath.loggamma(x), mpmath.digamma(x)


def poisson(output, k, _):
    mean, (log_factorial, slope) = mpmath.exp(output), gamma_terms(k + 1)
    return mean - k * output + log_factorial, mean - k, slope - output, 0


def negative_binomial(output, k, spread):
    theta, odds = mpmath.exp(spread), mpmath.exp(output - spread)
    (a, da), (b, db), (c, dc) = (gamma_terms(x) for x in (theta, k + 1, theta + k))
    up, down, d_output = mpmath.log1p(odds), mpmath.log1p(1 / odds), (theta * odds - k) / (1 + odds)
    loss = theta * up + k * down + a + b - c
    return loss, d_output, down + db - dc, theta * (up + da - dc) - d_output


@functools.cache
@mpmath.workdps(120)
def exact(likelihood):
    """Float32 inputs, the results, and how fast those change with the log mean."""
    formula, spreads = (poisson, [0]) if likelihood == "poisson" else (negative_binomial, None)
    points = [
        (output, count, spread)
        for count, spread in itertools.product(COUNTS, spreads or LOG_DISPERSIONS)
        for output in log_means(count)
    ]
    # One where the mean overflows float32, and the loss does not.
    inputs = torch.tensor(points + ([] if spreads else [(100, 3, 2)]))
    results, slopes, step = [], [], mpmath.mpf(2) ** -60
    for output, count, spread in (map(mpmath.mpf, point) for point in inputs.tolist()):
        here, beside = formula(output, count, spread), formula(output + step, count, spread)
        results.append([float(x) for x in here])
        slopes.append([float(abs(y - x) / step) for x, y in zip(here, beside, strict=True)])
    return inputs.T, *(torch.tensor(x, dtype=torch.float64).T for x in (results, slopes))


def loss_and_gradients(ops, likelihood, inputs):
    output, target, spread = inputs = [x.clone().requires_grad_() for x in inputs]
    options = {} if likelihood == "poisson" else {"log_dispersion": spread}
    loss = ops.reconstruction_loss(output, target, likelihood, reduction="none", **options)
    return [loss, *torch.autograd.grad(loss.sum(), inputs, materialize_grads=True)]


def assert_exact(found, likelihood, by_autograd=False):
    """To 32 ulp of the result or of 1, and what moving the log mean by a few ulp would change."""
    inputs, results, slopes = exact(likelihood)
    eps, largest = torch.finfo(found[0].dtype).eps, torch.finfo(found[0].dtype).max
    rounding = 4 + inputs[0].abs() + inputs[2].abs()
    for name, ours, truth, slope in zip(RESULTS, found, results, slopes, strict=False):
        ours = ours.detach().cpu().double()
        bound = eps * (32 * truth.abs().clamp(min=1) + rounding * slope)
        if by_autograd and name == RESULTS[3]:  # it adds terms of the size of output's gradient
            bound += 8 * eps * results[1].abs()
        share = torch.where(truth.abs() < largest / 100, (ours - truth).abs() / bound, ours.isnan())
        worst = share.nan_to_num(torch.inf).argmax()
        assert share[worst] <= 1, (
            f"the {name} at {inputs[:, worst].tolist()} is {ours[worst]}, not {truth[worst]}: "
            f"{share[worst]:.1f} times the bound"
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("likelihood", COUNT_LIKELIHOODS)
def test_the_kernels_are_exact(device, likelihood, dtype):
    inputs = exact(likelihood)[0].to(device, dtype)
    assert_exact(loss_and_gradients(lv, likelihood, inputs), likelihood)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("likelihood", COUNT_LIKELIHOODS)
def test_the_reference_is_exact(likelihood, dtype):
    inputs = exact(likelihood)[0].to(dtype)
    assert_exact(loss_and_gradients(lv.reference, likelihood, inputs), likelihood, by_autograd=True)


@pytest.mark.parametrize("likelihood", COUNT_LIKELIHOODS)
def test_the_reference_has_second_derivatives(likelihood):
    def loss(output, target, spread):
        options = {} if likelihood == "poisson" else {"log_dispersion": spread}
        return lv.reference.reconstruction_loss(output, target, likelihood, **options)

    points = [(0.5, 2, 1), (-3, 0.5, -2), (3, 30, 4), (6, 12, 40), (1, 200, -30)]
    inputs = [x.requires_grad_() for x in torch.tensor(points, dtype=torch.float64).T.clone()]
    assert torch.autograd.gradgradcheck(loss, inputs)


@pytest.mark.parametrize("ops", [lv, lv.reference])
@pytest.mark.parametrize("likelihood", COUNT_LIKELIHOODS)
def test_a_mean_of_zero_allows_only_a_count_of_zero(device, ops, likelihood):
    inputs = torch.tensor([[-torch.inf, -torch.inf], [0, 3], [1, 1]], device=device)
    loss, d_output, _, d_spread = loss_and_gradients(ops, likelihood, inputs)
    assert loss.tolist() == [0, torch.inf] and d_output.tolist() == [0, -3] and d_spread[0] == 0


@pytest.mark.parametrize("ops", [lv, lv.reference])
@pytest.mark.parametrize("likelihood", COUNT_LIKELIHOODS)
def test_a_nan_or_a_negative_count_shows(device, ops, likelihood):
    points = [(torch.nan, 0, 1), (torch.nan, 4, 1), (torch.inf, 0, 1), (torch.inf, 4, 1)]
    points += [(1, count, 1) for count in (torch.nan, torch.inf, -1, -2, -4, -7, -1000)]
    if likelihood != "poisson":
        points += [(1, 0, torch.nan), (1, 4, torch.nan), (1, 4, -torch.inf), (1, -7, 5)]
    loss = loss_and_gradients(ops, likelihood, torch.tensor(points, device=device).T)[0]
    assert not loss.isfinite().any()
