"""The seed of a call that was given none, which its backward pass must see too."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..reference.noise import _SEEDS, draw_seed, draw_seed_to_keep
from .internals import compiler_saves_memory, in_transform


def seed_for_call(device: torch.device, generator: torch.Generator | None) -> Tensor:
    """To save memory, the compiler may repeat any op in the backward pass, a random one included.

    It restores the generator's state first only for ops inside a checkpoint. That takes time, so it
    is kept for when memory is being saved, and it does not work under `torch.func`.
    """
    if not (is_dynamo_compiling() and generator is None and compiler_saves_memory()):
        return draw_seed(device, generator)
    if in_transform():
        return draw_seed_to_keep(device)
    from torch.utils.checkpoint import checkpoint

    return checkpoint(_draw, device, use_reentrant=False)


def _draw(device: torch.device) -> Tensor:
    """Not `randint`, which Inductor replaces with ops that are outside the checkpoint."""
    return torch.ops.aten.random.to(torch.empty((), dtype=torch.int64, device=device), _SEEDS)
