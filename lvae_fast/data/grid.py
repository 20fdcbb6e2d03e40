"""A column of integers, floats, decimals or times as plain numbers, and back in its own dtype."""

import decimal
from typing import Any, NamedTuple

import numpy as np

_MOST_DECIMALS = 8
# The kind of each ordered type that `pandas.api.types.infer_dtype` names.
_KINDS = {
    **dict.fromkeys(("floating", "mixed-integer-float"), "float"),
    **dict.fromkeys(("datetime64", "datetime"), "datetime"),
    **dict.fromkeys(("timedelta64", "timedelta"), "timedelta"),
    **{kind: kind for kind in ("integer", "decimal", "date", "period")},
}
_NUMERIC = ("integer", "float", "decimal")


class Grid(NamedTuple):
    """The values that a column can take: whole cents, say, or midnights, or any float.

    Each value is a whole number of ticks, which are `10 ** -decimals` or a time's unit. Its number
    is `(ticks - origin) / step`. A column of floats with no such grid has a `step` of 0.

    Attributes:
        dtype: the NumPy or pandas dtype in which the values are computed.
        is_local: whether times with a zone are counted on the wall clock, as their dates are.
    """

    kind: str
    dtype: str
    decimals: int = 0
    origin: int = 0
    step: int = 0
    last: int = 0  # the greatest value's ticks
    is_local: bool = False

    @staticmethod
    def of(values: Any) -> "Grid | None":
        """For a Series with no missing values, or None if they are not numbers or times."""
        import pandas

        is_numpy = isinstance(values.dtype, np.dtype)
        sample = values if is_numpy else values.iloc[:1].astype(object)
        kind = _KINDS.get(pandas.api.types.infer_dtype(sample))
        if kind is None or isinstance(values.dtype, pandas.CategoricalDtype):
            return None
        if kind == "period":
            grid = Grid(kind, str(pandas.array(values).dtype))
        elif kind in _NUMERIC:
            grid = Grid(kind, _numeric(values).dtype.name)
        else:
            times = _times(values, kind)
            grid = Grid(kind, dtype_name(times.dtype))
            if getattr(times, "tz", None) is not None:
                grid = grid._replace(is_local=bool((times == times.normalize()).all()))
        if grid.dtype.startswith("float"):
            decimals = _decimals(_numeric(values))
            if decimals is None:
                return grid
            grid = grid._replace(decimals=decimals)
        ticks = np.rint(grid._ticks(values))
        if not np.isfinite(ticks).all():  # `numbers` names the cell
            return grid
        origin = ticks.min()
        step = np.gcd.reduce((ticks - origin).astype(np.uint64))
        return grid._replace(origin=int(origin), step=max(int(step), 1), last=int(ticks.max()))

    def numbers(self, values: Any) -> np.ndarray:
        """Of a Series with no missing values, in any dtype. NaN for a value of another kind."""
        ticks = self._ticks(values)
        if self.step:
            ticks = (np.rint(ticks) - np.longdouble(self.origin)) / self.step
        return ticks.astype(np.float64)

    def values(self, numbers: np.ndarray) -> Any:
        """The nearest values on the grid, as something that a Series can be made of."""
        import pandas

        if self.step:
            origin, last = np.longdouble(self.origin), np.longdouble(self.last)
            ticks = (origin + np.rint(numbers).astype(np.longdouble) * self.step).clip(origin, last)
            whole = ticks.astype(np.uint64 if self.dtype == "uint64" else np.int64)
            numbers = whole / 10**self.decimals if self.dtype.startswith("float") else whole
        if self.kind == "decimal":
            return [decimal.Decimal(repr(number)) for number in numbers.tolist()]
        if self.kind in _NUMERIC:
            return numbers.astype(self.dtype)
        dtype: Any = pandas.api.types.pandas_dtype(self.dtype)
        if self.kind == "period":
            return pandas.arrays.PeriodArray(numbers, dtype=dtype)
        times = pandas.Index(numbers.view(dtype.base))
        if self.is_local:
            first = np.ones(len(times), bool)
            return times.tz_localize(dtype.tz, ambiguous=first, nonexistent="shift_forward")
        if hasattr(dtype, "tz"):
            return times.tz_localize("UTC").tz_convert(dtype.tz)
        return times.date if self.kind == "date" else times

    def rule(self) -> str:
        """For an error about a value of another kind."""
        if self.kind == "datetime":
            return f"must be times {'with' if ',' in self.dtype else 'without'} a time zone"
        return "must be finite numbers" if self.kind in _NUMERIC else f"must be {self.kind}s"

    def _ticks(self, values: Any) -> np.ndarray:
        """As long doubles, which hold every 64-bit integer."""
        import pandas

        if self.kind in _NUMERIC:
            return _numeric(values).astype(np.longdouble) * 10**self.decimals
        dtype: Any = pandas.api.types.pandas_dtype(self.dtype)
        if self.kind == "period":
            times = pandas.PeriodIndex(values, dtype=dtype)
        else:
            times = _times(values, self.kind).as_unit(np.datetime_data(dtype.base)[0])
        if (getattr(times, "tz", None) is not None) != hasattr(dtype, "tz"):
            return np.full(len(times), np.nan)
        if self.is_local:
            times = times.tz_convert(dtype.tz).tz_localize(None)
        return np.where(times.isna(), np.nan, times.asi8.astype(np.longdouble))


def dtype_name(dtype: Any) -> str:
    """A name from which pandas makes the same dtype, unless it is categorical."""
    import pandas

    name = str(dtype)
    if isinstance(dtype, pandas.ArrowDtype):
        return "utf8[pyarrow]" if name == "string[pyarrow]" else name
    if name == "string":
        return f"string[{dtype.storage}]"
    return name.replace("tzfile('", "dateutil/").replace("')]", "]").replace("tzutc()", "UTC")


def _numeric(values: Any) -> np.ndarray:
    import pandas

    if values.dtype.kind in "mM":
        return np.full(len(values), np.nan)
    numbers = np.asarray(pandas.to_numeric(values.to_numpy(), errors="coerce"))
    return numbers.astype(np.float64) if numbers.dtype == object else numbers


def _times(values: Any, kind: str) -> Any:
    import pandas

    if not isinstance(values.dtype, np.dtype | pandas.DatetimeTZDtype):
        values = values.astype(object)
    if kind == "timedelta":
        return pandas.TimedeltaIndex(pandas.to_timedelta(values, errors="coerce"))
    return pandas.DatetimeIndex(pandas.to_datetime(values, errors="coerce"))


def _decimals(floats: np.ndarray) -> int | None:
    """The fewest decimals that all the values were rounded to, if there are few."""
    wide = floats.astype(np.float64)
    for decimals in range(_MOST_DECIMALS + 1):
        if not abs(wide).max() < 2**52 / 10**decimals:
            break
        if (wide.round(decimals).astype(floats.dtype) == floats).all():
            return decimals
    return None
