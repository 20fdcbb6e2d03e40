"""Calls the user's own encoder and decoder, and checks what they return."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..ops import checks
from ..ops.internals import member
from .batch import Batch
from .decoder_ending import read_graph

if TYPE_CHECKING:
    from .core import Autoencoder


def names_of_given(**networks: nn.Module | None) -> list[str]:
    for name, network in networks.items():
        if not isinstance(network, nn.Module | None):
            raise TypeError(f"{name} must be an nn.Module, not {type(network).__name__}")
    return [name for name, network in networks.items() if network is not None]


def call_user_encoder(model: "Autoencoder", batch: Batch) -> tuple[Tensor, Tensor]:
    """It gets rows in their own shape, unless the likelihood has changed their width."""
    x = member(model, "observation").encoder_input(batch.target)
    if x.shape[1] == model.data_dim:
        x = x.unflatten(1, batch.shape if len(model.data_shape) == 1 else model.data_shape)
    out = model.encoder(x, *model.condition.for_user(batch.c))
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise TypeError(f"the encoder must return (mu, logvar), not {type(out).__name__}")
    checks.shape("the encoder's mu", out[0], (x.shape[0], model.latent_dim), "batch, latent_dim")
    return out[0], out[1]


def call_user_decoder(model: "Autoencoder", z: Tensor, c: Any) -> Tensor:
    """The first result that has a graph also shows which activation the decoder ends in."""
    likelihood = member(model, "observation")
    has_data_shape = likelihood.output_width == model.data_dim
    shape = model.data_shape if has_data_shape else (likelihood.output_width,)
    out = checks.rows("the decoder's output", model.decoder(z, *model.condition.for_user(c)), shape)
    out = out if has_data_shape else out.flatten(1)
    if not likelihood.notes.knows_ending:
        read_graph(likelihood, out)
    return out
