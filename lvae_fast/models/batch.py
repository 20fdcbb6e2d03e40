"""A model's arguments as tensors on its device, checked as far as that is free."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..likelihoods import Target
from ..ops import checks
from ..ops.internals import member

if TYPE_CHECKING:
    from .core import Autoencoder


class Batch(NamedTuple):
    """What the equations read. `shape` is the one that a row of x came in."""

    shape: torch.Size
    target: Target
    c: Any

    def part(self, rows: slice | Tensor) -> "Batch":
        columns: Any = [None if column is None else column[rows] for column in self.target]
        return Batch(self.shape, Target(*columns), None if self.c is None else self.c[rows])


def as_batch(
    model: "Autoencoder", x: Any, c: Any, mask: Any = None, size_factor: Any = None
) -> Batch:
    x = checks.rows("x", on_device(model, "x", x), model.data_shape)
    if mask is not None:
        mask = checks.mask(on_device(model, "mask", mask), x).flatten(1)
    rows, likelihood = x.shape[0], member(model, "observation")
    if rows:
        likelihood.check_size_factor(size_factor is not None)
    size_factor = as_size_factors(model, size_factor, rows)
    target = likelihood.target(x.flatten(1), mask, size_factor, member(model, "anchor").dtype)
    return Batch(x.shape[1:], target, as_conditions(model, c, rows))


def on_device(model: "Autoencoder", name: str, value: Any) -> Tensor:
    """The value as a tensor on the model's device, to which it moves from the CPU."""
    device = member(model, "anchor").device
    value = checks.data(name, value, device)
    if value.device == device:
        return value
    if not value.is_cpu:
        raise ValueError(f"{name} is on {value.device}, but the model is on {device}")
    return value.to(device)


def as_conditions(model: "Autoencoder", c: Any, rows: int) -> Tensor | None:
    c = member(model, "condition").accept(c, member(model, "anchor"))
    if c is not None and c.shape[0] != rows:
        raise ValueError(f"c must have one condition for each of the {rows} rows, not {c.shape[0]}")
    return None if c is None else on_device(model, "c", c)


def as_size_factors(model: "Autoencoder", size_factor: Any, rows: int) -> Tensor | None:
    if size_factor is None:
        return None
    model.observation.check_size_factor(True)
    size_factor = on_device(model, "size_factor", size_factor)
    checks.shape("size_factor", size_factor, (rows,), "one for each row")
    return size_factor.to(model.anchor.dtype)


def as_latents(model: "Autoencoder", z: Any) -> Tensor:
    z = checks.rows("z", on_device(model, "z", z), (model.latent_dim,))
    return z.flatten(1).to(member(model, "anchor").dtype)
