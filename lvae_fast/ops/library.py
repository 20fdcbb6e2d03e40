"""The ops as `torch.ops.lvae_fast.*`, which is how compiled and exported graphs hold them.

Optional tensors travel as a list of those that are given, and a flag for each place: torch does
not differentiate through a list that has a None in it. A result that is None has the shape `(0,)`.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import native
from .internals import dispatch_modes, in_transform
from .op import Call, Launch, Op, Tensors, backward_launch, reference_backward, scatter
from .plans import planned, remember

_LIBRARY = torch.library.Library("lvae_fast", "DEF")
# Each registered op's launch, as a function of its arguments. Tests inspect launches with it.
REGISTERED: dict[Any, Callable[..., Launch]] = {}


def _packed(tensors: Tensors) -> tuple[list[Tensor], list[bool]]:
    return [t for t in tensors if t is not None], [t is not None for t in tensors]


def _optional(tensor: Tensor) -> Tensor | None:
    return None if tensor.shape == (0,) else tensor


def call(name: str, call: Call, save: bool) -> list[Tensor]:
    op = getattr(torch.ops.lvae_fast, name)
    return op(*_packed(call.tensors), list(call.ints), list(call.floats), [save])[:-1]


def _define(name: str, launch_for: Callable[[Call, list[bool]], Launch]) -> tuple[Any, Any]:
    """Returns the op, and its kernel for plain tensors, which also takes their signature."""
    plans: dict[Any, Any] = {}

    def launch(tensors: Tensors, given: list[bool], ints: Any, floats: Any, flags: Any) -> Launch:
        found = launch_for(Call(scatter(tensors, given), tuple(ints), tuple(floats)), flags)
        results = [tensors[0].new_empty(0) if t is None else t for t in found.results]
        return found._replace(results=results)

    def run_plain(signature: bytes, tensors: Tensors, options: tuple[list[Any], ...]) -> Tensors:
        given, ints, floats, flags = options
        key = signature, tuple(given), tuple(ints), tuple(floats), tuple(flags)
        plan = plans.get(key) or remember(
            plans, key, planned(lambda t: launch(t, *options), tensors)
        )
        return native.call(tensors[0], plan, tensors)

    def run(tensors: Tensors, *options: list[Any]) -> Tensors:
        tensors = tuple(tensors)
        if signature := native.signature(tensors):
            return run_plain(signature, tensors, options)
        return native.call(tensors[0], launch(tensors, *options))

    _LIBRARY.define(
        f"{name}(Tensor[] tensors, bool[] given, int[] ints, float[] floats, bool[] flags) "
        "-> Tensor[]"
    )
    for device in ("CPU", "CUDA"):
        _LIBRARY.impl(name, run, device)
    torch.library.register_fake(f"lvae_fast::{name}", lambda *a: launch(*a).results, lib=_LIBRARY)
    overload = getattr(torch.ops.lvae_fast, name).default
    REGISTERED[overload] = launch
    return overload, run_plain


def _skip_autograd(overload: Any, run_plain: Callable[..., Tensors], key: str) -> None:
    """A compiled graph calls the op with gradients off, and torch's Python layer for autograd
    would take longer than a small kernel."""
    general = torch.library.get_kernel(overload, key)

    def kernel(keys: Any, tensors: Tensors, *options: Any) -> Tensors:
        if not (torch.is_grad_enabled() or dispatch_modes() or in_transform()):
            values = tuple(tensors)
            if signature := native.signature(values):
                return run_plain(signature, values, options)
        return general.call_boxed(keys, tensors, *options)

    _LIBRARY.impl(overload, kernel, key, with_keyset=True)


def define(op: Op) -> None:
    """The forward op's flag is whether to save, and its last result is what it saved.

    The backward op takes the tensors, what was saved and the incoming gradients. Its flags are the
    needs, and it returns those gradients alone.
    """

    def backward(call: Call, needs: list[bool]) -> Launch:
        tensors, (saved, *grads) = call.tensors[: len(needs)], call.tensors[len(needs) :]
        found = backward_launch(op, call._replace(tensors=tensors), saved, grads, needs)
        return found._replace(results=list(itertools.compress(found.results, needs)))

    def setup(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        ctx.options = inputs[1:]
        ctx.save_for_backward(output[-1], *inputs[0])
        ctx.mark_non_differentiable(output[-1])
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, grads: list[Any]) -> tuple[Any, ...]:
        (saved, *tensors), grads = ctx.saved_tensors, grads[:-1]
        given, ints, floats, (has_saved,) = ctx.options
        call = Call(scatter(tensors, given), tuple(ints), tuple(floats))
        needs = [bool(need) for need in scatter(ctx.needs_input_grad[0], given)]
        # A graph that was traced without gradients has saved nothing.
        if torch.is_grad_enabled() or not has_saved or all(grad is None for grad in grads):
            found = reference_backward(op, call, grads, needs)
        else:
            values = _packed([*call.tensors, _optional(saved), *grads])
            found = scatter(
                [_optional(g) for g in backward_op(*values, ints, floats, needs)], needs
            )
        # torch reads an empty list of options as an empty list of tensors.
        others: tuple[Any, ...] = None, None if ints else [], None if floats else [], None
        return list(itertools.compress(found, given)), *others

    forward_op, run_plain = _define(
        op.name, lambda call, flags: op.forward(op.named(call), flags[0])
    )
    backward_op, _ = _define(f"{op.name}_backward", backward)
    torch.library.register_autograd(forward_op, differentiate, setup_context=setup, lib=_LIBRARY)
    for key in ("AutogradCPU", "AutogradCUDA"):
        _skip_autograd(forward_op, run_plain, key)
