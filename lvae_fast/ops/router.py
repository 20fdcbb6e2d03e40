"""Decides how each call of an op runs.

| the call is                                          | it runs as                           |
| ---------------------------------------------------- | ------------------------------------ |
| under `torch.func`, forward-mode AD or `jit.trace`   | the reference                        |
| being exported to ONNX                               | the reference                        |
| in a step that is being recorded                     | a launch in the recording's list     |
| compiled for the CPU, and too small to repay a call  | the reference                        |
| compiled, exported or under a dispatch mode          | the op registered as `lvae_fast::*`  |
| on plain tensors, on the CPU or a CUDA device        | an `autograd.Function` on the kernel |
| anything else: subclasses, meta, MPS, empty tensors  | the reference                        |

A backward pass that is itself differentiated or batched uses the reference as well.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting

from . import library, native
from .internals import (
    autograd_function,
    constant_when_traced,
    current_dispatch_mode,
    dispatch_modes,
    in_forward_ad,
    in_transform,
    is_jit_tracing,
)
from .native import signature
from .op import Call, Floats, Ints, Launch, Op, Tensors, backward_launch, reference_backward
from .plans import planned, remember
from .recording import Recording, record
from .sizes import holds_at_every_size

MAX_AXES = 7  # the kernels' limit, less one for samples
# The nanoseconds that a registered op and its backward op add to a compiled graph.
CALL_COST = 60_000
_PLAIN = (Tensor, nn.Parameter)


def can_read(tensor: Tensor) -> bool:
    """Whether Python may look at the values without breaking a trace or waiting for a device."""
    return (
        not is_compiling()
        and type(tensor) in _PLAIN
        and tensor.is_cpu
        and not (in_transform() or dispatch_modes() or is_jit_tracing())
    )


def route(op: Op, tensors: tuple[Any, ...], ints: Ints, floats: Floats) -> Sequence[Tensor]:
    traced = is_compiling() or dispatch_modes()
    transformed = in_transform() or in_forward_ad()
    key = None
    if not (traced or transformed or is_jit_tracing()):
        key = signature(tensors), ints, floats, is_grad_enabled()
        if known := op.known.get(key):
            return known.run(tensors)
    call = Call(tensors, ints, floats)
    args = op.named(call)
    op.check(args)
    _check_devices(op, tensors)
    plain = key is not None and key[0] is not None
    recording = not is_compiling() and isinstance(current_dispatch_mode(), Recording)
    if (
        transformed
        or (is_exporting() and torch.onnx.is_in_onnx_export())
        or not (traced or plain)
        or tensors[0].ndim > MAX_AXES
        or not (tensors[0].is_cpu or tensors[0].is_cuda)
        or not (op.can_record(args) if recording else op.has_kernel(args))
        or (is_dynamo_compiling() and _compiler_is_faster(op, args, tensors[0]))
    ):
        return op.reference(args)
    save = is_grad_enabled() and any([t is not None and t.requires_grad for t in tensors])
    if recording:
        return record(op, call, save)
    if traced:
        return library.call(op.name, call, save)
    return remember(op.known, key, _Known(op, call, save)).run(tensors)


def _compiler_is_faster(op: Op, args: Any, like: Tensor) -> bool:
    """Where dynamic sizes leave it open, the kernel runs: at worst it loses the cost of a call."""
    saving = None if native.is_gpu(like) or is_for_export() else op.saving(args)
    return saving is not None and holds_at_every_size(saving < CALL_COST)


@constant_when_traced
def is_for_export() -> bool:
    """Called for real, because in some versions of torch a traced `is_exporting` is always true."""
    return is_exporting()


def _check_devices(op: Op, tensors: Tensors) -> None:
    for i, t in enumerate(tensors):
        if t is not None and t.device != tensors[0].device:
            name = op.tensor_names[min(i, len(op.tensor_names) - 1)]
            raise ValueError(
                f"{name} is on {t.device}, but {op.tensor_names[0]} is on {tensors[0].device}"
            )


def _forms(tensors: Tensors) -> list[Any]:
    return [t if t is None else (t.shape, t.dtype) for t in tensors]


class _Known:
    """The plans for eager calls of one signature and one set of options. It holds no tensor."""

    def __init__(self, op: Op, call: Call, save: bool) -> None:
        self.op, self.options, self.save = op, call[1:], save
        self.needs = [t is not None and t.requires_grad for t in call.tensors]
        self.forward = planned(self.launch_forward, call.tensors)
        self.backward: dict[bytes, Any] = {}

    def run(self, tensors: tuple[Any, ...]) -> Sequence[Tensor]:
        if self.save:
            return self.op.apply(self, *tensors)
        return native.call(tensors[0], self.forward, tensors)[:-1]

    def split(self, values: Tensors) -> tuple[Call, Tensor | None, Tensors]:
        """The backward pass's tensors as the call, what it saved, and the incoming gradients."""
        n = len(self.needs)
        return Call(values[:n], *self.options), values[n], values[n + 1 :]

    def launch_forward(self, tensors: Tensors) -> Launch:
        launch = self.op.forward(self.op.named(Call(tensors, *self.options)), self.save)
        self.forms = _forms([*tensors, launch.results[-1]])
        return launch

    def launch_backward(self, values: Tensors) -> Launch:
        launch = backward_launch(self.op, *self.split(values), self.needs)
        return launch._replace(results=(None, *launch.results))


def _forward(ctx: Any, known: _Known, *tensors: Any) -> tuple[Tensor, ...]:
    ctx.known = known
    results = native.call(tensors[0], known.forward, tensors)
    ctx.save_for_backward(*tensors, results[-1])
    ctx.set_materialize_grads(False)
    return results[:-1]


def _backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
    known, values = ctx.known, ctx.saved_tensors + grads
    key = None if is_grad_enabled() or dispatch_modes() or in_transform() else signature(values)
    plan = known.backward.get(key)
    if plan is None:
        if all(grad is None for grad in grads):
            return (None,) * (1 + len(known.needs))
        # A hook on saved tensors may hand back something else than the kernel left.
        if key is None or _forms(values[: -len(grads)]) != known.forms:
            return None, *reference_backward(known.op, known.split(values)[0], grads, known.needs)
        plan = remember(known.backward, key, planned(known.launch_backward, values))
    return native.call(values[0], plan, values)


def register(kind: type[Op]) -> Op:
    """Makes the op's autograd Function and its `torch.library` ops."""
    op = kind()
    op.known, op.apply = {}, autograd_function(kind.__name__, _forward, _backward)
    library.define(op)
    return op
