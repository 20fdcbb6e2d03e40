"""Notices when a model has changed in more than the values of its tensors."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import internals, native

_COMPARABLE = (dict, bool, type(None), int, float, str, tuple, set, nn.Module)
_FLAGS = operator.attrgetter("requires_grad", *internals.TENSOR_HOOKS)


class _Same:
    """Equals one object alone. A tensor's or an array's own `==` would compare elements."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return self.value is other


def _comparable(value: Any) -> Any:
    """Python compares simple values, and an object with itself, without calling `_Same`."""
    return value if isinstance(value, _COMPARABLE) else _Same(value)


def _settings(on_gpu: bool) -> tuple[Any, ...]:
    cudnn: Any = torch.backends.cudnn
    return (
        native.any_autocast(),
        internals.any_global_hook(),
        internals.dispatch_modes(),
        torch.is_anomaly_enabled(),
        on_gpu and (native.allows_tf32(), cudnn.conv.fp32_precision, cudnn.deterministic),
    )


class Guards:
    """All that a recorded or captured step takes to be fixed. Checking takes microseconds.

    Args:
        modules, tensors: all the model's modules, and its parameters and buffers.
        names: other variables that the model's Python reads, each in its namespace.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        tensors: Sequence[Tensor],
        names: Sequence[tuple[Mapping[str, Any], str]],
    ) -> None:
        tensors = tuple(t for t in tensors if native.is_plain(t))
        self._modules, self._names = modules, names
        tables = [table for module in self._modules for table in internals.tables_of(module)]
        hooks = [getattr(t, name) for t in tensors for name in internals.TENSOR_HOOKS]
        tables += [table for table in hooks if table is not None]
        self._empty, self._tables = [t for t in tables if not t], [t for t in tables if t]
        self._copies = [{k: _comparable(v) for k, v in table.items()} for table in self._tables]
        # The aliases keep the memory, so that a tensor that has moved cannot get its address again.
        self._tensors, self._aliases = tensors, [t.detach() for t in tensors]
        self._on_gpu = any(map(native.is_gpu, tensors))
        self._values = self._read()

    def hold(self) -> bool:
        try:
            return (
                self._copies == self._tables
                and not any(self._empty)
                and self._values == self._read()
            )
        except (RuntimeError, ValueError):  # a tensor or an array has taken a number's place
            return False

    def _read(self) -> tuple[Any, ...]:
        return (
            list(map(Tensor.data_ptr, self._tensors)),
            native.signature(self._tensors),
            list(map(_FLAGS, self._tensors)),
            list(map(type, self._modules)),
            [space.get(name) for space, name in self._names],
            _settings(self._on_gpu),
        )
