"""Each op's forward and backward pass in JAX, with the arguments of its namesake in work.py."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax_models
import numpy as np
import torch
from recipes import GUIDED
from timing import Timed

_RANDOM = np.random.default_rng(0)


class Work(NamedTuple):
    forward: Callable[[Any, Any], Any]
    leaves: Any  # which get gradients
    data: Any = None


def _normal(*shape: int, dtype: Any = jnp.float32) -> Any:
    return jnp.asarray(_RANDOM.standard_normal(shape, np.float32), dtype)


def reparameterize_kl(
    shape: Sequence[int], dtype: torch.dtype = torch.float32, strided: bool = False
) -> Work:
    def forward(leaves: Any, key: Any) -> Any:
        mu, logvar = jnp.split(leaves, 2, 1) if strided else leaves
        z = mu + jnp.exp(0.5 * logvar) * jax.random.normal(key, mu.shape, mu.dtype)
        return z, (mu * mu + jnp.exp(logvar) - 1 - logvar).sum() * (0.5 / len(mu))

    whole = _normal(shape[0], 2 * shape[1], dtype=str(dtype).removeprefix("torch."))
    return Work(forward, whole if strided else jnp.split(whole, 2, 1), jax.random.key(0))


def reconstruction_loss(likelihood: str, shape: Sequence[int]) -> Work:
    def forward(leaves: Any, target: Any) -> Any:
        return jax_models.nll(likelihood, leaves, leaves["output"], target).sum() / len(target)

    leaves = {"output": _normal(*shape)}
    if likelihood in ("gaussian", "negative_binomial"):
        leaves["spread"] = _normal(*shape[1:])
    target = _RANDOM.random(shape, np.float32)
    if likelihood in ("poisson", "negative_binomial"):
        target = _RANDOM.poisson(4 * target)
    return Work(forward, leaves, jnp.asarray(target, jnp.float32))


def head_logits(rows: int, latent: int, count: int, hidden: Sequence[int]) -> Work:
    def forward(leaves: Any, mask: Any) -> Any:
        z, heads = leaves
        return jax_models.masked_heads(heads, z, mask).transpose(1, 0, 2)

    heads = jax_models.layers([latent, *hidden, 1], count)
    return Work(forward, (_normal(rows, latent), heads), 1 - jnp.eye(count, latent))


def guidance(rows: int, latent: int, count: int) -> Work:
    def forward(leaves: Any, y: Any) -> Any:
        return jax_models.guidance(recipe, leaves[1], leaves[0], y) / rows

    recipe = GUIDED._replace(latent=latent, labels=count)
    leaves = _normal(rows, latent), jax_models.guidance_parameters(recipe)
    return Work(forward, leaves, (_normal(rows, count) > 0).astype(jnp.float32))


def mlp(rows: int, widths: Sequence[int]) -> Work:
    leaves = jax_models.layers(widths), _normal(rows, widths[0])
    return Work(lambda leaves, _: jax_models.network(*leaves), leaves)


def _both_ways(work: Work) -> tuple[Callable[[Any], Any], Any]:
    """The outputs and gradients as a function of one argument, and a value for that."""

    def run(inputs: Any) -> Any:
        leaves, data, upstream = inputs
        outputs, backward = jax.vjp(lambda leaves: work.forward(leaves, data), leaves)
        return outputs, backward(upstream)

    outputs = jax.eval_shape(work.forward, work.leaves, work.data)
    upstream = jax.tree.map(lambda y: jnp.ones(y.shape, y.dtype), outputs)
    return run, (work.leaves, work.data, upstream)


def _timed(function: Callable[[Any], Any], inputs: Any, per: int) -> Timed:
    compiled = jax.jit(function).lower(inputs).compile()
    # Small calls overlap their dispatch with the last one's work. Large ones would fill the memory.
    calls = 2 if sum(x.size for x in jax.tree.leaves(inputs)) > 2**26 else 8

    def run() -> None:
        for _ in range(calls):
            results = compiled(inputs)
        jax.block_until_ready(results)

    return Timed(run, calls * per)


def eager_calls(work: Work) -> Timed:
    """Both passes are one jitted call, as JAX's users have them."""
    return _timed(*_both_ways(work), 1)


def scanned_calls(work: Work, repeats: int) -> Timed:
    """Each repeat has inputs of its own, so that the compiler cannot do the work just once."""
    if repeats == 1:
        return eager_calls(work)
    run, inputs = _both_ways(work)

    def scanned(stacked: Any) -> Any:
        return jax.lax.scan(lambda _, each: (None, run(each)), None, stacked, unroll=4)[1]

    return _timed(scanned, jax.tree.map(lambda x: jnp.stack([x] * repeats), inputs), repeats)
