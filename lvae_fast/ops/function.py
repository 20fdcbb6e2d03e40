"""The autograd Function through which eager calls reach the kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from . import native
from .internals import dispatch_modes, in_transform
from .native import signature
from .op import Call, Launch, Op, Tensors, backward_launch, reference_backward
from .plans import planned, remember


class KernelFunction(torch.autograd.Function):
    """Runs the kernels that an op's `forward` and `backward` methods name.

    Each op's file has a subclass, which gives the op's autograd node its name.
    """

    @staticmethod
    def forward(ctx: Any, plan: "CallPlan", *tensors: Any) -> tuple[Tensor, ...]:
        *outputs, saved = native.call(tensors[0], plan.forward, tensors)
        ctx.plan = plan
        ctx.save_for_backward(*tensors, saved)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        plan, saved = ctx.plan, ctx.saved_tensors
        values = saved + grads
        # A pass that is itself differentiated, traced or batched has no key, and no kernel.
        key = None if is_grad_enabled() or dispatch_modes() or in_transform() else signature(values)
        backward = plan.backward.get(key)
        if backward is None:
            if all(grad is None for grad in grads):
                return (None,) * (1 + len(plan.needs))
            # A hook on saved tensors may hand back something else than the kernel left.
            if key is None or _shapes_and_dtypes(saved) != plan.saved_as:
                return None, *reference_backward(plan.op, plan.split(values)[0], grads, plan.needs)
            backward = remember(plan.backward, key, planned(plan.backward_launch, values))
        return native.call(values[0], backward, values)


class CallPlan:
    """Repeats an op's eager calls of one signature and one set of options. It holds no tensor.

    Attributes:
        needs: for each of the call's tensors, whether it needs a gradient.
        forward: the forward kernel's call, as `plans.planned` gives it.
        backward: the same for the backward kernel, by the signature of its tensors.
    """

    def __init__(self, op: Op, call: Call, is_differentiated: bool) -> None:
        self.op, self.options, self.is_differentiated = op, call[1:], is_differentiated
        self.needs = [t is not None and t.requires_grad for t in call.tensors]
        self.forward = planned(self.forward_launch, call.tensors)
        self.backward: dict[bytes, Any] = {}

    def run(self, tensors: tuple[Any, ...]) -> Sequence[Tensor]:
        if self.is_differentiated:
            return self.op.function.apply(self, *tensors)
        return native.call(tensors[0], self.forward, tensors)[:-1]

    def split(self, values: Tensors) -> tuple[Call, Tensor | None, Tensors]:
        """The backward pass's tensors as the call, what it saved, and the incoming gradients."""
        count = len(self.needs)
        return Call(values[:count], *self.options), values[count], values[count + 1 :]

    def forward_launch(self, tensors: Tensors) -> Launch:
        args = self.op.named(Call(tensors, *self.options))
        launch = self.op.forward(args, save=self.is_differentiated)
        self.saved_as = _shapes_and_dtypes([*tensors, launch.results[-1]])
        return launch

    def backward_launch(self, values: Tensors) -> Launch:
        launch = backward_launch(self.op, *self.split(values), self.needs)
        return launch._replace(results=(None, *launch.results))  # the plan itself has no gradient


def _shapes_and_dtypes(tensors: Tensors) -> list[Any]:
    return [t if t is None else (t.shape, t.dtype) for t in tensors]
