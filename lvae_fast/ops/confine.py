from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from ..reference.common import precision
from . import checks
from .function import KernelFunction
from .op import Call, Launch, Op, Tensors
from .router import register, route
from .sizes import is_known


class _Arguments(NamedTuple):
    z: Tensor
    logvar: Tensor
    beta: Any
    reach: float
    sharpness: float
    most: float


class Confine(Op[_Arguments]):
    name = "confine"
    tensor_names = _Arguments._fields

    def named(self, call: Call) -> _Arguments:
        values: Any = (*call.tensors, *call.floats)
        return _Arguments(*values)

    def check(self, args: _Arguments) -> None:
        rows, _ = args.z.shape
        checks.shape("logvar", args.logvar, (rows, args.logvar.shape[-1]), "z's rows")
        if args.beta is not None:
            checks.shape("beta", args.beta, (), "a scalar")

    def can_record(self, args: _Arguments) -> bool:
        return args.z.dtype in (torch.float32, torch.float64) and args.logvar.shape[1] > 0

    def has_kernel(self, args: _Arguments) -> bool:
        return self.can_record(args) and is_known(args[0].numel() > 0)

    def nanoseconds_saved(self, args: _Arguments) -> int | None:
        return 0

    def reference(self, args: _Arguments) -> Sequence[Tensor]:
        return reference.confine(*args)

    def forward(self, args: _Arguments, save: bool) -> Launch:
        z = args.z
        results = dict(
            near=z.new_empty(z.shape), penalty=z.new_empty(()), weight=z.new_empty(z.shape[0], 1)
        )
        return Launch("confine_forward", dict(args._asdict(), **results), (*results.values(), None))

    def backward(
        self, args: _Arguments, saved: Tensor | None, grads: Tensors, needs: Any
    ) -> Launch:
        (grad_near, grad_penalty, _), grad_z = grads, args.z.new_empty(args.z.shape)
        fields = dict(z=args.z, reach=args.reach, grad_near=grad_near, grad_penalty=grad_penalty)
        return Launch("confine_backward", dict(fields, grad_z=grad_z), (grad_z, None, None))


class ConfineFunction(KernelFunction):
    """Runs the kernels that `forward` and `backward` of `Confine` name."""


_OP = register(Confine, ConfineFunction)


def confine(
    z: Tensor, logvar: Tensor, beta: float | Tensor, reach: float, sharpness: float, most: float
) -> Sequence[Tensor]:
    """What `GuidedVAE` computes from z `[B, D]` and `logvar [B, any]` for its guidance.

    Returns:
        near: z, clamped to ±`reach`.
        penalty: the batch's mean of |z - near|².
        weight: `[B, 1]`, sqrt(sharpness * beta * sum(exp(-logvar) - 1)), kept from 1 to `most`.
            It has no gradient.
    """
    # As an option, every new value of beta would need a new plan.
    factor: Tensor | None
    if isinstance(beta, Tensor):
        factor = beta.detach().to(z.device).reshape(())
    else:
        factor = None if beta == 1 else z.new_full((), beta, dtype=precision(z))
    near, penalty, weight = route(_OP, (z, logvar.detach(), factor), (), (reach, sharpness, most))
    return near, penalty, weight.detach()
