"""Our ops while a step is being recorded: they list their launches, and run nothing."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from .internals import outside_modes
from .op import Call, Launch, Op, Tensors, backward_launch

_LAUNCHES: ContextVar[list[Launch] | None] = ContextVar("launches", default=None)
# The list that ops add to, or None if nothing is being recorded.
recorded_launches = _LAUNCHES.get


@contextlib.contextmanager
def recording() -> Iterator[list[Launch]]:
    """Inside, the router calls `record`, and takes kernels that only a step program has."""
    launches: list[Launch] = []
    token = _LAUNCHES.set(launches)
    try:
        yield launches
    finally:
        _LAUNCHES.reset(token)


def record(launches: list[Launch], op: Op, call: Call, save: bool) -> Sequence[Tensor]:
    """The op's outputs, without values. With `save`, autograd will record its backward pass too."""
    if save:
        return RecordedFunction.apply(launches, op, call, *call.tensors)
    return _add(launches, lambda: op.forward(op.named(call), save=False))[:-1]


class RecordedFunction(torch.autograd.Function):
    """As `KernelFunction`, but each pass only adds its launch to the list."""

    @staticmethod
    def forward(
        ctx: Any, launches: list[Launch], op: Op, call: Call, *tensors: Any
    ) -> tuple[Tensor, ...]:
        """`tensors` are the call's, which autograd finds only among the arguments themselves."""
        *outputs, saved = _add(launches, lambda: op.forward(op.named(call), save=True))
        ctx.launches, ctx.op, ctx.call, ctx.saved = launches, op, call, saved
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        needs = ctx.needs_input_grad[3:]
        if all(grad is None for grad in grads):
            return (None,) * (3 + len(needs))
        found = _add(
            ctx.launches, lambda: backward_launch(ctx.op, ctx.call, ctx.saved, grads, needs)
        )
        return None, None, None, *found


def _add(launches: list[Launch], make_launch: Callable[[], Launch]) -> Tensors:
    """Returns the new launch's results."""
    with outside_modes():  # making a launch only allocates, which the recorder need not see
        launches.append(make_launch())
    return launches[-1].results
