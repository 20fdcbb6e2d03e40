"""The gradients of a step that several processes take together."""

from collections.abc import Sequence

from torch import Tensor

from ..ops.adam import Update
from .world import World

_ALIGNMENT = 16  # elements


class SharedGradients:
    """One flat buffer with a part for each parameter, so that a step has one all-reduce.

    Its layout depends on the parameters alone. So processes may run a step on different paths.
    """

    def __init__(self, updates: Sequence[Update], world: World) -> None:
        sizes = [-(-update.parameter.numel() // _ALIGNMENT) * _ALIGNMENT for update in updates]
        self.buffer, self._world = updates[0].first.new_zeros(sum(sizes)), world
        self._parts = [
            part[: update.parameter.numel()].view(update.parameter.shape)
            for part, update in zip(self.buffer.split(sizes), updates, strict=True)
        ]
        self._weight, self.factor = 1.0, self.buffer.new_full((), 1 / world.size)

    def set_weight(self, weight: float) -> None:
        """`weight` is this process's rows over all processes' mean. Its loss takes `factor`."""
        if weight != self._weight:
            self._weight = weight
            self.factor.fill_(weight / self._world.size)

    def collect(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Copies the gradients into the buffer, and returns their parts of it."""
        pairs = zip(self._parts, grads, strict=True)
        return [None if grad is None else part.copy_(grad) for part, grad in pairs]

    def all_reduce(self) -> None:
        self._world.add_up(self.buffer)
