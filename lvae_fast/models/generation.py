"""From z to rows of data."""

from typing import Any

import torch
from torch import Tensor

from ..ops import reparameterize_kl
from ..ops.internals import has_other_hooks, is_customised, member
from ..ops.router import can_read
from .batch import Batch, as_size_factors
from .core import Autoencoder
from .mixture import current_mixture

_LARGE = 2**22  # bytes


def observe(
    model: Autoencoder,
    z: Tensor,
    c: Any,
    size_factor: Any = None,
    noise: bool = False,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The mean of p(x | z, c), or with `noise` a draw, in the data's shape and units."""
    output, likelihood, shape = model.output(z, c), member(model, "observation"), model.data_shape
    if output.ndim > 2:  # the user's decoder may give a shape that the model was not told of
        shape = output.shape[1:] if len(shape) == 1 else shape
        output = output.flatten(1)
    size_factor = as_size_factors(model, size_factor, z.shape[0])
    # Fresh memory for a large result can take as long as decoding it.
    reuse = can_read(output) and output.nbytes > _LARGE and _is_unseen(model, output)
    if noise:
        x = likelihood.draw(output, size_factor, reuse, generator)
    else:
        x = likelihood.mean(output, size_factor, reuse)
    return x if len(shape) == 1 else x.unflatten(1, shape)


def observe_changed(
    model: Autoencoder, batch: Batch, mu: Tensor, z: Tensor, c: Any, size_factor: Any
) -> Tensor:
    """`observe` for the rows of a batch, whose codes `mu` have become `z` and conditions `c`.

    A size that the likelihood took from a row itself changes as the model's expected total does.
    """
    if size_factor is None and (own := batch.target.size_factor) is not None:
        old, new = (observe(model, *each).flatten(1).sum(1) for each in ((mu, batch.c), (z, c)))
        size_factor = own * new / old
    return observe(model, z, c, size_factor)


def generate(
    model: Autoencoder,
    rows: int,
    c: Any,
    size_factor: Any,
    noise: bool,
    generator: torch.Generator | None,
) -> Tensor:
    """`observe` on draws from the prior."""
    mean, logvar = model.prior(c)
    if (mixture := current_mixture(model)) is not None:
        z = mixture.draw(rows, generator)
        z = z if mean is None or logvar is None else mean + (logvar / 2).exp() * z
    elif mean is None or logvar is None:
        z = member(model, "anchor").new_empty(rows, model.latent_dim).normal_(generator=generator)
    else:
        z = reparameterize_kl(mean, logvar, generator=generator)[0]
    return observe(model, z, c, size_factor, noise, generator)


def _is_unseen(model: Autoencoder, output: Tensor) -> bool:
    """Whether no graph, hook or network of the user's can still hold the decoder's output."""
    if output.requires_grad or model.user_networks or output.dtype is not model.anchor.dtype:
        return False
    return not (has_other_hooks(model) or any(map(is_customised, model.decoder.modules())))
