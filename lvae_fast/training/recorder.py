"""Records everything that autograd does in a step as a list of native calls.

Our own ops record their kernels. The small torch ops between them become generic kernels, and any
other op raises `Unrecordable`. Nothing runs while recording, so giving up costs nothing.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ops.internals import DispatchMode
from ..ops.op import Launch
from ..ops.program import Unrecordable

# Each op as a member of Function in csrc/kernels.h, and its operands.
_POINTWISE: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda a, b, alpha=1: ("add", a, b, alpha),
    "sub": lambda a, b, alpha=1: ("add", a, b, -alpha),
    "rsub": lambda a, b, alpha=1: ("add", b, a, -alpha),
    "neg": lambda a: ("mul", a, -1),
    "mul": lambda a, b: ("mul", a, b),
    "logical_and": lambda a, b: ("mul", a, b),
    "div": lambda a, b: ("div", a, b),
    "exp": lambda a: ("exp", a),
    "log": lambda a: ("log", a),
    "sqrt": lambda a: ("sqrt", a),
    "clamp": lambda a, min=None, max=None: (
        "clamp",
        a,
        -math.inf if min is None else min,
        math.inf if max is None else max,
    ),
    "where": lambda test, a, b: ("where", test, a, b),
    "ge": lambda a, b: ("ge", a, b),
    "le": lambda a, b: ("ge", b, a),
    "gt": lambda a, b: ("gt", a, b),
    "lt": lambda a, b: ("gt", b, a),
    "eq": lambda a, b: ("eq", a, b),
    "clone": lambda a, **_: ("copy", a),
    "_to_copy": lambda a, **_: ("copy", a),
}
_PREDICATES = {"ge", "le", "gt", "lt", "eq", "logical_and"}
_COPIES = {"clone", "_to_copy"}
# Results that are the same at every step, or that share their argument's memory.
_CONSTANT = {
    "empty",
    "new_empty",
    "zeros",
    "new_zeros",
    "new_full",
    "ones_like",
    "zeros_like",
    "eye",
    "scalar_tensor",
    "_unsafe_view",
}


def _empty_result(name: str, operands: list[Any]) -> Tensor | None:
    """A pointwise op's result, made without the launch that running the op takes on a GPU.

    It is None where torch must decide: for a copy, whose options set its dtype and layout, and
    for values that are not all float32 or all float64.
    """
    tensors = [x for x in operands if isinstance(x, Tensor)]
    dtypes = {t.dtype for t in (tensors[1:] if name == "where" else tensors)}
    if name in _COPIES or dtypes not in ({torch.float32}, {torch.float64}):
        return None
    shape = np.broadcast_shapes(*(t.shape for t in tensors))
    dtype = torch.bool if name in _PREDICATES else dtypes.pop()
    return tensors[0].new_empty(shape, dtype=dtype)


class Recorder(DispatchMode):
    """Adds torch's own ops to the list of launches that `ops.recording.recording` gave."""

    def __init__(self, launches: list[Launch]) -> None:
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.is_view or name in _CONSTANT:
            return func(*args, **kwargs)
        if name == "copy_":
            return self._pointwise(args[0], "copy", args[1])
        if name == "logical_and_":
            return self._pointwise(args[0], "mul", *args)
        if name in _POINTWISE:
            function, *operands = _POINTWISE[name](*args, **kwargs)
            out = _empty_result(name, operands)
            return self._pointwise(
                func(*args, **kwargs) if out is None else out, function, *operands
            )
        if not hasattr(self, f"_{name}"):  # each further op has a method of its name, below
            raise Unrecordable(str(func))
        # On values that mean nothing yet, this only makes a result of the right shape and dtype.
        out = func(*args, **kwargs)
        getattr(self, f"_{name}")(out, *args, **kwargs)
        return out

    def _pointwise(self, out: Tensor, function: str, a: Any, b: Any = 0, c: Any = 0) -> Tensor:
        constants = [0.0 if isinstance(x, Tensor) else float(x) for x in (a, b, c)]
        a, b, c = (x if isinstance(x, Tensor) else None for x in (a, b, c))
        fields = dict(function=function, a=a, b=b, c=c, constants=constants, out=out)
        self.launches.append(Launch("pointwise", fields))
        return out

    def _log1p(self, out: Tensor, x: Tensor) -> None:
        self._pointwise(out, "log", self._pointwise(out, "add", x, 1, 1))

    def _cat(self, out: Tensor, parts: list[Tensor], dim: int = 0) -> None:
        for part, place in zip(
            parts, out.split([part.shape[dim] for part in parts], dim), strict=True
        ):
            self._pointwise(place, "copy", part)

    def _slice_backward(self, out: Tensor, grad: Tensor, sizes: Any, *where: int) -> None:
        self._pointwise(torch.ops.aten.slice(out, *where), "copy", grad)  # the rest stays zero

    def _sum(self, out: Tensor, x: Tensor, dim: Any = None, keepdim: bool = False) -> None:
        if out.dtype not in (torch.float32, torch.float64) or not out.is_contiguous():
            raise Unrecordable(f"a sum of {x.dtype}")
        # The kernel sums adjacent axes: the last run of them now, and any others after it.
        axes = sorted(d % x.ndim for d in dim or range(x.ndim)) or [0]
        start = end = axes[-1] + 1
        while start - 1 in axes:
            start -= 1
        rest = [axis for axis in axes if axis < start]
        part = out.new_empty(x.shape[:start] + x.shape[end:]) if rest else out
        summed, inner = x.shape[start:end].numel(), x.shape[end:].numel()
        self.launches.append(Launch("sum", dict(x=x, summed=summed, inner=inner, out=part)))
        if rest:
            self._sum(out, part, rest)
