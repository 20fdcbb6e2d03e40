"""The missing cells of the user's x, and a copy of x in which they alone have changed."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..ops.arrays import is_frame, is_series
from .containers import container, is_pandas, is_scipy_sparse
from .fields import Field
from .forms import Form, Numbers
from .names import column_positions, names_of
from .results import cast


class MissingCells(NamedTuple):
    """Where x lacks values.

    Attributes:
        given: x as the user holds it.
        value: the same as a dense container.
        columns: the positions of the model's columns in a frame, unless they are all, in order.
        missing: a flag for each cell of those columns.
    """

    given: Any
    value: Any
    columns: list[int] | None
    missing: np.ndarray

    @staticmethod
    def of(x: Any, mask: Any, form: Form) -> "MissingCells":
        """A cell is missing if it is NaN, None or the like, or if the mask is False there."""
        if isinstance(x, DataLoader | Dataset):
            raise TypeError(f"x must be a frame, an array or a tensor, not {type(x).__name__}")
        value: Any = x.to_dense() if isinstance(x, Tensor) else container("x", x)
        value = value.toarray() if is_scipy_sparse(value) else value
        columns = column_positions("x", names_of(value), form.names)
        missing = _is_missing(value if columns is None else value.iloc[:, columns])
        if mask is not None:
            cells = Field.of("x", value, Numbers(missing.shape[1:], form.names))
            observed = Field.of_mask("mask", mask, cells).aligned(cells).read(slice(0, cells.rows))
            missing = missing | ~observed.cpu().numpy().reshape(missing.shape)
        return MissingCells(x, value, columns, missing)

    def mask(self) -> Any:
        """For a call on `value`."""
        if self.columns is None:
            return ~self.missing
        import pandas

        return pandas.DataFrame(~self.missing, self.value.index, self.value.columns[self.columns])

    def filled(self, guesses: Any) -> Any:
        """`guesses` are rows in the model's form, with a value for every cell."""
        value, missing = self.value, self.missing
        if isinstance(guesses, Tensor):
            guesses = guesses.to("cpu", torch.promote_types(guesses.dtype, torch.float32)).numpy()
        if is_pandas(value):
            return self._filled_pandas(guesses)
        found = np.asarray(guesses).reshape(missing.shape)[missing]
        if isinstance(value, Tensor):
            name = "float64" if value.is_floating_point() else str(value.dtype).split(".")[1]
            result = value.detach().clone()
            new = torch.from_numpy(cast(found.astype(np.float64), name, True))
            result[torch.from_numpy(missing).to(value.device)] = new.to(result)
            layout = self.given.layout
            return result if layout is torch.strided else result.to_sparse(layout=layout)
        array = np.array(value)
        is_numeric = array.dtype.kind in "biuf" and found.dtype.kind == "f"
        array[missing] = cast(found, array.dtype.name, True) if is_numeric else found
        return type(self.given)(array) if is_scipy_sparse(self.given) else array

    def _filled_pandas(self, guesses: Any) -> Any:
        import pandas

        missing = self.missing if is_frame(self.value) else self.missing[:, None]
        guesses = pandas.DataFrame(
            guesses if is_pandas(guesses) else guesses.reshape(missing.shape)
        )
        if is_series(self.value):
            return _filled_column(self.value, missing[:, 0], guesses.iloc[:, 0])
        result = self.value.copy()
        for own in np.flatnonzero(missing.any(0)):
            place = own if self.columns is None else self.columns[own]
            column = _filled_column(result.iloc[:, place], missing[:, own], guesses.iloc[:, own])
            result.isetitem(place, column)
        return result


def _is_missing(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        return value.isnan().cpu().numpy()
    if is_pandas(value) or value.dtype == object:
        import pandas

        return np.asarray(pandas.isna(value), bool)
    return np.asarray(value != value)


def _filled_column(column: Any, missing: np.ndarray, guesses: Any) -> Any:
    """In the column's own dtype, unless it has no values to tell its dtype by."""
    import pandas

    new = guesses[missing]
    own, theirs = column.dtype.kind, new.dtype.kind
    if isinstance(column.dtype, pandas.CategoricalDtype):
        known = column.cat.categories
        column = column.cat.add_categories([v for v in new.dropna().unique() if v not in known])
        new = new.astype(object)
    elif own in "biu" and theirs == "f":
        new = new.round()
    elif missing.all() and own not in ("O", theirs) and not {own, theirs} <= set("biuf"):
        # pandas gives a column of nothing but NaN a float dtype.
        return guesses.set_axis(column.index).rename(column.name)
    result = column.copy()
    result.iloc[np.flatnonzero(missing)] = new.astype(column.dtype).array
    return result
