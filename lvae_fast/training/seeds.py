"""The seeds of a run's parts, and whether a model draws random numbers that no seed reaches."""

import numpy as np
from torch import nn

from ..layers import ReparameterizeKL
from .inspection import OUR_MODULES

# The files of torch.nn whose layers are deterministic, but for the two classes below.
_TORCH_LAYERS = {
    f"torch.nn.modules.{name}"
    for name in (
        *("activation", "batchnorm", "container", "conv", "flatten", "instancenorm", "linear"),
        *("normalization", "padding", "pixelshuffle", "sparse", "upsampling"),
    )
}
_RANDOM = {nn.RReLU, nn.MultiheadAttention, ReparameterizeKL}


def derived_seed(*parts: int) -> int:
    """A well-mixed seed for each tuple of integers."""
    sequence = np.random.SeedSequence([part % 2**64 for part in parts])
    return int(sequence.generate_state(1, np.uint64)[0]) >> 1


def may_draw(module: nn.Module) -> bool:
    """Whether the module's own `forward` may use torch's global generator, as dropout does."""
    kind = type(module)
    return kind in _RANDOM or not (kind in OUR_MODULES or kind.__module__ in _TORCH_LAYERS)
