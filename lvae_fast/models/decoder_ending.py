"""Finds the activation that a decoder ends in, without an extra call of the user's code."""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from ..likelihoods import Likelihood
from ..likelihoods.endings import ENDINGS, Ending
from ..ops.op import Call

_PASSING_LAYERS = (nn.Flatten, nn.Identity, nn.PixelShuffle, nn.Unflatten, nn.Upsample)
# Autograd nodes that only move, copy or interpolate values.
_PASSING_NODES = {
    *("Alias", "AsStrided", "Clone", "Expand", "Permute", "PixelShuffle", "ReshapeAlias", "Select"),
    *("Slice", "Squeeze", "T", "ToCopy", "Transpose", "UnsafeView", "Unsqueeze", "View"),
    *("UpsampleBilinear2D", "UpsampleNearest2D"),
}


def read_layers(likelihood: Likelihood, decoder: nn.Module) -> None:
    """Settles the ending if the decoder's last layer is one of torch's. If not, it stays open."""
    while isinstance(decoder, nn.Sequential):
        layers = [layer for layer in decoder if not isinstance(layer, _PASSING_LAYERS)]
        decoder = layers[-1] if layers else nn.Identity()
    if type(decoder).__module__.startswith("torch.nn.modules."):
        likelihood.set_ending(_named(type(decoder).__name__))


def read_graph(likelihood: Likelihood, result: Tensor) -> None:
    """Settles the ending if the decoder's result has an autograd graph that can be read."""
    if is_compiling() or result.grad_fn is None:
        return
    node: Any = result.grad_fn
    while (name := node.name().partition("Backward")[0]) in _PASSING_NODES:
        if (node := node.next_functions[0][0]) is None:
            return
    if name == "MlpFunction":  # whose last activation is fused
        plan = node.plan
        name = plan.op.named(Call(plan.needs, *plan.options)).network.activations[-1]
    likelihood.set_ending(_named(name))


def _named(name: str) -> Ending | None:
    return ENDINGS.get(name.lower())
