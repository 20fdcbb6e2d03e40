"""What users hold their rows in, and how some of the rows are taken out of each."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

from ..ops import graphs, internals
from ..ops.arrays import is_frame, is_instance, is_series
from .batch import Data

Rows = slice | Tensor  # a range, or int64 positions on the CPU


def is_pandas(value: Any) -> bool:
    return not isinstance(value, (Tensor, np.ndarray)) and (is_frame(value) or is_series(value))


def is_scipy_sparse(value: Any) -> bool:
    return any(is_instance(value, "scipy.sparse", kind) for kind in ("spmatrix", "sparray"))


def is_sparse_frame(frame: Any) -> bool:
    """Whether all its columns are sparse, and leave out zeros."""
    return all(
        str(getattr(dtype, "fill_value", None)) in ("0", "0.0", "False") for dtype in frame.dtypes
    )


def container(name: str, value: Any) -> Any:
    """The value as something that has a `shape` and that `take` can read. Nothing is densified."""
    if isinstance(value, Tensor):
        return value if value.layout is torch.strided else _from_sparse_tensor(value.detach())
    if isinstance(value, np.ndarray | DatasetColumn) or is_pandas(value):
        return value
    if value is None:
        raise TypeError(f"{name} is required")
    if is_scipy_sparse(value):
        return value.tocsr() if value.ndim == 2 else value.toarray()
    if hasattr(value, "columns") and hasattr(value, "to_pandas"):  # Polars and Arrow
        return value.to_pandas()
    try:
        if isinstance(value, Mapping):  # of columns
            import pandas

            return pandas.DataFrame(value)
        if isinstance(value, list | tuple) and value:
            return _from_list(value)
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a rectangular array: {error}") from None


def _from_list(rows: Sequence[Any]) -> Any:
    if all(isinstance(row, Tensor) for row in rows):
        return torch.stack([row.detach().to_dense() for row in rows])
    if is_scipy_sparse(rows[0]):
        return np.stack([row.toarray().ravel() for row in rows])
    array = np.asarray(rows)
    # NumPy would turn the numbers among strings into strings.
    return np.asarray(rows, dtype=object) if array.dtype.kind in "US" else array


def _from_sparse_tensor(tensor: Tensor) -> Any:
    """A CSR matrix if it can be one, because torch reads every entry to find a few rows."""
    from scipy import sparse

    if tensor.ndim != 2 or tensor.dense_dim():
        return tensor.to_sparse_coo().coalesce()
    tensor = tensor.cpu()
    tensor = tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
    if tensor.layout is torch.sparse_csr:
        parts = tensor.values(), tensor.col_indices(), tensor.crow_indices()
        return sparse.csr_array(tuple(part.numpy() for part in parts), tensor.shape)
    if tensor.layout is torch.sparse_csc:
        parts = tensor.values(), tensor.row_indices(), tensor.ccol_indices()
        return sparse.csc_array(tuple(part.numpy() for part in parts), tensor.shape).tocsr()
    indices, values = internals.coo_entries(tensor.to_sparse_coo())
    return sparse.coo_array((values.numpy(), tuple(indices.numpy())), tensor.shape).tocsr()


def take(value: Any, rows: Rows) -> Any:
    """Some rows of a `container`, in a container of the same kind where that is possible."""
    if isinstance(value, DatasetColumn):
        return value.take(rows)
    if isinstance(value, Tensor):
        if isinstance(rows, slice):
            if not value.is_sparse:
                return value[rows]
            rows = torch.arange(*rows.indices(len(value)), device="cpu")
        return value.index_select(0, graphs.to_device(rows, value.device))
    positions = rows if isinstance(rows, slice) else rows.numpy()
    return value.iloc[positions] if is_pandas(value) else value[positions]


def resident_bytes(value: Any) -> int:
    """The memory that a frame or an array already takes, and 0 for what may not fit in memory."""
    if is_pandas(value):
        return int(np.sum(value.memory_usage(index=False)))
    is_dense = isinstance(value, np.ndarray) or (isinstance(value, Tensor) and not value.is_sparse)
    return value.nbytes if is_dense and not isinstance(value, np.memmap) else 0


def unpack(name: str, batch: Any) -> tuple[Any, ...]:
    """x, y, mask and size_factor: from `x`, a sequence in that order, or a mapping by name."""
    if isinstance(batch, Mapping) and not is_scipy_sparse(batch):
        if "x" not in batch:
            raise ValueError(f"{name} must have the key 'x', but has {list(batch)}")
        return tuple(batch.get(field) for field in Data._fields)
    if not isinstance(batch, tuple | list) or not batch or np.isscalar(batch[0]):
        return batch, None, None, None
    if len(batch) > len(Data._fields):
        raise ValueError(f"{name} must be (x, y, mask, size_factor), not {len(batch)} things")
    return (*batch, None, None, None)[: len(Data._fields)]


def dataset_columns(name: str, dataset: Dataset[Any]) -> tuple[Any, ...]:
    """x, y, mask and size_factor of a map-style Dataset, each as a `container` or None."""
    if type(dataset) is TensorDataset:
        return unpack(f"{name}'s items", dataset.tensors)
    if not (rows := len(dataset)):  # type: ignore[arg-type]
        raise ValueError(f"{name} has no rows")
    items = _Items(name, dataset)
    return tuple(
        None if first is None else DatasetColumn(items, position, (rows, *first.shape[1:]))
        for position, first in enumerate(items.read(slice(0, 1)))
    )


class _Items:
    """A Dataset's last rows, so that x and y come from one call of `__getitem__` for each."""

    def __init__(self, name: str, dataset: Any) -> None:
        self.name, self.dataset = name, dataset
        self._rows: Rows | None = None

    def read(self, rows: Rows) -> list[Any]:
        if rows is not self._rows:
            positions = range(len(self.dataset))[rows] if isinstance(rows, slice) else rows.tolist()
            self._rows, self._columns = rows, self._fetch(self.dataset, list(positions))
        return self._columns

    def _fetch(self, dataset: Any, positions: list[int]) -> list[Any]:
        name = f"{self.name}'s items"
        if type(dataset) is Subset:
            return self._fetch(dataset.dataset, [int(dataset.indices[i]) for i in positions])
        if type(dataset) is TensorDataset:
            return list(unpack(name, dataset[positions]))
        # A Subset fetches many items in one call where the Dataset can.
        items = Subset(dataset, positions).__getitems__(list(range(len(positions))))
        columns = zip(*(unpack(name, item) for item in items), strict=True)
        return [None if each[0] is None else container(self.name, each) for each in columns]


class DatasetColumn:
    """One part of each item of a Dataset. Its values may be new at every reading."""

    def __init__(self, items: _Items, position: int, shape: tuple[int, ...]) -> None:
        self.items, self.position, self.shape = items, position, shape

    def take(self, rows: Rows) -> Any:
        return self.items.read(rows)[self.position]
