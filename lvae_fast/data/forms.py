"""The form of a model's x or y: how the user's rows become the model's, and back."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ..ops import checks
from ..ops.arrays import is_series
from .containers import container, is_pandas
from .names import Names, own_names
from .reading import example
from .results import ResultType
from .values import from_json, to_json


class Form:
    """The interface. A form never changes once it is made.

    Attributes:
        shape: of one encoded row.
        names: the columns that a frame is cut to, in order, before `encode` sees it.
        result_type: what holds the user's rows, where `decode` leaves that to it.
        is_plain: whether tensors pass through `encode` as they are.
        is_costly: whether encoding takes long enough that `fit` should keep the codes.
        least_rows: how many rows `encode` and `decode` need at a time to repay their fixed cost.
        masks_missing: whether NaN among the codes marks a value as not observed.
    """

    kind: ClassVar[str]
    shape: tuple[int, ...]
    names: Names | None = None
    result_type: ResultType | None = None
    is_plain, is_costly, masks_missing = False, True, False
    least_rows = 1

    def encode(self, name: str, chunk: Any) -> Tensor:
        """Any rows of the argument `name`, in a dtype that does not depend on their values.

        A bad cell is a `checks.BadValue` with its position in the chunk.
        """
        raise NotImplementedError

    def encode_mask(self, mask: Tensor) -> Tensor:
        """From a flag for each of the user's cells to one for each code."""
        return mask

    def decode(self, rows: Tensor, is_draw: bool, generator: torch.Generator | None) -> Any:
        """Rows as the user holds them. Unless `is_draw`, they are a distribution's means."""
        return rows

    def finished(self, whole: Any, index: Any) -> Any:
        """Takes the joined results of `decode`. A frame gets the index of the rows it came from."""
        if index is not None and is_pandas(whole):
            return whole.set_axis(index)
        return whole if self.result_type is None else self.result_type.finished(whole)

    def column(self, position: Any) -> Any:
        """What the user calls the column at a position of the encoded row."""
        return self.names[position] if self.names and isinstance(position, int) else position

    def one_row(self, name: str, value: Any) -> Any:
        """A container of one row if the value is a single row with no batch axis, else None."""
        if isinstance(value, Mapping) and not any(map(np.ndim, value.values())):
            import pandas

            return pandas.DataFrame([value])
        if is_series(value) and self.names and _is_indexed_by(value, self.names):
            return value.to_frame().T
        value = container(name, value)
        if value.shape == () or (value.shape == self.shape and self.shape != (1,)):
            return (value.to_numpy() if is_series(value) else value)[None]
        return None

    def named(self, names: Names | None) -> "Form":
        """With these column names, unless it has some."""
        if self.names is not None or names is None:
            return self
        named = copy.copy(self)
        named.names = names
        return named

    def describe(self) -> dict[str, Any]:
        """JSON, which holds none of the user's rows."""
        raise NotImplementedError

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "Form":
        raise NotImplementedError


class Numbers(Form):
    """Numbers that the model reads as they are. With no `result_type`, results are tensors."""

    kind = "numbers"
    is_plain, is_costly = True, False

    def __init__(
        self,
        shape: Sequence[int],
        names: Names | None = None,
        result_type: ResultType | None = None,
    ) -> None:
        self.shape, self.names, self.result_type = tuple(shape), names, result_type

    @staticmethod
    def of(x: Any) -> "Numbers":
        """For data like `x`, with results in its container and dtypes."""
        first = example(x)
        return Numbers(first.shape[1:] or (1,), own_names(first), ResultType.of(first))

    def encode(self, name: str, chunk: Any) -> Tensor:
        return shaped(name, checks.data(name, chunk), self.shape)

    def decode(self, rows: Tensor, is_draw: bool, generator: torch.Generator | None) -> Any:
        return self.result_type.chunk(rows, self.names, is_draw) if self.result_type else rows

    def describe(self) -> dict[str, Any]:
        results = self.result_type and self.result_type._asdict()
        return {"shape": self.shape, "names": to_json(self.names), "results": results}

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "Numbers":
        result_type = description["results"] and ResultType(**description["results"])
        return cls(description["shape"], from_json(description["names"]), result_type)

    def __repr__(self) -> str:
        held = f" as {self.result_type.kind.replace('_', ' ')}" if self.result_type else ""
        return f"numbers {self.shape}{held}"


def shaped(name: str, rows: Tensor, shape: tuple[int, ...]) -> Tensor:
    """As `checks.rows`, but a row may also be a single number, of shape `()`."""
    if shape:
        return checks.rows(name, rows, shape)
    if not rows.ndim or rows.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} must have shape (rows,), not {tuple(rows.shape)}")
    return rows if rows.ndim == 1 else rows[:, 0]


def _is_indexed_by(series: Any, names: Names) -> bool:
    """Whether it is a row of a frame with these columns, rather than a column."""
    if all(isinstance(name, int) for name in names):  # which rows are numbered by as well
        return len(names) > 1 and len(series) == len(names) and set(series.index) == set(names)
    return all(name in series.index for name in names)
