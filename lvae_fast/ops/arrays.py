"""Arrays, data frames and lists as tensors."""

import sys
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

_TEXT = ". A model made by for_data takes text and categories; any other needs numbers for them"


def is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance` for a class of a package that is optional, or slow to import."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_frame(value: Any) -> bool:
    return is_instance(value, "pandas", "DataFrame")


def is_series(value: Any) -> bool:
    return is_instance(value, "pandas", "Series")


def is_missing(array: np.ndarray) -> np.ndarray:
    """Where the array holds None, NaN, NaT or `pandas.NA`."""
    if pandas := sys.modules.get("pandas"):
        return pandas.isna(array)
    return (array != array) | np.equal(array.astype(object), np.array(None))


def _from_frame(name: str, frame: Any) -> np.ndarray:
    """In a dtype that depends on the columns' dtypes alone, and never through Python objects."""
    dtypes = set(frame.dtypes)
    if dtypes and all(isinstance(d, np.dtype) and d.kind in "biufc" for d in dtypes):
        return frame.to_numpy(np.result_type(*dtypes))
    array = np.empty(frame.shape, order="F")
    for position, (label, column) in enumerate(frame.items()):
        try:
            if column.dtype.kind in "cmM":
                raise TypeError
            array[:, position] = column.to_numpy(np.float64, na_value=np.nan)
        except (TypeError, ValueError):
            where = "" if label is None else f" in column {label!r}"
            raise TypeError(f"{name} must hold numbers, not {column.dtype}{where}{_TEXT}") from None
    return array


def from_array(name: str, value: Any) -> Tensor:
    """It shares the array's memory if torch can. Missing values of any kind become NaN."""
    if value is None:
        raise TypeError(f"{name} is required")
    if is_frame(value):
        value = _from_frame(name, value)
    elif is_series(value) and not (isinstance(value.dtype, np.dtype) and value.dtype != object):
        value = _from_frame(name, value.to_frame(value.name))[:, 0]
    elif hasattr(value, "toarray"):  # SciPy's sparse matrices
        value = value.toarray()
    elif isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(np.float64), np.nan)
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = np.where(is_missing(array), np.nan, array).astype(np.float64)
        elif array.dtype == np.longdouble:
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        if "string" in str(error):
            raise TypeError(f"{name} must hold numbers ({error}){_TEXT}") from None
        raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{name} must hold numbers, not {array.dtype}{_TEXT}")
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or not (array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():  # we never write to data
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)
