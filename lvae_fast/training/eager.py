"""The step through ordinary autograd, which runs anything that PyTorch can."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..data import Data
from ..ops import native
from .objective import Objective
from .optimizer import Optimizer
from .step import Path, Step
from .tables import StepTables


class EagerStep(Step):
    def __init__(
        self, objective: Objective, optimizer: Optimizer, module: nn.Module, reason: str
    ) -> None:
        """`module` is the model, or a DistributedDataParallel around it."""
        super().__init__(objective, optimizer)
        self.module, self.path, self.weight = module, Path("eager", reason), 1.0
        like = objective.model.anchor
        self.device, self.tables = like.device, StepTables(like, 1, 0, len(self.updates))
        # On the CPU the same seeds are drawn later, in their turn among dropout's draws.
        self.seed = self.tables.seeds[0] if native.is_gpu(like) else None
        self.schedule = self.tables.schedule[0]

    def run(self, batch: Data, beta: float, rates: Any, weight: float = 1.0) -> Tensor:
        """One step, on `weight` times the loss. `rates` has one entry. Returns the metrics."""
        if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.enable_grad():
                return self.run(batch, beta, rates, weight)
        if self.seed is not None:
            self.tables.draw_seeds(1, self.objective.generator)
        self.tables.fill(1, beta, self.optimizer.schedule(rates))
        if self.shared is None:
            self.weight = weight
        else:
            self.shared.set_weight(weight)
        metrics = self.train(batch.to(self.device), beta, self.seed, self.schedule)
        self.optimizer.count(self.made, 1)
        return torch.stack([metric.detach() for metric in metrics])

    def gradients(self, loss: Tensor) -> Sequence[Tensor | None]:
        """By way of `.grad`, which DistributedDataParallel and some hooks need."""
        self._clear()
        (loss if self.weight == 1 else self.weight * loss).backward()
        grads = [p.grad for p in self.parameters]
        self._clear()
        return grads

    def _clear(self) -> None:
        for p in self.parameters:
            p.grad = None
