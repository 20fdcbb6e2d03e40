"""One Adam step over many tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import increment_version

from ..reference.adam import adam as reference_adam
from . import native
from .checks import FLOATS
from .native import is_plain
from .op import Launch


class Update(NamedTuple):
    parameter: Tensor
    grad: Tensor
    first: Tensor  # Adam's moments
    second: Tensor
    rate: float  # a factor on the learning rate
    row: int = 0  # of the schedule


def schedule_row(step: Any, lr: Any) -> tuple[Any, Any]:
    """For numbers or arrays. `step` counts a parameter's own updates, from 1."""
    return lr / (1 - 0.9**step), (1 - 0.999**step) ** -0.5


def adam_launch(updates: Sequence[Update], schedule: Tensor) -> Launch:
    """For contiguous tensors on one device."""
    parameters, grads, first, second, rates, rows = zip(*updates, strict=True)
    fields = dict(
        parameters=parameters,
        grads=grads,
        first_moments=first,
        second_moments=second,
        rates=rates,
        schedule=schedule,
        schedule_rows=rows,
    )
    return Launch("adam", fields)


def adam(updates: Sequence[Update], schedule: Tensor) -> None:
    """`schedule` is float64 `[rows, 2]`, and each of its rows is a `schedule_row`."""
    fused = []
    for update in updates:
        parameter, grad = update.parameter, update.grad
        if (
            is_plain(parameter, grad, schedule)
            and parameter.dtype in FLOATS
            and grad.dtype is parameter.dtype
            and parameter.is_contiguous()
        ):
            fused.append(
                update if grad.is_contiguous() else update._replace(grad=grad.contiguous())
            )
        else:
            reference_adam(*update[:-1], schedule.view(-1, 2)[update.row])
    if fused:
        increment_version([update.parameter for update in fused])
        native.call(schedule, adam_launch(fused, schedule))
