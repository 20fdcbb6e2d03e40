"""What a model's `forward` returns."""

from typing import NamedTuple

from torch import Tensor


class ModelOutput(NamedTuple):
    """The scalars are means over the batch. Fields that a model lacks are None."""

    loss: Tensor
    """`nll + beta * kl + guidance`."""
    nll: Tensor
    """In the data's units."""
    kl: Tensor
    """Never weighted or floored."""
    z: Tensor
    mu: Tensor
    logvar: Tensor
    output: Tensor
    """The decoder's, as flat rows, before the likelihood turns it into the data's units."""
    guidance: Tensor | None = None
    """All that a guided model adds to the loss."""
    excitation: Tensor | None = None
    inhibition: Tensor | None = None
