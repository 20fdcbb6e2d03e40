"""What an op is, to the router."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from . import native

Tensors = Sequence[Any]  # of Tensor or None
Ints = tuple[int, ...]
Floats = tuple[float, ...]
Needs = Sequence[bool]  # for each tensor, whether its gradient is wanted
Fields = dict[str, Any]
Arguments = TypeVar("Arguments")


class Call(NamedTuple):
    """An op's tensors, integer options and real options, as torch.library holds them."""

    tensors: Tensors
    ints: Ints
    floats: Floats


class Launch(NamedTuple):
    """A kernel call yet to be made.

    `fields` has a value for every field of the kernel's struct in csrc/kernels.h: None for a tensor
    that is left out, a member's name for an enum, and a dict for an inner struct. The fields of
    `in` count as the kernel's own.
    """

    kernel: str
    fields: Fields
    results: Tensors = ()

    def values(self) -> list[Any]:
        """The fields' values, in the order in which the native side declares them."""
        if self.kernel not in native.FIELDS:
            raise ValueError(f"there is no kernel named {self.kernel!r}")
        names, given = native.FIELDS[self.kernel], _flattened(self.fields)
        if given.keys() != set(names):
            faults = [f"it has no field {name}" for name in given if name not in names]
            faults += [f"{name} is missing" for name in names if name not in given]
            raise TypeError(f"{self.kernel}: {', and '.join(faults)}")
        return [given[name] for name in names]

    def __call__(self, kernels: Any, place: Any) -> Tensors:
        values = self.values()
        getattr(kernels, self.kernel)(place, *values)
        return self.results


def _flattened(fields: Fields, prefix: str = "") -> Fields:
    flat: Fields = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


class Op(Generic[Arguments]):
    """Only `reference` may look at more of a tensor than its shape, dtype and device.

    `forward` and `backward` pass the call's tensors on as they are, and make any others with
    `new_empty`. So they also give the shapes for tracing, and can be planned and recorded.
    """

    name: str
    tensor_names: tuple[str, ...]  # for errors; the last stands for any further tensors
    # Set by `router.register`: the autograd Function, and a `CallPlan` for each kind of call.
    function: type[torch.autograd.Function]
    plans: dict[Any, Any]

    def named(self, call: Call) -> Arguments:
        """The call's arguments by name. No other method knows their positions."""
        raise NotImplementedError

    def check(self, args: Arguments) -> None:
        """Raises an error that names any tensor of the wrong type, dtype or shape."""
        raise NotImplementedError

    def has_kernel(self, args: Arguments) -> bool:
        """Whether a call on the CPU or a CUDA device, as its tensors are, runs on a kernel."""
        return True

    def can_record(self, args: Arguments) -> bool:
        """Whether a step program takes the call. On a GPU it has kernels that eager calls lack."""
        return True

    def nanoseconds_saved(self, args: Arguments) -> int | None:
        """Roughly the nanoseconds that the CPU kernels save, forward and backward, over the code
        that `torch.compile` makes of the reference. None keeps the kernels at every size.

        It is an int because a trace with dynamic sizes would make a float constant symbolic.
        """
        return None

    def reference(self, args: Arguments) -> Sequence[Tensor]:
        raise NotImplementedError

    def forward(self, args: Arguments, save: bool) -> Launch:
        """The results are the outputs, and then None or, if `save`, what `backward` needs."""
        raise NotImplementedError

    def backward(self, args: Arguments, saved: Tensor | None, grads: Tensors, needs: Any) -> Launch:
        """The results are the tensors' gradients, or None. Autograd sums each to its shape.

        `needs` is like `args`, with a bool in each tensor's place: whether its gradient is wanted.
        """
        raise NotImplementedError


def backward_launch(
    op: Op, call: Call, saved: Tensor | None, grads: Tensors, needs: Needs
) -> Launch:
    return op.backward(op.named(call), saved, grads, op.named(call._replace(tensors=needs)))


def reference_backward(op: Op, call: Call, grads: Tensors, needs: Needs) -> Tensors:
    """Backward by torch's own maths, which can be differentiated and batched."""
    again, tensors = torch.is_grad_enabled(), call.tensors
    with torch.enable_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        # Aliases give partial derivatives even if one input was computed from another.
        inputs = [t.view_as(t) if need else t for t, need in zip(tensors, needs, strict=True)]
        outputs = op.reference(op.named(Call(inputs, call.ints, call.floats)))
        used = [
            (y, g) for y, g in zip(outputs, grads, strict=True) if g is not None and y.requires_grad
        ]
        wanted = [t for t, need in zip(inputs, needs, strict=True) if need]
        ys, gs = [y for y, _ in used], [g for _, g in used]
        found = (
            torch.autograd.grad(ys, wanted, gs, create_graph=again, allow_unused=True)
            if used
            else [None] * len(wanted)
        )
    return scatter(found, needs)


def scatter(values: Tensors, needs: Needs) -> list[Any]:
    """The values in the places that are True, and None in the others."""
    remaining = iter(values)
    return [next(remaining) if need else None for need in needs]
