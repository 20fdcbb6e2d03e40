from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from . import checks
from .op import Call, Launch, Op
from .router import register, route
from .sizes import is_known


class _Arguments(NamedTuple):
    x: Tensor
    shift: Tensor
    scale: Tensor
    reach: Tensor
    mask: Any


class Standardize(Op[_Arguments]):
    """It has no backward kernel, because data seldom needs a gradient."""

    name = "standardize"
    tensor_names = _Arguments._fields

    def named(self, call: Call) -> _Arguments:
        return _Arguments(*call.tensors)

    def check(self, args: _Arguments) -> None:
        rows, features = args.x.shape
        for name in ("shift", "scale", "reach"):
            checks.shape(name, getattr(args, name), (features,), "one for each feature")
        if args.mask is not None:
            checks.shape("mask", args.mask, (rows, features), "that of x")

    def can_record(self, args: _Arguments) -> bool:
        is_constant = not any(t is not None and t.requires_grad for t in args)
        return is_constant and args.x.dtype is args.shift.dtype in (torch.float32, torch.float64)

    def has_kernel(self, args: _Arguments) -> bool:
        return self.can_record(args) and is_known(args[0].numel() > 0)

    def nanoseconds_saved(self, args: _Arguments) -> int | None:
        return 2 * args.x.numel()

    def reference(self, args: _Arguments) -> Sequence[Tensor]:
        return reference.standardize(*args)

    def forward(self, args: _Arguments, save: bool) -> Launch:
        x = args.x
        results = dict(out=x.new_empty(x.shape), log_jacobian=x.new_empty(x.shape[0]))
        return Launch("standardize", dict(args._asdict(), **results), (*results.values(), None))


_OP = register(Standardize)


def standardize(
    x: Tensor, shift: Tensor, scale: Tensor, reach: Tensor, mask: Tensor | None = None
) -> Sequence[Tensor]:
    """Standard scores of `x [B, F]` whose far tails grow only logarithmically.

        score = (x - shift) / scale
        out   = score, or beyond the reach sign(score) * (reach + log(1 + |score| - reach))

    Returns:
        `out` in the dtype of `shift [F]`, with 0 where `mask` is False; and `[B]`, the sum of
        log(dx / d out) over each row's observed features.
    """
    return route(_OP, (x, shift, scale, reach, mask), (), ())
