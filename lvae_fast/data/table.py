"""A frame with columns of any kind, as a row of class indices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ops.arrays import is_frame, is_series
from .columns import Column, NumberColumn, column_from_description, column_of
from .forms import Form
from .values import from_json, to_json

_MOST_BINS, _LEAST_BINS, _BINS_IN_ALL = 48, 16, 8192
# A bin gets a logit of its own from the decoder if there are this many rows to learn it from.
_ROWS_FOR_A_LOGIT, _MOST_LOGITS_OF_BINS = 50, 2048


class Table(Form):
    """A row has a code for each column, which is NaN for a missing cell, and then the indicators.

    The columns' codes stand in the order that `likelihoods.table.Table` wants: the smooth numbers,
    the other numbers, and the categories. Each column that had missing cells has an indicator,
    which is 1 where a cell is missing.

    Attributes:
        columns: in the user's order.
        missing: for each of them, how many cells were missing.
        smooth: the positions of the numbers whose bins have no logits of their own.
        container: "frame", "series" or "array".
        sources: for each code, the position of its column.
    """

    kind = "table"
    least_rows = 8192  # pandas takes as long to call on a column as to convert thousands of cells

    def __init__(
        self,
        columns: Sequence[Column],
        missing: Sequence[int],
        smooth: Sequence[int],
        container: str,
    ) -> None:
        self.columns, self.missing, self.smooth = tuple(columns), tuple(missing), tuple(smooth)
        self.container, self.names = container, tuple(column.name for column in columns)
        everything, first = range(len(columns)), set(smooth)
        self.sources = sorted(
            everything, key=lambda i: (i not in first, not isinstance(columns[i], NumberColumn))
        )
        self.sources += [i for i in everything if missing[i]]
        self.shape = (len(self.sources),)

    @staticmethod
    def of(x: Any) -> "Table":
        """For a frame, a series, or an array or tensor of columns."""
        frame = _frame("x", x)
        if not frame.size:
            raise ValueError(f"x has no {'columns' if len(frame) else 'rows'}")
        bins = int(np.clip(_BINS_IN_ALL // frame.shape[1], _LEAST_BINS, _MOST_BINS))
        columns = [
            column_of(series, bins)._replace(name=from_json(to_json(name)))
            for name, series in frame.items()
        ]
        absent = [int(series.isna().sum()) for _, series in frame.items()]
        missing = [count if count < len(frame) else 0 for count in absent]
        numbers = {i: c.counts for i, c in enumerate(columns) if isinstance(c, NumberColumn)}
        smooth, logits = [], 0
        for i in sorted(numbers, key=lambda i: len(numbers[i])):
            logits += len(numbers[i])
            if numbers[i].mean() < _ROWS_FOR_A_LOGIT or logits > _MOST_LOGITS_OF_BINS:
                smooth.append(i)
        container = "frame" if is_frame(x) else "series" if is_series(x) else "array"
        return Table(columns, missing, sorted(smooth), container)

    def likelihood(self) -> dict[str, Any]:
        """The `likelihood` argument of a model of these codes."""
        sources, indicators = self.sources[: len(self.columns)], self.sources[len(self.columns) :]
        columns = [self.columns[i] for i in sources]
        counts = [column.counts.tolist() for column in columns]
        counts += [[int(self.columns[i].counts.sum()), self.missing[i]] for i in indicators]
        return {
            "name": self.kind,
            "counts": counts,
            "means": [c.bins.bin_means().tolist() for c in columns if isinstance(c, NumberColumn)],
            "smooth": len(self.smooth),
            "indicated": [sources.index(i) for i in indicators],
        }

    def encode(self, name: str, chunk: Any) -> Tensor:
        frame, count = _frame(name, chunk), len(self.columns)
        if frame.shape[1] != count:
            raise ValueError(f"{name} must have shape (rows, {count}), not {tuple(chunk.shape)}")
        cells = [series.rename(i) for i, (_, series) in enumerate(frame.items())]
        codes = np.empty((len(frame), len(self.sources)), np.float32)
        for place, i in enumerate(self.sources):
            is_value = place < count
            codes[:, place] = (
                self.columns[i].encode(name, cells[i]) if is_value else cells[i].isna()
            )
        return torch.from_numpy(codes)

    def encode_mask(self, mask: Tensor) -> Tensor:
        return mask[:, self.sources]

    def decode(self, rows: Tensor, is_draw: bool, generator: torch.Generator | None) -> Any:
        import pandas

        count, codes = len(self.columns), rows.detach().cpu().double().numpy()
        if is_draw:
            device = "cpu" if generator is None else generator.device
            noise = torch.rand(count, len(rows), generator=generator, device=device).cpu().numpy()
        parts = {}
        for place, i in enumerate(self.sources[:count]):
            uniform = noise[place].astype(np.float64) if is_draw else None
            values = self.columns[i].decode(np.nan_to_num(codes[:, place]), uniform)
            is_missing = np.isnan(codes[:, place])
            parts[i] = values.mask(is_missing) if is_missing.any() else values
        frame = pandas.DataFrame({i: parts[i] for i in range(count)}, copy=False)
        if self.container == "array":
            return frame.to_numpy()
        if self.container == "series":
            return frame[0].rename(self.columns[0].name)
        return frame.set_axis(pandas.Index([column.name for column in self.columns]), axis=1)

    def column(self, position: Any) -> Any:
        return self.columns[self.sources[position]].name

    def describe(self) -> dict[str, Any]:
        return {
            "names": to_json(self.names),
            "columns": [column.describe() for column in self.columns],
            "missing": self.missing,
            "smooth": self.smooth,
            "container": self.container,
        }

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "Table":
        columns = map(
            column_from_description, from_json(description["names"]), description["columns"]
        )
        return cls(list(columns), *(description[key] for key in ("missing", "smooth", "container")))

    def __repr__(self) -> str:
        def described(column: Column, missing: int) -> str:
            is_number = isinstance(column, NumberColumn)
            kind = f"{len(column.counts)} {'bins' if is_number else 'categories'}"
            return f"  {column.name!r}: {kind}" + ", or missing" * bool(missing)

        lines = list(map(described, self.columns[:30], self.missing))
        more = ["  ..."] * (len(self.columns) > len(lines))
        return "\n".join([f"a table of {len(self.columns)} columns", *lines, *more])


def _frame(name: str, value: Any) -> Any:
    import pandas

    if is_frame(value):
        return value
    if is_series(value):
        return pandas.DataFrame({value.name: value})
    if len(value.shape) > 2:
        raise ValueError(f"{name} must have shape (rows, columns), not {tuple(value.shape)}")
    return pandas.DataFrame(value.detach().cpu().numpy() if isinstance(value, Tensor) else value)
