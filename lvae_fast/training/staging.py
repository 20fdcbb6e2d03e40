"""Memory from which recorded and captured steps read data that they cannot read where it is."""

import torch
from torch import Tensor

from ..data import Data
from ..ops import graphs
from .sources import ShuffledRows

_BYTES = 2**24  # that it may take, unless one batch is larger


class Staging:
    """Holds the converted rows of one group of steps, on the device of `like`.

    `steps` is the most that a group may have, which may be fewer than were asked for.
    """

    def __init__(self, source: ShuffledRows, like: Tensor, steps: int) -> None:
        self.source, size = source, max(source.batch_counts())
        # Capturing a step rehearses it on the first rows, so they must be real ones.
        first = source.read(torch.arange(size, device="cpu"))
        self.steps = min(max(_BYTES // sum(t.nbytes for t in first.columns()), 1), steps)
        rows = min(self.steps * size, source.inputs.rows)
        self.data = first.map(lambda t: like.new_empty(rows, *t.shape[1:], dtype=t.dtype))
        self._write(first)

    def fill(self, tables: list[Tensor]) -> list[Tensor]:
        """Reads the rows of the tables, and returns tables of where those are in `data`."""
        rows, order = torch.cat([table.flatten() for table in tables]).sort()  # for a file's sake
        self._write(self.source.read(rows))
        places = order.argsort().split([table.numel() for table in tables])
        return [each.view(table.shape) for each, table in zip(places, tables, strict=True)]

    def _write(self, data: Data) -> None:
        for target, column in zip(self.data.columns(), data.columns(), strict=True):
            graphs.copy_into(target[: len(column)], column.detach())
