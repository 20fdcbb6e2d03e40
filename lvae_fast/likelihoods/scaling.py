"""Real-valued data in the units that networks learn well in, and back."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.internals import member
from ..ops.standardize import standardize
from ..reference.common import precision
from .feature_summary import FeatureSummary
from .row_sample import RowSample
from .units import Spread, Units, find_units

NO_REACH = 1e30  # no value is squeezed


class Scaling(nn.Module):
    """`standardize(x - origin, shift, scale, reach)` on flat rows; the identity until it is `set`.

    Attributes:
        origin: a large offset, which is subtracted in float64. It is held as the bits of that
            float64, so that casting the model does not round it.
        reach: the standard score beyond which values are squeezed. Only strays of the training
            data lie there.
        tail: how far beyond the reach the farthest of those strays is, once squeezed.
    """

    origin: Tensor
    shift: Tensor
    scale: Tensor
    reach: Tensor
    tail: Tensor
    is_set: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape, features = tuple(shape), math.prod(shape)
        self.register_buffer("origin", torch.zeros(features, dtype=torch.int64))
        self.register_buffer("shift", torch.zeros(features))
        self.register_buffer("scale", torch.ones(features))
        self.register_buffer("reach", torch.full((features,), NO_REACH))
        self.register_buffer("tail", torch.zeros(features))
        self.register_buffer("is_set", torch.tensor(False))
        self.has_origin = self.has_tail = False
        self.register_load_state_dict_post_hook(Scaling._read_buffers)

    def _read_buffers(self, _: Any = None) -> None:
        """Notes which of the rare steps are needed, so that no call waits for a GPU to tell."""
        self.has_origin, self.has_tail = bool(self.origin.any()), bool(self.tail.any())

    def data_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float64 if self.has_origin else dtype

    def summarize(
        self, x: Tensor, mask: Tensor | None, dtype: torch.dtype, first_row: int
    ) -> Spread:
        if len(self.shape) > 1:
            x = x.reshape(-1, *self.shape)
            mask = None if mask is None else mask.reshape(x.shape)
        return Spread(FeatureSummary.of(x, mask, dtype), RowSample.of(x, mask, first_row))

    def set(self, spread: Spread) -> Units:
        units = find_units(spread, self.shape)
        self.origin.copy_(units.origin.view(torch.int64))
        for name in ("shift", "scale", "reach", "tail"):
            getattr(self, name).copy_(getattr(units, name))
        self.is_set.fill_(True)
        self._read_buffers()
        return units

    def forward(self, x: Tensor) -> Tensor:
        return self.with_log_jacobian(x)[0]

    def with_log_jacobian(self, x: Tensor, mask: Tensor | None = None) -> Sequence[Tensor]:
        """The results of `standardize`, for `x` of any dtype."""
        shift = member(self, "shift")
        if self.has_origin:
            x = x.double() - self.origin.view(torch.float64)
        if x.dtype is not shift.dtype:
            x = x.to(precision(shift))
        return standardize(x, shift, member(self, "scale"), member(self, "reach"), mask)

    def inverse(self, values: Tensor, reuse: bool = False) -> Tensor:
        """Back to the data's units. With `reuse`, the result may take the memory of `values`."""
        if self.has_tail:
            # Beyond the training data, exponential growth would turn a small error into a huge one.
            beyond = (values.abs() - self.reach).clamp(min=0).minimum(self.tail)
            values = values + values.sign() * (beyond.expm1() - beyond)
        shift, scale = member(self, "shift"), member(self, "scale")
        x = torch.addcmul(shift, values, scale, out=values if reuse else None)
        return x + self.origin.view(torch.float64) if self.has_origin else x
