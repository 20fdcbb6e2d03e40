"""Column names and labels as JSON, from which they come back equal."""

import datetime
import decimal
from typing import Any

import numpy as np

from ..ops.arrays import is_instance


def to_json(value: Any) -> Any:
    """Raises TypeError for a value of a class that JSON cannot bring back."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return {type(value).__name__: [int(value.astype(np.int64)), str(value.dtype)]}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, tuple):
        return [to_json(part) for part in value]
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, decimal.Decimal):
        return {"decimal": str(value)}
    if is_instance(value, "pandas", "Interval"):
        return {"Interval": to_json((value.left, value.right, value.closed))}
    if is_instance(value, "pandas", "Period"):
        return {"Period": [str(value), value.freqstr]}
    for kind in ("Timestamp", "Timedelta"):
        if is_instance(value, "pandas", kind):
            return {kind: [value.isoformat()]}
    for standard in (datetime.datetime, datetime.date, datetime.time):
        if isinstance(value, standard):
            return {standard.__name__: value.isoformat()}
    raise TypeError(f"{value!r}, of class {type(value).__name__}, cannot be saved with a model")


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(from_json, value))
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind in ("datetime64", "timedelta64"):
        return np.int64(content[0]).astype(content[1])
    if kind in ("datetime", "date", "time"):
        return getattr(datetime, kind).fromisoformat(content)
    if kind in ("Interval", "Period", "Timestamp", "Timedelta"):
        import pandas

        return getattr(pandas, kind)(*from_json(content))
    return bytes.fromhex(content) if kind == "bytes" else decimal.Decimal(content)
