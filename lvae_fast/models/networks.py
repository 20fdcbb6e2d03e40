"""A model's built-in networks, dense or convolutional, made to suit its likelihood."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..layers import MLP
from ..likelihoods import Likelihood
from ..ops import checks
from .convolutional import ConvolutionalDecoder, ConvolutionalEncoder


def checked_convolutions(convolutions: Sequence[int], likelihood: Likelihood) -> tuple[int, ...]:
    if not isinstance(convolutions, Sequence):
        raise TypeError(
            f"convolutions must be each stage's channels, such as (16, 32), not {convolutions!r}"
        )
    if not convolutions:
        return ()
    channels, shape = checks.counts("convolutions", convolutions), likelihood.shape
    if len(shape) not in (2, 3):
        raise ValueError(
            "convolutions need a data_dim of (height, width) or (channels, height, width), "
            f"not {shape}"
        )
    if len(channels) > (most := (max(shape[-2:]) - 1).bit_length()):
        raise ValueError(
            f"convolutions has {len(channels)} stages, but {most} halve {shape} to one pixel"
        )
    return channels


def make_encoder(
    likelihood: Likelihood, convolutions: Sequence[int], widths: Sequence[int]
) -> nn.Module:
    """`widths` are of the condition, of each hidden dense layer, and of the output."""
    if convolutions:
        return ConvolutionalEncoder(likelihood.shape, convolutions, widths)
    return MLP.from_widths([likelihood.input_width + widths[0], *widths[1:]])


def make_decoder(
    likelihood: Likelihood, convolutions: Sequence[int], widths: Sequence[int]
) -> nn.Module:
    """`widths` are of the input and of each hidden dense layer."""
    decoder: nn.Module
    if convolutions:
        decoder = ConvolutionalDecoder(likelihood.shape, convolutions, widths)
    else:
        decoder = MLP.from_widths([*widths, likelihood.output_width])
    *_, bias = decoder.parameters()  # the last layer's, which may be one for each channel
    if not bias.is_meta and (start := likelihood.output_start()) is not None:
        bias.detach().copy_(start.view(len(bias), -1).mean(1))
    return decoder


def call_with_classes(
    network: MLP,
    classes: Tensor,
    counts: tuple[int, ...],
    x: Tensor,
    condition: Tensor | None = None,
    condition_counts: Sequence[int] = (),
) -> Tensor:
    """Calls a network that reads the data's own classes before those of the condition."""
    if condition is not None:
        classes = torch.cat([classes, condition[:, None] if condition.ndim == 1 else condition], 1)
    return network(x, classes, (*counts, *condition_counts))
