"""Matching frames' columns by name, and their rows by index."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops.arrays import is_frame, is_series
from .values import from_json, to_json

Names = tuple[Any, ...]
_MOST_LISTED = 8


def names_of(value: Any) -> Names | None:
    """A frame's column names, as a saved model holds them."""
    return tuple(map(_storable, value.columns.tolist())) if is_frame(value) else None


def own_names(value: Any) -> Names | None:
    """As `names_of`, but a series' name counts too."""
    is_named = is_series(value) and value.name is not None
    return (_storable(value.name),) if is_named else names_of(value)


def _storable(name: Any) -> Any:
    if type(name) in (str, int):
        return name
    try:
        return "nan" if name != name else from_json(to_json(name))
    except TypeError:
        return str(name)


def is_numbered(names: Names | None) -> bool:
    """Whether they are 0, 1, 2..., as pandas gives to columns that have no names."""
    return names is not None and names == tuple(range(len(names)))


def listed(values: Sequence[Any]) -> str:
    """For a message: the first few values, and how many more there are."""
    shown = ", ".join(map(repr, values[:_MOST_LISTED]))
    return shown + (f" and {len(values) - _MOST_LISTED} more" if values[_MOST_LISTED:] else "")


def column_positions(name: str, given: Names | None, wanted: Names | None) -> list[int] | None:
    """Where each wanted column is among those given; None if they are read as they stand.

    A frame whose columns are only numbered counts as an array, unless the other has those numbers.
    """
    if given is None or wanted is None or given == wanted:
        return None
    places: dict[Any, list[int]] = {}
    for position, label in enumerate(given):
        places.setdefault(label, []).append(position)
    if missing := [label for label in wanted if label not in places]:
        if (is_numbered(given) or is_numbered(wanted)) and len(missing) == len(wanted):
            return None
        raise ValueError(f"{name} lacks the column {listed(missing)}; it has {listed(given)}")
    for label in wanted:
        if len(places[label]) > 1 or (len(set(wanted)) < len(wanted) and wanted.count(label) > 1):
            raise ValueError(f"{name}'s columns cannot be matched by name, as {label!r} repeats")
    return [places[label][0] for label in wanted]


def row_positions(name: str, index: Any, other: str, wanted: Any) -> Tensor | None:
    """Where each row of `other`, whose index is `wanted`, is in `index`; None if they agree."""
    if index is None or wanted is None or index.equals(wanted):
        return None
    import pandas

    # Rows numbered 0, 1, 2... may have lost their labels, to `reset_index` or by way of an array.
    if any(each.equals(pandas.RangeIndex(len(each))) for each in (index, wanted)):
        cause = "one of them only counts the rows, so it may or may not hold their labels"
    elif not index.is_unique:
        cause = f"{name}'s has the label {index[index.duplicated()].tolist()[0]!r} twice"
    elif ((positions := index.get_indexer(wanted)) < 0).any():
        cause = f"{name}'s lacks the label {wanted[positions < 0].tolist()[0]!r}"
    else:
        return torch.from_numpy(positions)
    raise ValueError(
        f"{name} and {other} have different indexes, and {cause}. Pass {name}.loc[{other}.index] "
        f"to pair the rows by label, or {name}.to_numpy() to pair them by position"
    )
