"""One argument of a call, whose rows are converted when they are read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import checks
from ..ops.arrays import is_series
from .containers import (
    DatasetColumn,
    Rows,
    container,
    is_pandas,
    is_sparse_frame,
    resident_bytes,
    take,
)
from .forms import Form
from .names import Names, column_positions, is_numbered, names_of, row_positions

# Converted data of up to this many bytes is kept whole.
_SMALL = 2**25


def positions(rows: Rows, among: Tensor | None) -> Rows:
    """`rows` of a selection as rows of the whole."""
    return rows if among is None else among[rows]


class Field(NamedTuple):
    """`value` is a container, and `convert` makes a tensor of any of its rows.

    If the indexes differ, `order` has the user's row for each row of x. A value that `is_converted`
    is the model's own tensor, and already in x's order. `labels` and `names` are the index and the
    columns of the user's frame or series.
    """

    name: str
    value: Any
    form: Form
    convert: Callable[[Any], Tensor]
    labels: Any = None
    names: Names | None = None
    order: Tensor | None = None
    is_converted: bool = False

    @staticmethod
    def of(name: str, value: Any, form: Form) -> "Field":
        value = container(name, value)
        if not value.shape:
            raise ValueError(f"{name} must have rows, but it is the one value {value.item()!r}")
        columns = column_positions(name, names := names_of(value), form.names)
        form = form.named(names)  # for errors
        labels = _index(value)
        if names and form.is_plain and not form.is_costly and is_sparse_frame(value):
            # pandas would take rows out of one column after another.
            value = (value if columns is None else value.iloc[:, columns]).sparse.to_coo().tocsr()
            columns = None

        def convert(chunk: Any) -> Tensor:
            return form.encode(name, chunk if columns is None else chunk.iloc[:, columns])

        return Field(name, value, form, convert, labels, names)

    @staticmethod
    def of_mask(name: str, value: Any, x: "Field") -> "Field":
        """A frame's columns go by name. Any other mask lies over x as the user holds it."""
        value, wanted = container(name, value), x.form.names
        rows, *each = x.value.shape if len(x.value.shape) > 1 else (*x.value.shape, 1)
        each = [len(x.names)] if x.names else each
        is_column = each == [1] and value.shape == (rows,)
        rule = (
            f"{name}, of shape {tuple(value.shape)}, must broadcast to {x.name}'s {(rows, *each)}"
        )
        if not is_column and len(value.shape) <= len(each):  # it has no axis for the rows
            if is_series(value):
                value = value.to_frame().T
            else:
                value = checks.flags(name, value)[(None,) * (1 + len(each) - len(value.shape))]
        by_position = column_positions(x.name, x.names, wanted)
        if by_position is None and x.names and is_numbered(wanted):
            wanted = x.names  # x is read as it stands, and has the only real names
        by_name = column_positions(name, names_of(value), wanted)
        if wanted and (by_name or names_of(value) == wanted):
            by_position, each = None, [len(wanted)]

        def convert(chunk: Any) -> Tensor:
            flags = checks.flags(name, chunk if by_name is None else chunk.iloc[:, by_name])
            flags = flags[:, None] if is_column else flags
            if not _broadcasts(flags.shape[1:], each):
                raise ValueError(rule)
            flags = flags.expand(len(flags), *each)
            return x.form.encode_mask(flags if by_position is None else flags[:, by_position])

        field = Field(name, value, x.form, convert, _index(value))
        return field.repeated(rows) if field.rows == 1 else field

    @property
    def rows(self) -> int:
        return self.value.shape[0] if self.order is None else len(self.order)

    def read(self, rows: Rows) -> Tensor:
        chunk = take(self.value, rows := positions(rows, None if self.is_converted else self.order))
        try:
            return self.convert(chunk)
        except checks.BadValue as error:
            column = error.column
            if self.form.names and isinstance(column, int):
                column = self.form.names[column]
            row = rows[error.row] if isinstance(rows, Tensor) else (rows.start or 0) + error.row
            raise error.reworded(row=int(row), column=column) from None
        except ValueError as error:  # it should state the shape of the whole, not of the chunk
            part, whole = (f"not {tuple(each.shape)}" for each in (chunk, self.value))
            raise ValueError(str(error).replace(part, whole)) from None

    def repeated(self, rows: int) -> "Field":
        """Its one row, standing for that many."""
        one = self.read(slice(0, 1))
        return self._with(one.expand(rows, *one.shape[1:]))._replace(labels=None)

    def aligned(self, other: "Field") -> "Field":
        """With its rows in the order of the other's."""
        order = row_positions(self.name, self.labels, other.name, other.labels)
        if order is None and self.rows != other.rows:
            raise ValueError(f"{self.name} has {self.rows} rows, but {other.name} has {other.rows}")
        return self if order is None else self._replace(order=order)

    def cached(self, device: torch.device | None, step: int) -> "Field":
        """As one tensor: on `device` if there is one, and otherwise only where that costs little.

        `step` rows are converted at a time.
        """
        if isinstance(self.value, DatasetColumn):
            return self
        first, again = self.read(slice(0, 2)), self.read(slice(0, 2))
        if first.data_ptr() == again.data_ptr() and self.order is None:  # no copy is made
            return self._with(self.read(slice(0, self.rows)).detach().to(device))
        allowed = _SMALL + (resident_bytes(self.value) if self.form.is_costly else 0)
        if device is None and self.rows * first[:1].nbytes > allowed:
            return self
        whole = first.new_empty(self.rows, *first.shape[1:], device=device)
        for start in range(0, self.rows, step):
            whole[start : start + step] = self.read(slice(start, start + step)).detach()
        return self._with(whole)

    def _with(self, converted: Tensor) -> "Field":
        return self._replace(value=converted, convert=_unchanged, is_converted=True)


def _index(value: Any) -> Any:
    return value.index if is_pandas(value) else None


def _unchanged(chunk: Tensor) -> Tensor:
    return chunk


def _broadcasts(own: torch.Size, to: list[int]) -> bool:
    return len(own) == len(to) and all(n in (1, full) for n, full in zip(own, to, strict=True))
