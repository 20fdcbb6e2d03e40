from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops import graphs


class Data(NamedTuple):
    """Rows of what a model takes, as dense tensors that are as precise as the user's data."""

    x: Tensor
    y: Tensor | None = None
    mask: Tensor | None = None
    size_factor: Tensor | None = None

    def columns(self) -> list[Tensor]:
        return [t for t in self if t is not None]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Data":
        return Data(*(None if t is None else function(t) for t in self))  # type: ignore[arg-type]

    def part(self, rows: slice) -> "Data":
        return self.map(lambda t: t[rows])

    def take(self, rows: Tensor) -> "Data":
        return self.map(lambda t: t.index_select(0, graphs.to_device(rows, t.device)))

    def to(self, device: torch.device) -> "Data":
        return self.map(lambda t: graphs.to_device(t, device))
