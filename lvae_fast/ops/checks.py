"""Argument checks that several ops share. Each error names the argument and the cause."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..reference.labels import class_indices, mixes_codings
from . import graphs, native
from .arrays import from_array

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

_READABLE = (*FLOATS, torch.int64, torch.bool, torch.uint8, torch.int32, torch.int16, torch.int8)
LIKELIHOODS: tuple[str, ...] = native.cpu.likelihoods
COUNT_LIKELIHOODS = ("poisson", "negative_binomial")
REDUCTIONS = ("batchmean", "sum", "sample", "none")


class BadValue(ValueError):
    """One cell that breaks a rule. A caller who knows the cell by other names can reword it.

    `column` is None for rows of one value, and a tuple for rows of several axes.
    """

    def __init__(
        self, name: str, value: Any, row: Any, column: Any, rule: str, noun: str = ""
    ) -> None:
        super().__init__(name, value, row, column, rule, noun)
        self.name, self.value, self.row, self.column, self.rule, self.noun = self.args

    def reworded(self, **changes: Any) -> "BadValue":
        parts = ("name", "value", "row", "column", "rule", "noun")
        return BadValue(**dict(zip(parts, self.args, strict=True)) | changes)

    def __str__(self) -> str:
        value = self.value.item() if isinstance(self.value, np.number | np.str_) else self.value
        shown = f"{value:g}" if isinstance(value, float) and not self.noun else repr(value)
        cell = f"row {self.row}" + ("" if self.column is None else f", column {self.column!r}")
        return f"{self.name} has {f'{self.noun} {shown}'.strip()} in {cell}, but {self.rule}"


def choice(name: str, value: str, options: Sequence[str]) -> int:
    """The position of `value` among the options."""
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return options.index(value)


def count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def counts(name: str, value: Any, least: int = 1) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    return tuple(count(name, n, least) for n in (value if np.iterable(value) else [value]))


def floating(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    if value.dtype not in FLOATS:
        raise TypeError(f"{name} must be float32, float64, bfloat16 or float16, not {value.dtype}")


def data(name: str, value: Any, device: torch.device | None = None) -> Tensor:
    """Real data as a tensor that the kernels can read, sharing its memory where they can.

    A tensor stays on its device; an array, a data frame or a list goes to `device`.
    """
    if not isinstance(value, Tensor):
        value = from_array(name, value).to(device)
    elif value.layout is not torch.strided:
        value = value.to_dense()
    if value.dtype in _READABLE:
        return value
    if value.is_complex():
        raise TypeError(f"{name} must be real, not {value.dtype}")
    return value.float() if value.is_floating_point() else value.long()


def shape(name: str, value: Tensor, expected: Sequence[int], why: str) -> None:
    if value.shape != tuple(expected):
        raise ValueError(
            f"{name} must have shape {tuple(expected)} ({why}), not {tuple(value.shape)}"
        )


def broadcasts(name: str, value: Tensor, other: str, to: Sequence[int]) -> None:
    own = value.shape
    if len(own) <= len(to):
        for size, full in zip(own, to[len(to) - len(own) :], strict=True):
            if size != full and size != 1:
                break
        else:
            return
    raise ValueError(f"{name}, of shape {tuple(own)}, must broadcast to {other}'s {tuple(to)}")


def rows(name: str, value: Tensor, each: Sequence[int]) -> Tensor:
    """A batch whose rows have as many elements as the shape `each`, with at least two axes."""
    own = value.shape[1:]
    if own == each:
        return value
    # Two shapes of several axes that differ are probably channels first and channels last.
    squeezed = [[n for n in sizes if n != 1] for sizes in (own, each)]
    clash = min(map(len, squeezed)) > 1 and squeezed[0] != squeezed[1]
    if not value.ndim or math.prod(own) != math.prod(each) or clash:
        raise ValueError(
            f"{name} must have shape (rows, {', '.join(map(str, each))}), not {tuple(value.shape)}"
        )
    return value if own else value[:, None]


def flags(name: str, value: Any) -> Tensor:
    """As bool. A missing entry, NaN or `pandas.NA`, is False."""
    value = data(name, value)
    return value.abs() > 0 if value.is_floating_point() else value.bool()


def mask(value: Any, x: Tensor) -> Tensor:
    """A mask of observed elements, as bool in the shape of `x` and on its device."""
    value = flags("mask", value)
    if value.device != x.device:
        value = graphs.to_device(value, x.device)
    if value.shape == x.shape[:1] and x.shape[1:] == (1,):
        value = value[:, None]
    broadcasts("mask", value, "x", x.shape)
    return value.expand(x.shape)


def size_factor(
    value: Any, likelihood: str, rows: int, device: torch.device | None = None
) -> Tensor:
    if likelihood not in COUNT_LIKELIHOODS:
        raise ValueError(f"size_factor belongs to count likelihoods, not to {likelihood!r}")
    value = data("size_factor", value, device)
    shape("size_factor", value, (rows,), "one for each row")
    return value


def within(
    name: str,
    values: Tensor,
    rule: str,
    low: float = -math.inf,
    high: float = math.inf,
    first_row: int = 0,
) -> None:
    """Names the first element, if any, that is not finite and from `low` to `high`."""
    if values.numel() == 0:
        return
    least, most = (float(bound) for bound in torch.aminmax(values.detach()))
    if low <= least and most <= high and math.isfinite(least) and math.isfinite(most):
        return
    values = values.double()
    row, *rest = (~(values.isfinite() & (values >= low) & (values <= high))).nonzero()[0].tolist()
    column = rest[0] if len(rest) == 1 else tuple(rest) or None
    raise BadValue(name, values[row][tuple(rest)].item(), first_row + row, column, rule)


def class_labels(name: str, labels: Tensor, sizes: Sequence[int], first_row: int = 0) -> None:
    """Checks the values of class labels `[B]` or `[B, C]`."""
    if len(sizes) == 1 and not labels.is_floating_point() and (n := labels.numel()):
        low, high = torch.aminmax(labels) if n > 1 else (labels, labels)
        if low.item() >= 0 and high.item() < sizes[0]:
            return
    labels = labels.reshape(-1, len(sizes))
    values = labels.double()
    valid = (values >= 0) & (values < values.new_tensor(sizes)) & (values == values.floor())
    for row, column in (~valid).nonzero()[:1].tolist():
        label, rule = labels[row, column].item(), f"classes run from 0 to {sizes[column] - 1}"
        shown_column = column if len(sizes) > 1 else None
        raise BadValue(name, label, first_row + row, shown_column, rule, "the label")


def attribute_labels(y: Tensor, sizes: Sequence[int], first_row: int = 0) -> None:
    """Checks the values of attribute labels `[B, T]`."""
    for row, column in class_indices(y, sizes).isnan().nonzero()[:1].tolist():
        size = sizes[column]
        allowed = "-1/+1, 0/1 or bool" if size == 2 else f"classes from 0 to {size - 1}"
        rule = f"that attribute takes {allowed}, or NaN if missing"
        raise BadValue("y", y[row, column].item(), first_row + row, column, rule, "the label")
    one_coding(y)


def one_coding(y: Tensor) -> None:
    for (column,) in mixes_codings(y).nonzero()[:1].tolist():
        raise ValueError(
            f"y has both -1 and 0 in column {column}: use -1/+1 or 0/1, and NaN for a missing label"
        )


def finite(name: str, value: float, least: float = -math.inf) -> float:
    if not least <= value < math.inf or value == -math.inf:
        bound = "" if least == -math.inf else f" and at least {least}"
        raise ValueError(f"{name} must be finite{bound}, not {value}")
    return float(value)
