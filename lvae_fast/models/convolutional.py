"""The built-in networks for images. Like `MLP`, they take and give flat rows."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..layers import MLP


def _grid(shape: Sequence[int], stages: int) -> tuple[int, int]:
    """The height and width that are left when each stage has halved them, rounding up."""
    return -(-shape[-2] // 2**stages), -(-shape[-1] // 2**stages)


def _keep_variance(layer: nn.Conv2d | nn.ConvTranspose2d, inputs: int) -> nn.Module:
    """Torch's own start shrinks the signal at each layer, and z is then slow to be used."""
    nn.init.uniform_(layer.weight, -math.sqrt(6 / inputs), math.sqrt(6 / inputs))
    return layer


class ConvolutionalEncoder(nn.Module):
    """Stages that each halve an image, and then dense layers, which also read the condition.

    Args:
        shape: `(channels, height, width)`, or `(height, width)`.
        channels: of each stage.
        widths: of the condition, of each hidden dense layer, and of the output.
    """

    def __init__(
        self, shape: Sequence[int], channels: Sequence[int], widths: Sequence[int]
    ) -> None:
        super().__init__()
        self.shape = (1, *shape)[-3:]
        self.stages = nn.Sequential()
        for inputs, outputs in itertools.pairwise((self.shape[0], *channels)):
            stage = nn.Conv2d(inputs, outputs, 4, stride=2, padding=1)
            self.stages.extend([_keep_variance(stage, 16 * inputs), nn.SiLU()])
        height, width = _grid(shape, len(channels))
        whole = 2 ** len(channels)
        self.padding = (0, width * whole - shape[-1], 0, height * whole - shape[-2])
        self.dense = MLP.from_widths([channels[-1] * height * width + widths[0], *widths[1:]])

    def forward(
        self, input: Tensor, classes: Tensor | None = None, counts: Sequence[int] = ()
    ) -> Tensor:
        """`input` is the pixels and then any real-valued condition. The rest is as for `MLP`."""
        pixels = math.prod(self.shape)
        images = input[:, :pixels].unflatten(1, self.shape)
        if any(self.padding):
            images = nn.functional.pad(images, self.padding)
        features = self.stages(images.contiguous(memory_format=torch.channels_last)).flatten(1)
        if input.shape[1] > pixels:
            features = torch.cat([features, input[:, pixels:]], 1)
        out: Tensor = self.dense(features, classes, counts)
        return out


class ConvolutionalDecoder(nn.Module):
    """The mirror image of the encoder. `widths` are of its input and of each hidden dense layer."""

    def __init__(
        self, shape: Sequence[int], channels: Sequence[int], widths: Sequence[int]
    ) -> None:
        super().__init__()
        self.shape = (1, *shape)[-3:]
        self.grid = (channels[-1], *_grid(shape, len(channels)))
        self.dense = MLP.from_widths([*widths, math.prod(self.grid)])
        self.stages = nn.Sequential()
        for inputs, outputs in itertools.pairwise((*channels[::-1], self.shape[0])):
            stage = nn.ConvTranspose2d(inputs, outputs, 4, stride=2, padding=1)
            self.stages.extend([nn.SiLU(), _keep_variance(stage, 4 * inputs)])

    def forward(
        self, input: Tensor, classes: Tensor | None = None, counts: Sequence[int] = ()
    ) -> Tensor:
        features = self.dense(input, classes, counts).unflatten(1, self.grid)
        images: Tensor = self.stages(features.contiguous(memory_format=torch.channels_last))
        return images[:, :, : self.shape[1], : self.shape[2]].flatten(1)
