"""Labels of any kind, which the model sees as class indices and real values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops import checks
from ..ops.arrays import is_frame, is_missing, is_series
from .containers import is_pandas
from .forms import Form
from .names import Names, listed, own_names
from .values import from_json, to_json

# A column of floats holds classes if they are whole and it has at most this many.
_MOST_FLOAT_CLASSES = 20
_BINS = 4  # the classes that a guided model makes of a real attribute
Classes = tuple[Any, ...]


class Column(NamedTuple):
    """Real values; or `classes`, where None stands for a missing label; or bins by `edges`."""

    classes: Classes | None = None
    edges: tuple[float, ...] | None = None

    @property
    def size(self) -> int:
        """The number of classes or bins, and 0 for real values."""
        return len(self.classes or ()) if self.edges is None else len(self.edges) + 1


class Labels(Form):
    """A CVAE's conditions: the class columns' indices, and after them the real columns."""

    kind = "labels"

    def __init__(self, columns: Sequence[Column], names: Names | None) -> None:
        self.columns, self.names = tuple(columns), names
        self.counts = tuple(column.size for column in columns if column.size)
        self.shape = () if len(columns) == len(self.counts) == 1 else (len(columns),)
        self.is_plain = all(c.classes == tuple(range(c.size)) for c in columns)
        self._order = sorted(range(len(columns)), key=lambda i: not columns[i].size)
        self._indices = [{v: i for i, v in enumerate(c.classes or ())} for c in columns]

    @classmethod
    def of(cls, y: Any) -> "Labels":
        """`y` is a container."""
        names = own_names(y)
        columns = _columns("y", y)
        if not columns or not y.shape[0]:
            raise ValueError(f"y must have rows and columns, but its shape is {tuple(y.shape)}")
        called = names or range(len(columns))
        found = [cls._column(name, values) for name, values in zip(called, columns, strict=True)]
        return cls(found, names)

    @staticmethod
    def _column(name: Any, values: Any) -> Column:
        return Column(_classes(values))

    def with_counts(self, name: str, counts: Sequence[int]) -> "Labels":
        """For the user's own numbers of classes. Labels that are indices may leave some unused."""
        if len(counts) != len(self.counts):
            raise ValueError(
                f"{name} is for {len(counts)} columns of classes, but y has {len(self.counts)}"
            )
        columns = list(self.columns)
        for position, count in zip(self._order, counts, strict=False):
            column = columns[position]
            if column.classes and set(column.classes) <= set(range(count)):
                columns[position] = Column(tuple(range(count)))
            elif column.size != count:
                raise ValueError(f"{name} says {count} classes, but y has {column.size}")
        return type(self)(columns, self.names)

    def arguments(self) -> dict[str, Any]:
        """What the model's constructor needs for these labels."""
        n_classes = self.counts if self.shape else self.counts[0]
        return {
            "n_classes": n_classes or None,
            "condition_dim": len(self.columns) - len(self.counts) or None,
        }

    def encode(self, name: str, chunk: Any) -> Tensor:
        columns = _columns(name, chunk)
        if len(columns) != len(self.columns):
            expected = f"(rows, {len(self.columns)})" if self.shape else "(rows,)"
            raise ValueError(f"{name} must have shape {expected}, not {tuple(chunk.shape)}")
        codes = np.stack([self._codes(name, i, columns[i]) for i in self._order], 1)
        return torch.from_numpy(codes if self.shape else codes[:, 0])

    def classes_of(self, indices: Sequence[int]) -> Classes:
        """The user's labels for one row of class indices."""
        classes = [column.classes for column in self.columns if column.classes]
        return tuple(each[index] for each, index in zip(classes, indices, strict=True))

    def column(self, position: Any) -> Any:
        return super().column(self._order[position or 0]) if self.names or self.shape else None

    def _codes(self, name: str, position: int, values: Any) -> np.ndarray:
        column = self.columns[position]
        if column.classes is None:
            reals = checks.data(name, values).double().numpy()
            if column.edges is None:
                return reals
            return np.where(np.isnan(reals), np.nan, np.searchsorted(column.edges, reals))
        distinct, inverse = _distinct(values)
        codes = np.array([self._index(position, value) for value in distinct], np.float64)[inverse]
        for row in np.flatnonzero(codes < 0)[:1].tolist():
            where = position if self.names or len(self.columns) > 1 else None
            label, rule = distinct[inverse[row]], f"the model knows only {listed(column.classes)}"
            raise checks.BadValue(name, label, row, where, rule, "the label")
        return codes.astype(self._code_dtype)

    _code_dtype: Any = np.int64

    def _index(self, position: int, value: Any) -> float:
        """-1 for a label that the model does not know."""
        return self._indices[position].get(value, -1)

    def describe(self) -> dict[str, Any]:
        return {"columns": to_json(tuple(map(tuple, self.columns))), "names": to_json(self.names)}

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "Labels":
        columns = [Column(*column) for column in from_json(description["columns"])]
        return cls(columns, from_json(description["names"]))

    def __repr__(self) -> str:
        kinds = [
            f"{c.size} bins" if c.edges else f"{c.size} classes" if c.size else "real"
            for c in self.columns
        ]
        named = [f"{n}: {k}" for n, k in zip(self.names or (), kinds, strict=False)] or kinds
        return listed(named).replace("'", "")


class Attributes(Labels):
    """A GuidedVAE's labels. A missing one is NaN, and real values are cut at their quartiles."""

    kind = "attributes"
    _code_dtype = np.float32

    def __init__(self, columns: Sequence[Column], names: Names | None) -> None:
        super().__init__(columns, names)
        self.shape = (len(columns),)

    @staticmethod
    def _column(name: Any, values: Any) -> Column:
        if (classes := _classes(values)) is not None:
            column = Column(tuple(value for value in classes if value is not None))
        else:
            reals = checks.data("y", values).double().numpy()
            reals = reals[np.isfinite(reals)]
            edges = np.unique(np.quantile(reals, np.arange(1, _BINS) / _BINS, method="lower"))
            # A bin holds its upper edge, so each has rows if no edge is the largest value.
            edges = edges[edges < reals.max()]
            edges = edges if len(edges) else np.unique(reals)[-2:-1]
            column = Column(edges=tuple(edges.tolist()))
        if column.size < 2:
            raise ValueError(f"y's column {name!r} must have two different labels to be guided by")
        return column

    def arguments(self) -> dict[str, Any]:
        return {"n_attributes": self.counts}

    def examples(self, position: int) -> Classes:
        """A value for each of an attribute's classes or bins."""
        classes, edges = self.columns[position]
        return classes or (*(edges or ()), math.nextafter(max(edges or ()), math.inf))

    def class_of(self, position: int, value: Any) -> int:
        """The index of one attribute's class, or of the bin of its real value."""
        value = value.item() if isinstance(value, Tensor) else value
        try:
            code = self._codes("value", position, np.array([value], object))[0]
        except checks.BadValue:
            code = math.nan
        if math.isnan(code):
            classes = self.columns[position].classes
            allowed = "a number" if classes is None else f"one of {listed(classes)}"
            raise ValueError(
                f"value must be {allowed} for {self.column(position)!r}, not {value!r}"
            )
        return int(code)

    def _index(self, position: int, value: Any) -> float:
        if value is False and self.columns[position].classes == (-1, 1):
            return 0
        return math.nan if value is None else super()._index(position, value)


def _columns(name: str, y: Any) -> list[Any]:
    """Each a series or an array of one axis."""
    if is_pandas(y):
        return [column for _, column in y.items()] if is_frame(y) else [y]
    if not isinstance(y, np.ndarray):
        y = checks.data(name, y).detach().cpu()
        y = (y.float() if y.dtype is torch.bfloat16 else y).numpy()
    elif isinstance(y, np.ma.MaskedArray):
        y = np.where(np.ma.getmaskarray(y), np.array(None), y.data.astype(object))
    if y.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (rows,) or (rows, columns), not {y.shape}")
    return [y] if y.ndim == 1 else list(np.asarray(y).T)


def _distinct(values: Any) -> tuple[list[Any], np.ndarray]:
    """The values that occur, with None for a missing one, and each row's place among them."""
    if is_series(values):
        inverse, found = values.factorize()
        distinct = found.tolist()
    else:
        missing = is_missing(values)
        inverse, present = np.full(len(values), -1), values[~missing]
        if values.dtype == object:  # whose values may have no order
            places: dict[Any, int] = {}
            inverse[~missing] = [places.setdefault(value, len(places)) for value in present]
            distinct = list(places)
        else:
            found, inverse[~missing] = np.unique(present, return_inverse=True)
            distinct = list(found) if found.dtype.kind in "mM" else found.tolist()
    # The place -1 is the last.
    return distinct + [None] * bool((inverse < 0).any()), inverse


def _classes(values: Any) -> Classes | None:
    """A column's classes in order, or None if it holds real values."""
    if values.dtype.kind == "f" and (checks.data("y", values[:100]).frac().abs() > 0).any():
        return None
    distinct = list(from_json(to_json(tuple(_distinct(values)[0]))))
    missing = [distinct.pop()] if distinct[-1] is None else []
    if values.dtype.name == "category":
        order = {value: i for i, value in enumerate(values.cat.categories)}
        return (*sorted(distinct, key=order.__getitem__), *missing)
    floats = [value for value in distinct if isinstance(value, float)]
    if floats and all(isinstance(value, int | float) for value in distinct):
        if len(distinct) > _MOST_FLOAT_CLASSES or not all(map(float.is_integer, floats)):
            return None
        distinct = [int(value) for value in distinct]
    return (*sorted(distinct, key=lambda value: (type(value).__name__, value)), *missing)
