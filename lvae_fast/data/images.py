"""Images of any dtype and layout, which the model sees channels first and from 0 to 1."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import checks
from .forms import Form
from .reading import example, raw_chunks
from .results import ResultType

_CHANNELS = (1, 2, 3, 4)
# Where the range is the data's own, new pixels up to this share of it outside count as its ends.
_MARGIN = 0.25
_USUAL_RANGES = ((0, 1), (-1, 1), (0, 255))


class Images(Form):
    """`shape` is `(channels, height, width)`, and `held_shape` is a row as the user holds it."""

    kind, is_costly = "images", False
    result_type: ResultType

    def __init__(
        self,
        held_shape: Sequence[int],
        channels_last: bool,
        pixel_range: Sequence[float],
        result_type: ResultType,
    ) -> None:
        self.held_shape, self.channels_last = tuple(held_shape), channels_last
        self.low, self.high = pixel_range
        self.result_type = result_type
        *others, last = self.held_shape
        self.shape = (last, *others) if channels_last else (1, *self.held_shape)[-3:]

    @staticmethod
    def of(x: Any) -> "Images":
        first = example(x)
        shape = tuple(first.shape[1:])
        if len(shape) not in (2, 3):
            raise ValueError(f"images must have two or three axes, but x's rows have shape {shape}")
        channels_last = len(shape) == 3 and shape[2] in _CHANNELS and shape[2] < shape[0]
        result_type = ResultType.of(first)
        return Images(shape, channels_last, _range(x, result_type.dtypes[0]), result_type)

    def encode(self, name: str, chunk: Any) -> Tensor:
        pixels = checks.rows(name, checks.data(name, chunk), self.held_shape)
        pixels = self.encode_mask(pixels)
        if pixels.is_floating_point() and self.high == 255:
            _refuse_scaled(name, pixels)
        dtype = torch.float64 if pixels.dtype is torch.float64 else torch.float32
        if (self.low, self.high) == (0, 1):
            return pixels
        scaled = pixels.to(dtype, memory_format=torch.contiguous_format, copy=True)
        scaled = (scaled.sub_(self.low) if self.low else scaled).div_(self.high - self.low)
        if (self.low, self.high) in _USUAL_RANGES:
            return scaled
        return scaled.clamp(0, 1).where((scaled - 0.5).abs() < 0.5 + _MARGIN, scaled)

    def encode_mask(self, mask: Tensor) -> Tensor:
        mask = mask.reshape(len(mask), *self.held_shape)
        return mask.movedim(3, 1) if self.channels_last else mask.reshape(len(mask), *self.shape)

    def decode(self, rows: Tensor, is_draw: bool, generator: torch.Generator | None) -> Any:
        pixels = (self.low + rows * (self.high - self.low)).clamp(self.low, self.high)
        pixels = pixels.reshape(len(rows), *self.shape)
        pixels = pixels.movedim(1, 3).contiguous() if self.channels_last else pixels
        # Means are rounded too, because they are the pictures that people look at.
        return self.result_type.chunk(pixels.reshape(len(rows), *self.held_shape), None, True)

    def column(self, position: Any) -> Any:
        if not isinstance(position, tuple):
            return position
        return (
            (*position[1:], position[0])
            if self.channels_last
            else position[-len(self.held_shape) :]
        )

    def describe(self) -> dict[str, Any]:
        return {
            "shape": self.held_shape,
            "channels_last": self.channels_last,
            "range": [self.low, self.high],
            "results": self.result_type._asdict(),
        }

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "Images":
        shape, channels_last = description["shape"], description["channels_last"]
        return cls(shape, channels_last, description["range"], ResultType(**description["results"]))

    def __repr__(self) -> str:
        layout = ", channels last" if self.channels_last else ""
        pixels = f"{self.result_type.dtypes[0]} from {self.low:g} to {self.high:g}"
        return f"images {self.held_shape}{layout}, {pixels}"


def _range(x: Any, dtype: str) -> tuple[float, float]:
    """A usual range that the pixels fill at least half of, or else their own."""
    low, high = math.inf, -math.inf
    for chunk in raw_chunks(x):
        pixels = checks.data("x", chunk).detach()
        pixels = pixels[pixels.isfinite()] if not pixels.sum().isfinite() else pixels
        if pixels.numel():
            low, high = min(low, float(pixels.min())), max(high, float(pixels.max()))
    if low >= 0 and high <= 1:
        return 0, 1
    if dtype == "uint8":
        return 0, 255
    for least, most in _USUAL_RANGES:
        if least <= low and high <= most and high - low >= (most - least) / 2:
            return least, most
    return (low, high) if low < high else (low - 1, high + 1)


def _refuse_scaled(name: str, pixels: Tensor) -> None:
    """An image from 0 to 1 would pass for a black one."""
    brightest = pixels.detach().flatten(1).amax(1)
    dark = ((brightest > 0) & (brightest <= 1)).nonzero()[:, 0]
    for row in dark[(pixels[dark].flatten(1).frac() != 0).any(1)][:1].tolist():
        rule = "the model was made for pixels from 0 to 255"
        raise checks.BadValue(name, float(brightest[row]), row, None, rule, "no pixel above")
