from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import graphs

# True while a model is called on `Data`. Codes look like a user's tensors, but need no encoding.
is_encoded = ContextVar("is_encoded", default=False)


def are_tensors(*values: Any) -> bool:
    """Whether each is a dense tensor, a plain integer or absent, and so needs no conversion."""
    for value in values:
        if isinstance(value, Tensor):
            if value.layout is not torch.strided:
                return False
        elif not (value is None or type(value) is int):
            return False
    return True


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
