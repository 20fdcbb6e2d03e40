"""A compiler that recomputes activations must not draw new noise for the backward pass."""

import pytest
import torch
from torch._functorch import config
from torch.utils.checkpoint import checkpoint

import lvae_fast as lv


def draw(logvar):
    return lv.reparameterize_kl(torch.zeros_like(logvar), logvar)[0]


def assert_one_noise_both_ways(function, device="cpu", backend="aot_eager"):
    """With a mean of 0, the derivative of z by logvar is z / 2."""
    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    logvar = torch.randn(64, 8, device=device, requires_grad=True)
    first, second = compiled(logvar), compiled(logvar)
    assert not torch.equal(first, second) and first.std() > 0.5
    for z in (first, second):
        torch.testing.assert_close(torch.autograd.grad(z.sum(), logvar)[0], z / 2)


@pytest.mark.parametrize(
    "settings",
    [
        {"activation_memory_budget": 0.0},
        {"activation_memory_budget": 0.9},
        {"aggressive_recomputation": True},
    ],
    ids=str,
)
def test_settings_of_the_whole_graph(home, settings):
    with config.patch(settings):
        assert_one_noise_both_ways(draw, home)


@config.patch(activation_memory_budget=0.5)
def test_inductor_with_two_draws(home):
    assert_one_noise_both_ways(lambda logvar: draw(logvar) - draw(logvar), home, "inductor")


@config.patch(activation_memory_budget=0.5)
@pytest.mark.parametrize(
    "function",
    [
        lambda logvar: checkpoint(draw, logvar, use_reentrant=False),
        torch.vmap(draw, randomness="different"),
        lambda logvar: lv.reference.reparameterize_kl(torch.zeros_like(logvar), logvar)[0],
    ],
    ids=["checkpoint", "vmap", "reference"],
)
def test_other_ways_to_call_the_op(function):
    assert_one_noise_both_ways(function)


def test_a_budget_for_one_region():
    budget = getattr(torch.autograd.graph, "region_activation_memory_budget", None)
    if budget is None:
        pytest.skip("this torch has no budgets for regions")

    def function(logvar):
        with budget(0.5):
            return draw(logvar)

    assert_one_noise_both_ways(function)
