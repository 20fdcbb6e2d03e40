"""One column of a table as class indices, and back. A cell with no class has the code NaN."""

import re
import warnings
from typing import Any, NamedTuple

import numpy as np

from ..ops import checks
from .bins import Bins
from .grid import Grid, dtype_name
from .names import listed
from .values import from_json, to_json

_LEAST_IDS = 8  # fewer different values say nothing of whether a column has ids
_ID_NAME = re.compile(r"(^|[\W_])(id|Id)$|[a-z]Id$|ID$")


class NumberColumn(NamedTuple):
    """Numbers or times. The classes are bins."""

    name: Any
    dtype: str
    grid: Grid
    bins: Bins

    @property
    def counts(self) -> np.ndarray:
        return self.bins.bin_counts()

    def encode(self, argument: str, series: Any) -> np.ndarray:
        numbers = _numbers(argument, series, self.grid)
        return np.where(np.isnan(numbers), np.nan, self.bins.encode(numbers))

    def decode(self, codes: np.ndarray, uniform: np.ndarray | None) -> Any:
        """With no `uniform` noise, a code is a mean, which may lie between two bins."""
        import pandas

        if uniform is None:
            numbers = self.bins.nearest(codes)
        else:
            numbers = self.bins.draw(codes.astype(int), uniform)
        return pandas.Series(self.grid.values(numbers)).astype(self.dtype)

    def describe(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "grid": self.grid._asdict(), "bins": self.bins.describe()}


class CategoryColumn(NamedTuple):
    """Strings, booleans or categoricals. A column with no values has one class, which is missing.

    Attributes:
        classes, counts: the values that occur, and how often, the most frequent first.
        categories, is_ordered: those of a categorical, whose `dtype` is that of its categories.
    """

    name: Any
    dtype: str
    classes: tuple[Any, ...]
    counts: np.ndarray
    categories: tuple[Any, ...] | None = None
    is_ordered: bool = False

    def encode(self, argument: str, series: Any) -> np.ndarray:
        found, values = series.factorize()
        places = {value: place for place, value in enumerate(self.classes)}
        if unseen := [value for value in values.tolist() if value not in places]:
            warnings.warn(
                f"{argument}'s column {self.name!r} has {listed(unseen)}, which the model was not "
                "built with, so those cells count as not observed",
                stacklevel=2,
            )
        return np.array([*(places.get(value, np.nan) for value in values.tolist()), np.nan])[found]

    def decode(self, codes: np.ndarray, uniform: np.ndarray | None) -> Any:
        import pandas

        dtype: Any = self.dtype
        if self.categories is not None:
            categories = pandas.Series(self.categories, dtype=object).astype(dtype)
            dtype = pandas.CategoricalDtype(
                pandas.Index(categories, categories.dtype), self.is_ordered
            )
        classes = pandas.Series(self.classes, dtype=object).astype(dtype)
        return classes.take(codes.astype(int)).reset_index(drop=True)

    def describe(self) -> dict[str, Any]:
        return {
            "dtype": self.dtype,
            "classes": to_json(self.classes),
            "counts": self.counts.tolist(),
            "categories": to_json(self.categories),
            "is_ordered": self.is_ordered,
        }


Column = NumberColumn | CategoryColumn


def column_from_description(name: Any, description: dict[str, Any]) -> Column:
    fields = dict(description)
    if "grid" in fields:
        grid, bins = Grid(**fields["grid"]), Bins.from_description(fields["bins"])
        return NumberColumn(name, fields["dtype"], grid, bins)
    fields |= {key: from_json(fields[key]) for key in ("classes", "categories")}
    fields["counts"] = np.array(fields["counts"])
    return CategoryColumn(name, **fields)


def column_of(series: Any, bins: int) -> Column:
    """What a model keeps of a column. Numbers get about that many bins."""
    values = series.dropna()
    try:
        grid = Grid.of(values) if len(values) else None
        if grid is None:
            return _categories(series.name, values)
    except TypeError as error:
        raise TypeError(f"x's column {series.name!r} cannot be modelled: {error}") from None
    numbers = _numbers("x", series, grid)
    numbers = numbers[~np.isnan(numbers)]
    if grid.kind == "integer" and _are_ids(series.name, numbers, grid):
        raise _refusal(series.name, "unique ids", "or cast it to float if it is a measurement")
    return NumberColumn(series.name, dtype_name(series.dtype), grid, Bins.of(numbers, bins))


def _numbers(argument: str, series: Any, grid: Grid) -> np.ndarray:
    """NaN where a cell is missing."""
    is_given, numbers = series.notna().to_numpy(bool), np.full(len(series), np.nan)
    if is_given.any():
        numbers[is_given] = grid.numbers(series[is_given])
    for row in np.flatnonzero(is_given & ~np.isfinite(numbers))[:1].tolist():
        rule = f"its values {grid.rule()}, or missing"
        raise checks.BadValue(argument, series.iloc[row], row, series.name, rule)
    return numbers


def _categories(name: Any, values: Any) -> CategoryColumn:
    import pandas

    found, distinct = values.factorize()
    # An order of first appearance would spell out the first rows.
    pairs = zip(np.bincount(found).tolist(), distinct.tolist(), strict=True)
    ranked = sorted(pairs, key=lambda pair: (-pair[0], str(pair[1]))) or [(1, None)]
    single = [value for count, value in ranked if count == 1]
    sentences = sum(isinstance(value, str) and len(value.split()) > 4 for value in single)
    if (len(single) >= _LEAST_IDS and 2 * len(single) > len(values)) or (
        sentences >= _LEAST_IDS and 2 * sentences > len(ranked)
    ):
        what = f"unique ids or free text: {len(single)} of its {len(values)} values occur only once"
        raise _refusal(name, what, "or convert it if it holds numbers or dates as strings")
    counts, classes = zip(*ranked, strict=True)
    classes, dtype = from_json(to_json(classes)), values.dtype
    if not isinstance(dtype, pandas.CategoricalDtype):
        return CategoryColumn(name, dtype_name(dtype), classes, np.array(counts))
    categories = from_json(to_json(tuple(dtype.categories.tolist())))
    inner = dtype_name(dtype.categories.dtype)
    return CategoryColumn(name, inner, classes, np.array(counts), categories, bool(dtype.ordered))


def _are_ids(name: Any, numbers: np.ndarray, grid: Grid) -> bool:
    """Whether no integer repeats, though some would by chance or the name says why none does."""
    rows = len(numbers)
    if rows < _LEAST_IDS or len(np.unique(numbers)) < rows:
        return False
    span = grid.last - grid.origin + 1
    expected_repeats = rows * (rows - 1) / (2 * span)
    return span == rows or expected_repeats > 10 or bool(_ID_NAME.search(str(name)))


def _refusal(name: Any, what: str, otherwise: str) -> ValueError:
    return ValueError(
        f"x's column {name!r} holds {what}. A model could only copy them, so drop it, {otherwise}"
    )
