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


def is_recording() -> bool:
    return _LAUNCHES.get() is not None


@contextlib.contextmanager
def recording() -> Iterator[list[Launch]]:
    """Gives the list of launches. Inside, the router calls `record` for every op."""
    launches: list[Launch] = []
    token = _LAUNCHES.set(launches)
    try:
        yield launches
    finally:
        _LAUNCHES.reset(token)


def record(op: Op, call: Call, save: bool) -> Sequence[Tensor]:
    """The op's outputs, without values. With `save`, autograd will record its backward pass too."""
    if save:
        return RecordedFunction.apply(op, call, *call.tensors)
    return _add(lambda: op.forward(op.named(call), save=False))[:-1]


class RecordedFunction(torch.autograd.Function):
    """As `KernelFunction`, but each pass only lists its launch. Both must run in one thread."""

    @staticmethod
    def forward(ctx: Any, op: Op, call: Call, *tensors: Any) -> tuple[Tensor, ...]:
        """`tensors` are the call's, which autograd finds only among the arguments themselves."""
        *outputs, saved = _add(lambda: op.forward(op.named(call), save=True))
        ctx.op, ctx.call, ctx.saved = op, call, saved
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        needs = ctx.needs_input_grad[2:]
        if all(grad is None for grad in grads):
            return (None,) * (2 + len(needs))
        return None, None, *_add(lambda: backward_launch(ctx.op, ctx.call, ctx.saved, grads, needs))


def _add(make_launch: Callable[[], Launch]) -> Tensors:
    """Adds a launch to the recording, and returns its results."""
    launches = _LAUNCHES.get()
    assert launches is not None
    with outside_modes():  # making a launch only allocates, which the recorder need not see
        launches.append(make_launch())
    return launches[-1].results
