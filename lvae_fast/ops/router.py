"""Decides how each call of an op runs.

| the call is                                          | it runs as                           |
| ---------------------------------------------------- | ------------------------------------ |
| on another device: meta, MPS, ROCm and so on         | the reference                        |
| in a step that is being recorded                     | a launch in the recording's list     |
| under `torch.func`, forward-mode AD or `jit.trace`   | the reference                        |
| being exported to ONNX                               | the reference                        |
| compiled for the CPU, and too small to repay a call  | the reference                        |
| compiled, exported or under a dispatch mode          | the op registered as `lvae_fast::*`  |
| on plain tensors, on the CPU or a CUDA device        | the op's `KernelFunction`            |
| on tensor subclasses or empty tensors                | the reference                        |

A backward pass that is itself differentiated or batched uses the reference as well.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting
from torch.jit import is_tracing as is_jit_tracing

from . import library, native
from .function import CallPlan, KernelFunction
from .internals import constant_when_traced, dispatch_modes, in_forward_ad, in_transform
from .native import signature
from .op import Call, Floats, Ints, Op, Tensors
from .plans import remember
from .recording import is_recording, record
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
    """The op's outputs, by the first way in the table above that applies."""
    is_compiled = is_compiling()
    is_recorded = not is_compiled and is_recording()
    is_traced = is_compiled or is_recorded or dispatch_modes()
    is_transformed = in_transform() or in_forward_ad()
    key = None
    if not (is_traced or is_transformed or is_jit_tracing()):
        key = signature(tensors), ints, floats, is_grad_enabled()
        if plan := op.plans.get(key):  # a call like an earlier one has passed the checks
            return plan.run(tensors)

    call, first = Call(tensors, ints, floats), tensors[0]
    args = op.named(call)
    op.check(args)
    _check_devices(op, tensors)
    if first.ndim > MAX_AXES or not (first.is_cpu or native.is_gpu(first)):
        return op.reference(args)
    save = is_grad_enabled() and any([t is not None and t.requires_grad for t in tensors])
    if is_recorded:
        return record(op, call, save) if op.can_record(args) else op.reference(args)
    is_plain = key is not None and key[0] is not None
    if (
        is_transformed
        or (is_exporting() and torch.onnx.is_in_onnx_export())
        or not (is_traced or is_plain)
        or not op.has_kernel(args)
        or (is_dynamo_compiling() and _compiler_is_faster(op, args, first))
    ):
        return op.reference(args)
    if is_traced:
        return library.call(op.name, call, save)
    return remember(op.plans, key, CallPlan(op, call, save)).run(tensors)


def _compiler_is_faster(op: Op, args: Any, like: Tensor) -> bool:
    """Where dynamic sizes leave it open, the kernel runs: at worst it loses the cost of a call."""
    saved = None if native.is_gpu(like) or is_for_export() else op.nanoseconds_saved(args)
    return saved is not None and holds_at_every_size(saved < CALL_COST)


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


def register(kind: type[Op], function: type[KernelFunction] = KernelFunction) -> Op:
    """Makes the op, with the Function for its eager calls, and defines its `torch.library` ops."""
    op = kind()
    op.function, op.plans = function, {}
    library.define(op)
    return op
