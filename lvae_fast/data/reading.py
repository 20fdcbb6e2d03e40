"""A first look at data whose form is not known yet."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .batch import Data
from .containers import container, dataset_columns, is_scipy_sparse, take, unpack
from .results import joined

_CHUNK = 2**20  # elements


def raw_chunks(x: Any, role: str = "x") -> Iterator[Any]:
    """x's rows as the user holds them. A Dataset or a loader may have other parts of `Data`."""
    position = Data._fields.index(role)
    if isinstance(x, DataLoader | IterableDataset):
        for batch in x if isinstance(x, DataLoader) else DataLoader(x, 128):
            yield container(role, unpack("x's batches", batch)[position])
        return
    value = container(role, dataset_columns("x", x)[position] if isinstance(x, Dataset) else x)
    if not value.shape:
        raise ValueError(f"{role} must have rows, but it is the one value {value.item()!r}")
    size = max(_CHUNK // max(math.prod(value.shape[1:]), 1), 1)
    for first in range(0, value.shape[0], size):
        yield take(value, slice(first, first + size))


def example(x: Any) -> Any:
    """x or some of its rows, for their shape, dtypes and container."""
    first = next(raw_chunks(x), None)
    if first is None or not first.shape[0]:
        raise ValueError("x has no rows")
    return x if isinstance(x, Tensor) or is_scipy_sparse(x) else first


def first_rows(x: Any, rows: int) -> Any:
    """Up to that many, as the user holds them."""
    parts = []
    for chunk in raw_chunks(x):
        parts.append(take(chunk, slice(0, rows)))
        if (rows := rows - chunk.shape[0]) <= 0:
            break
    return joined(parts, None)


def labels_of(x: Any, y: Any) -> Any:
    """`y` as a container. If it is None, the labels that come with a Dataset's or a loader's x."""
    if y is None and isinstance(x, DataLoader | Dataset):
        return joined(raw_chunks(x, "y"), None)
    return container("y", y)
