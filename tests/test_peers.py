"""The benchmarks' faster peers compute what their plain forms do."""

import copy
import importlib.util
from functools import partial

import plain_models
import pytest
import torch
from processes import measure_alone
from recipes import FAMILY, GUIDED, SMALL
from torch import nn
from torch.testing import assert_close

CPU = torch.device("cpu")


def tiny(recipe):
    return recipe._replace(data=16, hidden=8, batch=6)


def test_an_embedding_is_a_one_hot_layer():
    ours, plain = (
        plain_models.EmbeddingNetwork([7, 5, 2], 4),
        plain_models.OneHotNetwork([7, 5, 2], 4),
    )
    plain[0].weight.data = torch.cat([ours.first.weight, ours.embedding.weight.T], 1)
    plain[0].bias, plain[2] = ours.first.bias, ours.rest[0]
    x, y = torch.randn(9, 3), torch.randint(4, (9,))
    assert_close(ours(x, y), plain(x, y))


@pytest.mark.parametrize("recipe", [SMALL, GUIDED], ids=["CVAE", "GuidedVAE"])
def test_the_functional_step_is_adams(recipe):
    first, batch = plain_models.Model(tiny(recipe)), tiny(recipe).rows(1, CPU)
    second = copy.deepcopy(first)
    for step in (plain_models.adam_step(first, first), plain_models.functional_step(second)):
        torch.manual_seed(0)
        for _ in range(3):
            step(*batch)
    assert_close(second.state_dict(), first.state_dict())


def test_chunks_give_the_whole_result():
    model, (x, c) = plain_models.GaussianMethods(tiny(SMALL)), tiny(SMALL).rows(1, CPU)
    assert_close(plain_models.in_chunks(model.encode, 4)(x, c), model.encode(x, c))
    assert_close(plain_models.in_chunks(model.decode, 4)(x[:, :2], c), model.decode(x[:, :2], c))


def jax_layers(network):
    linear = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    weights = [layer.weight.T for layer in linear]
    if isinstance(network, plain_models.EmbeddingNetwork):
        weights[0] = torch.cat([weights[0], network.embedding.weight])
    pairs = zip(weights, linear, strict=True)
    return [(weight.numpy(), layer.bias[None].detach().numpy()) for weight, layer in pairs]


@torch.no_grad()
def compare_losses_with_jax():
    import jax
    import jax_models

    for recipe in (tiny(recipe) for recipe in FAMILY if recipe.kind != "GuidedVAE"):
        model, (x, y) = plain_models.Model(recipe).requires_grad_(False), recipe.rows(1, CPU)
        parameters = {name: jax_layers(network) for name, network in model.named_children()}
        if recipe.has_spread:
            parameters["spread"] = model.spread.normal_().numpy()
        made = jax.eval_shape(partial(jax_models.initial_parameters, recipe))
        assert jax.tree.map(lambda t: t.shape, made) == jax.tree.map(lambda t: t.shape, parameters)
        with torch.random.fork_rng():
            eps = torch.randn_like(torch.empty(len(x), 2 * recipe.latent).chunk(2, 1)[0])
        loss = jax.jit(partial(jax_models.loss, recipe))
        assert_close(
            float(loss(parameters, x.numpy(), y.numpy(), eps.numpy())),
            model(x, y).item(),
            rtol=1e-4,
            atol=0,
        )


@pytest.mark.skipif(importlib.util.find_spec("optax") is None, reason="needs JAX and optax")
def test_jax_has_pytorchs_loss():
    """In a process of its own, because JAX's threads make later forks unsafe."""
    script = "import test_peers; test_peers.compare_losses_with_jax()"
    (outcome,) = measure_alone([partial(partial, exec, script, {})], 1, 300)
    assert outcome is None
