"""The processes that train together. Alone, every method is trivial."""

import atexit
import contextlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")


class World:
    has_used_a_group = False

    def __init__(self, device: torch.device) -> None:
        """Joins the default process group, and under `torchrun` starts it."""
        if (
            dist.is_available()
            and not dist.is_initialized()
            and "TORCHELASTIC_RUN_ID" in os.environ
        ):
            if device.type == "cuda":
                torch.cuda.set_device(device)
            dist.init_process_group(dist.get_default_backend_for_device(device))
            atexit.register(_close_group)
        self._device = device
        active = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if active else (0, 1)
        World.has_used_a_group |= active

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, by rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with self._on_own_device():
                dist.all_gather_object(values, value)
        return values

    def first(self, value: Value) -> Value:
        """Rank 0's value."""
        values = [value]
        if self.size > 1:
            with self._on_own_device():
                dist.broadcast_object_list(values)
        return values[0]

    def on_first(self, function: Callable[[], Value]) -> Value:
        """Calls the function on rank 0. Every process gets its result, or raises its error."""
        outcome: Any = None
        try:
            outcome = function() if self.rank == 0 else None
        except Exception as error:
            self.first(error)
            raise
        if isinstance(outcome := self.first(outcome), Exception):
            raise outcome
        return outcome

    def total(self, value: Any) -> Any:
        first, *rest = self.gather(value)
        return sum(rest, first)

    def add_up(self, tensor: torch.Tensor) -> None:
        """Replaces the tensor with its sum over the processes."""
        dist.all_reduce(tensor)

    def copy_buffers(self, model: torch.nn.Module) -> None:
        """Gives all processes rank 0's. A step leaves batch norm's different in each."""
        for buffer in model.buffers() if self.size > 1 else ():
            dist.broadcast(buffer, 0)

    def copy_model(self, model: torch.nn.Module) -> None:
        """Gives all processes rank 0's weights and buffers."""
        forms = {n: (tuple(p.shape), p.dtype, p.requires_grad) for n, p in model.named_parameters()}
        first, *others = self.gather(forms)
        for rank, other in enumerate(others, 1):
            for name in first | other:
                if first.get(name) != other.get(name):
                    raise ValueError(
                        f"the processes' models differ in the shape, dtype or requires_grad of "
                        f"{name}: {first.get(name)} on rank 0, {other.get(name)} on rank {rank}"
                    )
        for parameter in model.parameters():
            dist.broadcast(parameter.detach(), 0)
        self.copy_buffers(model)

    def batch_share(self, n: int) -> tuple[slice, float]:
        """This process's rows of a batch, and their number over all processes' mean.

        A batch too small to split is done whole by all: many networks fail on no rows, or on one.
        """
        if n < 2 * self.size:
            return slice(0, n), 1.0
        mine = self.share(n)
        return mine, (mine.stop - mine.start) * self.size / n

    def share(self, n: int) -> slice:
        """This process's part of `range(n)`."""
        return slice(n * self.rank // self.size, n * (self.rank + 1) // self.size)

    def _on_own_device(self) -> contextlib.AbstractContextManager[Any]:
        """NCCL sends objects through the current GPU, which is 0 unless the user has set it."""
        is_cuda = self._device.type == "cuda"
        return torch.cuda.device(self._device) if is_cuda else contextlib.nullcontext()


@atexit.register
def _let_threads_finish() -> None:
    """Gloo's threads need the GIL to let go of their last tensors.

    If Python is shutting down by then, they abort the process. Closing the group is no cure:
    torch's modules keep references to it, so its threads are not joined.
    """
    if World.has_used_a_group:
        time.sleep(0.2)


def _close_group() -> None:
    """A process that has failed must not wait for the others, so it leaves the group open."""
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
