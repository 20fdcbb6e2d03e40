"""A call's data where any row can be read, and the one loop over its chunks."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import checks
from ..ops.batches import shuffled
from .batch import Data
from .containers import DatasetColumn, Rows
from .fields import Field, positions
from .names import Names

# What a pass over the data holds at a time. A GPU's chunk is larger, because each costs waits.
_CHUNK, _GPU_CHUNK = 2**19, 2**24  # elements

_ALL = slice(None)

Check = Callable[[Data], None]


class Chunk(NamedTuple):
    """Consecutive rows, and the number of the first."""

    data: Data
    first_row: int


class Inputs:
    """x, and the y, mask and size_factor that go with it row by row.

    Args:
        fields: by their names in `Data`.
        selection: the fields' rows that count, if not all do.
        first_row: how many rows came before these, if they are one batch of many.
    """

    def __init__(
        self, fields: Mapping[str, Field], selection: Tensor | None = None, first_row: int = 0
    ) -> None:
        self.fields, self.selection, self.first_row = fields, selection, first_row
        self.rows = fields["x"].rows if selection is None else len(selection)

    @property
    def labels(self) -> Any:
        """The index of the first argument that is a frame or a series."""
        return next((f.labels for f in self.fields.values() if f.labels is not None), None)

    @property
    def may_vary(self) -> bool:
        """Whether a row can have other values at the next reading."""
        return any(isinstance(field.value, DatasetColumn) for field in self.fields.values())

    def names(self) -> dict[str, Names | None]:
        """For each part of `Data` that was given, its columns' names if it is a frame."""
        return {role: field.names for role, field in self.fields.items()}

    def read(self, rows: Rows = _ALL) -> Data:
        rows = positions(rows, self.selection)
        try:
            return self._joined({role: field.read(rows) for role, field in self.fields.items()})
        except checks.BadValue as error:
            raise error.reworded(row=self.first_row + error.row) from None

    def chunks(
        self, size: int | None = None, check: Check | None = None, rows: slice = slice(None)
    ) -> Iterator[Chunk]:
        """The rows in order, `size` at a time or else as many as take little memory.

        `check` sees each chunk first. A `checks.BadValue` that it raises under a name of `Data`'s,
        or as "c", gets the user's names for the argument, the row and the column.
        """
        size, (start, stop, _) = size or self.chunk_size(), rows.indices(self.rows)
        rows_read = self._rows_to_read(size)
        for first in range(start, stop, rows_read):
            data = self.read(slice(first, min(first + rows_read, stop)))
            try:
                if check is not None:
                    check(data)
            except checks.BadValue as error:
                raise self._blamed(error, first) from None
            for offset in range(0, len(data.x), size):
                part = data if len(data.x) <= size else data.part(slice(offset, offset + size))
                yield Chunk(part, self.first_row + first + offset)

    def chunk_size(self) -> int:
        x = self.fields["x"]
        elements = _GPU_CHUNK if isinstance(x.value, Tensor) and x.value.is_cuda else _CHUNK
        width = max(math.prod(field.form.shape) for field in self.fields.values())
        return max(elements // max(width, 16), 1)

    def cached(self, device: torch.device | None = None) -> "Inputs":
        """Ready to be read many times. See `Field.cached`."""
        size = self._rows_to_read(self.chunk_size())
        fields = {role: field.cached(device, size) for role, field in self.fields.items()}
        return Inputs(fields, self.selection)

    def tensors(self) -> Data | None:
        """Every row, whatever the selection, if all are converted already."""
        if not all(field.is_converted for field in self.fields.values()):
            return None
        return self._joined({role: field.value for role, field in self.fields.items()})

    def split(self, share: float) -> tuple["Inputs", "Inputs"]:
        """The rows to train on, and a share held out. The number of rows alone decides which."""
        if (held_out := max(round(share * self.rows), 1)) >= self.rows:
            raise ValueError(f"validation={share} leaves none of the {self.rows} rows to train on")
        is_held_out = torch.zeros(self.rows, dtype=torch.bool, device="cpu")
        is_held_out[shuffled(self.rows, 0, 0, held_out)] = True
        kept, left = (flags.nonzero()[:, 0] for flags in (~is_held_out, is_held_out))
        return Inputs(self.fields, kept), Inputs(self.fields, left)

    def _rows_to_read(self, size: int) -> int:
        """The least multiple of a chunk's size that the forms convert efficiently."""
        least = max(1 if f.is_converted else f.form.least_rows for f in self.fields.values())
        return math.ceil(least / size) * size

    def _joined(self, tensors: dict[str, Tensor]) -> Data:
        x, mask = tensors["x"], tensors.get("mask")
        if mask is not None:
            tensors["mask"] = mask = checks.mask(mask.reshape(x.shape), x)
        if self.fields["x"].form.masks_missing:
            tensors["mask"] = ~x.isnan() if mask is None else mask & ~x.isnan()
        return Data(**tensors)

    def _blamed(self, error: checks.BadValue, first: int) -> checks.BadValue:
        field = self.fields["y" if error.name == "c" else error.name]
        row = first + error.row
        for among in (self.selection, field.order):
            row = row if among is None else int(among[row])
        column = field.form.column(error.column)
        return error.reworded(name=field.name, row=self.first_row + row, column=column)
