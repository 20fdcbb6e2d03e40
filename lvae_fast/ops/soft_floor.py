from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import checks
from .function import KernelFunction
from .op import Call, Launch, Op, Tensors
from .router import register, route
from .sizes import is_known


class _Arguments(NamedTuple):
    x: Tensor
    floor: Tensor


class SoftFloor(Op[_Arguments]):
    """One launch each way, where autograd's own backward pass takes four."""

    name = "soft_floor"
    tensor_names = _Arguments._fields

    def named(self, call: Call) -> _Arguments:
        return _Arguments(*call.tensors)

    def check(self, args: _Arguments) -> None:
        checks.shape("floor", args.floor, args.x.shape, "that of x")

    def can_record(self, args: _Arguments) -> bool:
        return not args.floor.requires_grad and args.x.dtype in (torch.float32, torch.float64)

    def has_kernel(self, args: _Arguments) -> bool:
        return self.can_record(args) and is_known(args[0].numel() > 0)

    def nanoseconds_saved(self, args: _Arguments) -> int | None:
        return 0

    def reference(self, args: _Arguments) -> Sequence[Tensor]:
        return (torch.logaddexp(args.x, args.floor),)

    def forward(self, args: _Arguments, save: bool) -> Launch:
        out = args.x.new_empty(args.x.shape)
        return Launch("soft_floor", dict(args._asdict(), grad_out=None, out=out), (out, None))

    def backward(
        self, args: _Arguments, saved: Tensor | None, grads: Tensors, needs: Any
    ) -> Launch:
        (grad_out,), out = grads, args.x.new_empty(args.x.shape)
        return Launch("soft_floor", dict(args._asdict(), grad_out=grad_out, out=out), (out, None))


class SoftFloorFunction(KernelFunction):
    """Runs the kernels that `forward` and `backward` of `SoftFloor` name."""


_OP = register(SoftFloor, SoftFloorFunction)


def soft_floor(x: Tensor, floor: Tensor) -> Tensor:
    """`log(exp(x) + exp(floor))`: near the greater of the two, but always with a gradient."""
    return route(_OP, (x, floor), (), ())[0]
