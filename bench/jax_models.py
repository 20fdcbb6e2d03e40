"""The models in JAX, with a whole epoch jitted as one `lax.scan`."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.ndimage import map_coordinates
from jax.scipy.special import gammaln
from recipes import Recipe


def layers(widths: Sequence[int], *groups: int) -> list[Any]:
    random = np.random.default_rng(0)
    return [
        tuple(
            jnp.asarray(random.uniform(-1, 1, (*groups, rows, out)) / n**0.5, jnp.float32)
            for rows in (n, 1)
        )
        for n, out in itertools.pairwise(widths)
    ]


def network(parameters: Any, h: Any, activation: Callable[[Any], Any] = jax.nn.silu) -> Any:
    for i, (weight, bias) in enumerate(parameters):
        h = (activation(h) if i else h) @ weight + bias
    return h


def conditioned(recipe: Recipe, parameters: Any, x: Any, y: Any) -> Any:
    """The network on x and then the one-hot code of y, if there are classes."""
    if recipe.has_many_classes:
        (weight, bias), *rest = parameters
        first = x @ weight[: x.shape[1]] + weight[x.shape[1] + y] + bias
        return network(rest, jax.nn.silu(first))
    if recipe.classes:
        x = jnp.concatenate([x, jax.nn.one_hot(y, recipe.classes)], 1)
    return network(parameters, x)


def masked_heads(heads: Any, z: Any, mask: Any) -> Any:
    """[heads, rows, outputs]. Each head reads the coordinates of its row of `mask`."""
    return network(heads, z * mask[:, None], lambda h: jax.nn.leaky_relu(h, 0.2))


def guidance_parameters(recipe: Recipe) -> dict[str, Any]:
    return {
        "adversary": layers([recipe.latent + recipe.labels, 64, 64, 1], recipe.labels),
        "slope": jnp.ones(recipe.labels),
        "bias": jnp.zeros(recipe.labels),
    }


def guidance(recipe: Recipe, parameters: Any, z: Any, y: Any) -> Any:
    own = jnp.eye(recipe.labels, recipe.latent)
    mask = 1 - jnp.concatenate([own, own[:, : recipe.labels]], 1)
    seen = jnp.concatenate([11 * jax.lax.stop_gradient(z) - 10 * z, 2 * y - 1], 1)
    guesses = masked_heads(parameters["adversary"], seen, mask)
    logits = parameters["slope"] * z[:, : recipe.labels] + parameters["bias"]
    cross_entropy = optax.sigmoid_binary_cross_entropy
    return 20 * cross_entropy(logits, y).sum() + cross_entropy(guesses[..., 0], y.T).sum()


def warp(image: Any, pose: Any) -> Any:
    """One square image, `[side, side]`, under one pose."""
    (shift_x, shift_y, log_scale, angle), side = pose, len(image)
    centres = (2 * jnp.arange(side) + 1) / side - 1
    x, y = centres - shift_x, centres[:, None] - shift_y
    cos, sin = jnp.exp(-log_scale) * jnp.cos(angle), jnp.exp(-log_scale) * jnp.sin(angle)
    places = [((p + 1) * side - 1) / 2 for p in (cos * y - sin * x, cos * x + sin * y)]
    return map_coordinates(image, places, order=1)


def unsupervised_guidance(recipe: Recipe, parameters: Any, z: Any, x: Any) -> Any:
    side, ((basis, _),) = math.isqrt(recipe.data), parameters["template"]
    template = network(parameters["template"], z[:, 4:]).reshape(-1, side, side)
    moved = jax.vmap(warp)(template, 0.1 * z[:, :4]).reshape(x.shape)
    overlap = basis @ basis.T - jnp.eye(len(basis))
    return nll(recipe.likelihood, parameters, moved, x).sum() + len(x) * (overlap**2).sum()


def nll(likelihood: str, parameters: Any, output: Any, x: Any) -> Any:
    if likelihood == "squared_error":
        return (output - x) ** 2
    if likelihood == "bernoulli":
        return optax.sigmoid_binary_cross_entropy(output, x)
    if likelihood == "poisson":
        return jnp.exp(output) - x * output + gammaln(x + 1)
    spread = parameters["spread"]
    if likelihood == "gaussian":
        return 0.5 * ((output - x) ** 2 * jnp.exp(-spread) + spread + math.log(2 * math.pi))
    theta, logit = jnp.exp(spread), output - spread  # the negative binomial
    ways = gammaln(x + theta) - gammaln(theta) - gammaln(x + 1)
    return (x + theta) * jax.nn.softplus(logit) - x * logit - ways


def loss(recipe: Recipe, parameters: Any, x: Any, y: Any, eps: Any) -> Any:
    seen = jnp.log1p(x) if recipe.likelihood == "negative_binomial" else x
    mu, logvar = jnp.split(conditioned(recipe, parameters["encoder"], seen, y), 2, 1)
    z = mu + jnp.exp(0.5 * logvar) * eps
    output = conditioned(recipe, parameters["decoder"], z, y)
    total = nll(recipe.likelihood, parameters, output, x).sum()
    if recipe.learned_prior:
        prior = network(parameters["prior"], jax.nn.one_hot(y, recipe.classes))
        prior_mu, prior_logvar = jnp.split(prior, 2, 1)
        mu, logvar = (mu - prior_mu) * jnp.exp(-0.5 * prior_logvar), logvar - prior_logvar
    total -= 0.5 * (1 + logvar - mu**2 - jnp.exp(logvar)).sum()
    if recipe.kind == "GuidedVAE":
        total += guidance(recipe, parameters, z, y)
    if recipe.kind == "UnsupervisedGuidedVAE":
        total += unsupervised_guidance(recipe, parameters, z, x)
    return total / len(x)


def initial_parameters(recipe: Recipe) -> dict[str, Any]:
    parameters = dict(zip(("encoder", "decoder"), map(layers, recipe.widths()), strict=True))
    if recipe.kind == "GuidedVAE":
        parameters |= guidance_parameters(recipe)
    if recipe.has_spread:
        parameters["spread"] = jnp.zeros(recipe.data)
    if recipe.learned_prior:
        hidden = [recipe.hidden] * 2
        parameters["prior"] = layers([recipe.classes, *hidden, 2 * recipe.latent])
    if recipe.kind == "UnsupervisedGuidedVAE":
        parameters["template"] = layers([recipe.latent - 4, recipe.data])
    return parameters


def trainer(recipe: Recipe, x: np.ndarray, y: np.ndarray, unroll: int = 1) -> Callable[[], None]:
    """One epoch. The scan's body has `unroll` steps."""
    parameters, adam = initial_parameters(recipe), optax.adam(1e-3)

    @functools.partial(jax.jit, donate_argnums=0)
    def epoch(state: Any, x: Any, y: Any) -> Any:
        def step(carry: Any, drawn: Any) -> Any:
            (weights, moments), (rows, eps) = carry, drawn
            value, grads = jax.value_and_grad(functools.partial(loss, recipe))(
                weights, x[rows], y[rows], eps
            )
            updates, moments = adam.update(grads, moments)
            return (optax.apply_updates(weights, updates), moments), value

        key, order, noise = jax.random.split(state[1], 3)
        rows = jax.random.permutation(order, len(x)).reshape(-1, recipe.batch)
        eps = jax.random.normal(noise, (*rows.shape, recipe.latent))
        carry, values = jax.lax.scan(step, state[0], (rows, eps), unroll=unroll)
        return (carry, key), values.mean()

    state, data = (
        ((parameters, adam.init(parameters)), jax.random.key(0)),
        (jnp.asarray(x), jnp.asarray(y)),
    )

    def run() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(epoch(state, *data))

    return run


def sampler(recipe: Recipe, c: np.ndarray) -> Callable[[], None]:
    @jax.jit
    def sample(decoder: Any, c: Any, key: Any) -> Any:
        key, noise = jax.random.split(key)
        output = conditioned(recipe, decoder, jax.random.normal(noise, (len(c), recipe.latent)), c)
        return jax.nn.sigmoid(output) if recipe.likelihood == "bernoulli" else output, key

    decoder, classes, key = layers(recipe.widths()[1]), jnp.asarray(c), jax.random.PRNGKey(0)

    def run() -> None:
        nonlocal key
        x, key = sample(decoder, classes, key)
        x.block_until_ready()

    return run
