"""The training step. It runs eagerly, as a recorded program, or as a captured CUDA graph."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..data import Data
from ..ops.adam import Update, adam
from ..ops.program import Link
from .objective import Objective
from .optimizer import Optimizer
from .shared_gradients import SharedGradients
from .tables import StepTables


class Path(NamedTuple):
    """How training steps run, and why."""

    kind: Literal["recorded", "captured", "eager"]
    reason: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.reason}"


class Step:
    """Forward, backward and Adam. A subclass changes how they are carried out."""

    path: Path

    def __init__(self, objective: Objective, optimizer: Optimizer) -> None:
        self.objective, self.optimizer, self.updates = objective, optimizer, optimizer.updates
        self.made: list[Update] = []  # the updates whose parameters got a gradient
        self.parameters: list[Tensor] = [update.parameter for update in self.updates]
        self.module: Any = objective.model
        world = optimizer.world
        self.shared = None if world is None else SharedGradients(self.updates, world)

    def train(
        self, batch: Data, beta: float | Tensor, seed: Tensor | None, schedule: Tensor
    ) -> list[Tensor]:
        """Returns the metrics, from before the update."""
        metrics = self.objective(self.module, batch, beta, seed)
        if self.shared is None:
            grads = self.gradients(metrics[0])
        else:
            grads = self.shared.collect(self.gradients(metrics[0] * self.shared.factor))
        pairs = zip(self.updates, grads, strict=True)
        updates = [Update(u.parameter, grad, *u[2:]) for u, grad in pairs if grad is not None]
        self.update(updates, schedule)
        self.made = [self.updates[update.row] for update in updates]  # without their gradients
        return metrics

    def gradients(self, loss: Tensor) -> Sequence[Tensor | None]:
        return torch.autograd.grad(loss, self.parameters, allow_unused=True)

    def update(self, updates: list[Update], schedule: Tensor) -> None:
        if self.shared is not None:
            self.shared.all_reduce()
        adam(updates, schedule)


class ReplayedStep(Step):
    """A step on fixed memory, which takes its batches from `data` and needs no Python.

    Each of `inputs` and `outputs` pairs a table with the tensor that holds the current step's row.
    """

    def __init__(
        self, objective: Objective, optimizer: Optimizer, data: Data, tables: StepTables
    ) -> None:
        super().__init__(objective, optimizer)
        self.data, self.tables = data, tables
        self.inputs = [
            Link(table, table.new_zeros(table.shape[1:]))
            for table in (tables.rows, tables.seeds, tables.schedule)
        ]
        self.metrics = tables.beta.new_empty(len(objective.model.metric_names), len(tables.rows))
        self.first_metrics = self.metrics[:, 0]

    def train_on_slots(self) -> list[Link]:
        """Gathers a batch and trains on it. Returns the outputs."""
        rows, seed, schedule = (link.slot for link in self.inputs)
        metrics = self.train(self.gather(rows), self.tables.beta, seed, schedule)
        pairs = zip(self.metrics.unbind(), metrics, strict=True)
        return [Link(table, metric.detach()) for table, metric in pairs]

    def run(self, beta: float, rates: Any, rows: Tensor | None = None, weight: float = 1.0) -> None:
        """Runs a step for each learning rate, and fills that many columns of `metrics`.

        Among several processes, `weight` is this one's rows over the mean of all.
        """
        if self.shared is not None:
            self.shared.set_weight(weight)
        steps = len(rates)
        self.tables.draw_seeds(steps, self.objective.generator)
        self.tables.fill(steps, beta, self.optimizer.schedule(rates), rows)
        increment_version(self.parameters)
        self.optimizer.count(self.made, steps)
        self.replay(steps)

    def gather(self, rows: Tensor) -> Data:
        raise NotImplementedError

    def replay(self, steps: int) -> None:
        raise NotImplementedError
