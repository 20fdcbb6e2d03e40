"""The step through autograd, captured as a CUDA graph."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..data import Data
from ..ops import graphs, native
from ..ops.generators import restored_afterwards
from ..ops.internals import DispatchMode
from .objective import Objective
from .optimizer import Optimizer
from .snapshots import Snapshots
from .step import Path, ReplayedStep
from .tables import StepTables


class CapturedStep(ReplayedStep):
    """A counter on the device tells the graph its row of the tables.

    Capturing leaves the weights, buffers, moments and generators as they were, even if it raises.
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        data: Data,
        tables: StepTables,
        reason: str,
        is_static: bool,
    ) -> None:
        """`is_static` says that inspection has found nothing against capturing the model."""
        super().__init__(objective, optimizer, data, tables)
        model, self.path = objective.model, Path("captured", reason)
        self._position = tables.seeds.new_zeros(1)
        self._leaves = self.parameters
        if is_static:
            # New leaves on the same memory. An autograd graph that the user still holds ties the
            # parameters' own nodes to another stream, for which a capture may not wait. Other
            # models may reach their parameters in ways that `functional_call` does not replace.
            learning = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
            leaves = {name: p.detach().requires_grad_() for name, p in learning}
            self._leaves = list(leaves.values())
            self.module = lambda *a, **k: torch.func.functional_call(model, leaves, a, k)
        with self._undone():
            self._graph = graphs.capture(
                self._next, model.anchor.device, self._rehearse, allocates=True
            )

    def gather(self, rows: Tensor) -> Data:
        return self.data.take(rows)

    def gradients(self, loss: Tensor) -> Sequence[Tensor | None]:
        return torch.autograd.grad(loss, self._leaves, allow_unused=True)

    def replay(self, steps: int) -> None:
        self._position.zero_()
        for _ in range(steps):
            self._graph()

    def _next(self) -> None:
        for table, slot in self.inputs:
            torch.index_select(table, 0, self._position, out=slot[None])
        metrics = torch.stack([link.slot for link in self.train_on_slots()])
        self.metrics.index_copy_(1, self._position, metrics.to(self.metrics.dtype)[:, None])
        self._position += 1

    def _rehearse(self) -> None:
        """Lets cuBLAS, cuDNN and our own ops set themselves up, which a capture may not do."""
        for context in (_RefuseHostWork(), contextlib.nullcontext(), contextlib.nullcontext()):
            with context:
                self._next()
            self._position.zero_()

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        model = self.objective.model
        moments = [moment for u in self.updates for moment in (u.first, u.second)]
        before = Snapshots(self.parameters, [*model.buffers(), *moments], 1)
        before.take()
        try:
            with restored_afterwards(model.anchor.device):
                yield
        finally:
            before.restore()


class _RefuseHostWork(DispatchMode):
    """Raises at an op whose result a graph would freeze, or at which CUDA would refuse to go on."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}
        if func is torch.ops.aten.index.Tensor:  # only a mask's values decide the result's shape
            reads = {i for i in args[1] if i is not None and i.dtype is torch.bool}
        if reads and native.is_gpu(args[0]):
            raise RuntimeError(f"the model reads a tensor's values on the host, in {func}")
        out = func(*args, **(kwargs or {}))
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if is_random and isinstance(out, Tensor) and not native.is_gpu(out):
            raise RuntimeError(f"the model draws random numbers on the CPU, in {func}")
        return out
