"""Results in the container and the dtypes that the user's data came in."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops.arrays import is_frame, is_series
from ..reference.common import precision
from .containers import is_pandas, is_scipy_sparse
from .names import Names

_LAYOUTS = {"coo": torch.sparse_coo, "csr": torch.sparse_csr, "csc": torch.sparse_csc}


class ResultType(NamedTuple):
    """What holds the user's rows. Its parts are all JSON.

    Attributes:
        kind: "tensor", "array", "frame", "series", or SciPy's "sparse_matrix" or "sparse_array".
        dtypes: one, or one for each column of a frame.
        sparse_format: such as "csr", or None.
        is_flat: whether a row is one number, with no axis of its own.
    """

    kind: str
    dtypes: list[str]
    sparse_format: str | None = None
    is_flat: bool = False

    @staticmethod
    def of(value: Any) -> "ResultType":
        is_flat = len(value.shape) == 1
        if is_frame(value):
            return ResultType("frame", [str(dtype) for dtype in value.dtypes])
        if isinstance(value, Tensor):
            layout = str(value.layout).removeprefix("torch.sparse_")
            dtype = str(value.dtype).removeprefix("torch.")
            return ResultType("tensor", [dtype], layout if layout in _LAYOUTS else None, is_flat)
        if is_scipy_sparse(value):
            kind = "sparse_matrix" if type(value).__name__.endswith("matrix") else "sparse_array"
            return ResultType(kind, [value.dtype.name], value.format)
        return ResultType(
            "series" if is_series(value) else "array", [value.dtype.name], None, is_flat
        )

    def chunk(self, rows: Tensor, names: Names | None, is_draw: bool) -> Any:
        """Some rows, to be `joined`. Means are neither rounded nor sparse."""
        rows = rows.flatten() if self.is_flat else rows
        if self.kind == "tensor":
            dtype = getattr(torch, self.dtypes[0])
            if dtype.is_floating_point:
                rows = rows.to(dtype)
            elif is_draw:
                rows = torch.from_numpy(cast(_array(rows), self.dtypes[0], True)).to(rows.device)
            return rows.to_sparse() if self.sparse_format and is_draw else rows
        if self.kind in ("frame", "series"):
            return self._pandas(_array(rows).reshape(len(rows), len(self.dtypes)), names, is_draw)
        array = cast(_array(rows), self.dtypes[0], is_draw)
        if not (self.sparse_format and is_draw):
            return array
        return self._scipy_sparse("csr", array)

    def finished(self, whole: Any) -> Any:
        if is_scipy_sparse(whole):
            return self._scipy_sparse(self.sparse_format, whole)
        if isinstance(whole, Tensor) and whole.is_sparse and self.sparse_format:
            return whole.coalesce().to_sparse(layout=_LAYOUTS[self.sparse_format])
        return whole

    def _scipy_sparse(self, sparse_format: str | None, values: Any) -> Any:
        from scipy import sparse

        return getattr(sparse, f"{sparse_format}_{self.kind.removeprefix('sparse_')}")(values)

    def _pandas(self, array: np.ndarray, names: Names | None, is_draw: bool) -> Any:
        import pandas

        parts = []
        for name in dict.fromkeys(self.dtypes):
            dtype = pandas.api.types.pandas_dtype(name)
            columns = [i for i, each in enumerate(self.dtypes) if each == name]
            # Nullable and sparse dtypes name the NumPy dtype of their values.
            plain = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))
            plain = plain if isinstance(plain, np.dtype) else array.dtype
            values = cast(array[:, columns], plain.name, is_draw)
            part = pandas.DataFrame(values, columns=columns, copy=False)
            parts.append(part.astype(dtype) if values.dtype == plain != dtype else part)
        frame = pandas.concat(parts, axis=1).sort_index(axis=1)
        frame = frame if names is None else frame.set_axis(list(names), axis=1)
        return frame if self.kind == "frame" else frame.iloc[:, 0].rename(names and names[0])


def _array(rows: Tensor) -> np.ndarray:
    return rows.detach().to("cpu", precision(rows)).numpy()


def cast(array: np.ndarray, name: str, is_draw: bool) -> np.ndarray:
    dtype = np.dtype(name)
    if dtype.kind not in "biu":
        return array.astype(dtype, copy=False) if dtype.kind == "f" else array
    if not is_draw:
        return array
    if dtype.kind == "b":
        return array > 0.5
    limits = np.iinfo(dtype)
    # The largest 64-bit integers round up as floats, and would wrap.
    most = min(limits.max, limits.max >> 11 << 11) if dtype.itemsize == 8 else limits.max
    return np.rint(array, dtype=np.float64).clip(limits.min, most).astype(dtype)


def regrouped(parts: Iterable[Tensor], least_rows: int) -> Iterator[Tensor]:
    """The same rows, in parts that all but for the last have at least that many."""
    waiting: list[Tensor] = []
    for part in parts:
        waiting.append(part)
        if sum(map(len, waiting)) >= least_rows:
            yield joined(waiting, None)
            waiting = []
    if waiting:
        yield joined(waiting, None)


def joined(parts: Iterable[Any], rows: int | None) -> Any:
    """Chunks of results as one. If the number of `rows` is known, they are not held twice."""
    kept: list[Any] = []
    whole, done = None, 0
    for part in parts:
        is_dense = isinstance(part, np.ndarray) or (isinstance(part, Tensor) and not part.is_sparse)
        if not is_dense or rows in (None, part.shape[0]) or getattr(part, "requires_grad", False):
            kept.append(part)
            continue
        if whole is None:
            shape = (rows, *part.shape[1:])
            whole = (
                part.new_empty(shape) if isinstance(part, Tensor) else np.empty(shape, part.dtype)
            )
        whole[done : done + len(part)], done = part, done + len(part)
    if whole is not None:
        return whole
    if len(kept) == 1:
        return kept[0]
    if is_pandas(kept[0]):
        import pandas

        return pandas.concat(kept, ignore_index=True)
    if is_scipy_sparse(kept[0]):
        from scipy import sparse

        return sparse.vstack(kept)
    return torch.cat(kept) if isinstance(kept[0], Tensor) else np.concatenate(kept)
