"""The methods that all models have. `c` is None for a model with no condition."""

from typing import Any

import torch
from torch import Tensor

from ..data.inputs import Chunk
from ..data.missing import MissingCells
from ..ops import checks
from . import importance
from .batch import as_batch, as_conditions, as_latents
from .core import Autoencoder
from .generation import generate, observe
from .imputation import best_guesses
from .method_call import MethodCall


def encode(
    model: Autoencoder, x: Any, c: Any, mask: Any, size_factor: Any
) -> tuple[Tensor, Tensor]:
    call = MethodCall.on_data(model, x, c, mask, size_factor)
    if call.source is None:
        return model.posterior(as_batch(model, *call.only_chunk().data))
    both = call.tensor(lambda chunk: torch.cat(model.posterior(as_batch(model, *chunk.data)), 1))
    return both[:, : model.latent_dim], both[:, model.latent_dim :]


def decode(model: Autoencoder, z: Any, c: Any, size_factor: Any) -> Any:
    def means(chunk: Chunk) -> Tensor:
        z, c, _, size_factor = chunk.data
        z = as_latents(model, z)
        return observe(model, z, as_conditions(model, c, z.shape[0]), size_factor)

    return MethodCall.on_latents(model, z, c, size_factor).rows(means)


def sample(
    model: Autoencoder,
    n: int | None,
    c: Any,
    noise: bool,
    size_factor: Any,
    generator: torch.Generator | None,
) -> Any:
    def draws(chunk: Chunk) -> Tensor:
        nothing, c, _, size_factor = chunk.data
        rows = nothing.shape[0]
        return generate(model, rows, as_conditions(model, c, rows), size_factor, noise, generator)

    return MethodCall.on_conditions(model, n, c, size_factor).rows(draws, noise, generator)


def log_likelihood(
    model: Autoencoder,
    x: Any,
    c: Any,
    samples: int,
    mask: Any,
    size_factor: Any,
    generator: torch.Generator | None,
) -> Tensor:
    def estimates(chunk: Chunk) -> Tensor:
        return importance.log_likelihood(model, as_batch(model, *chunk.data), samples, generator)

    return MethodCall.on_data(model, x, c, mask, size_factor).tensor(estimates)


def impute(
    model: Autoencoder,
    x: Any,
    c: Any,
    samples: int,
    mask: Any,
    size_factor: Any,
    generator: torch.Generator | None,
) -> Any:
    missing, samples = MissingCells.of(x, mask, model.schema.x), checks.count("samples", samples)
    call = MethodCall.on_data(model, missing.value, c, missing.mask(), size_factor)
    return missing.filled(
        call.rows(lambda chunk: best_guesses(model, chunk.data, samples, generator))
    )
