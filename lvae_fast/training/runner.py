"""Runs a source's groups of steps for `fit`."""

import collections
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .eager import EagerStep
from .paths import Setup, StepFactory
from .sources import ShuffledRows, Source, StepGroup
from .staging import Staging
from .step import Path, ReplayedStep
from .step_cache import StepCache

# The most steps between looks at the losses: recorded ones, and any others.
_MOST_RECORDED, _MOST_OTHERS = 256, 32
# Parameters times rows in a group. It is little enough that Ctrl-C and the bar do not wait long.
_CPU_WORK, _GPU_WORK = 1e10, 2e11


class Result(NamedTuple):
    metrics: Tensor  # `[metric, step]`, on the model's device
    sizes: list[int]  # each batch's number of rows


class StepRunner:
    """The steps gather their own batches, many to a call: from the data, or else from a `Staging`.

    A loader's go one by one, as in `TrainStep`. `counts` has each path's number of steps.
    """

    def __init__(self, setup: Setup, source: Source) -> None:
        self.source, self.step_cache = source, StepCache(setup)
        self.counts: collections.Counter[Path | None] = collections.Counter()
        self._factory: StepFactory | None = None

    def refresh(self) -> StepFactory | None:
        """If the model has changed in more than its weights, makes new steps.

        It returns their factory, or None if the old steps still hold.
        """
        if (factory := self.step_cache.refresh()) is self._factory:
            return None
        self._factory, self.steps_in_group = factory, _MOST_OTHERS
        self._replayed: dict[int, ReplayedStep] = {}  # by the rows of all the processes
        self._eager: EagerStep | None = None
        if isinstance(self.source, ShuffledRows) and not factory.only_eager:
            self._make_steps(factory, self.source)
        return factory

    def run(self, group: StepGroup, beta: float, schedule: np.ndarray) -> Result:
        """On a GPU, this does not wait for the steps."""
        metrics: list[Tensor] = []
        sizes: list[int] = []
        if self._replayed:
            shares = [self.source.world.batch_share(table.shape[1]) for table in group.rows]
            tables = [table[:, mine] for table, (mine, _) in zip(group.rows, shares, strict=True)]
            for whole, rows, (_, weight) in zip(
                group.rows, self._locate(tables), shares, strict=True
            ):
                (count, size), first = rows.shape, len(sizes)
                step = self._replayed[whole.shape[1]]
                step.run(beta, schedule[first : first + count], rows, weight)
                metrics.append(step.metrics[:, :count])
                sizes += [size] * count
                self.counts[step.path] += count
            return Result(torch.cat(metrics, 1), sizes)
        runner = self._eager or self.step_cache
        for i, (batch, weight) in enumerate(group.batches):
            metrics.append(runner.run(batch, beta, schedule[i : i + 1], weight))
            sizes.append(len(batch.x) if weight else 0)
            self.counts[runner.path] += 1
        return Result(torch.stack(metrics, 1), sizes)

    def _make_steps(self, factory: StepFactory, source: ShuffledRows) -> None:
        counts = source.batch_counts()
        work = sum(p.numel() for p in factory.parameters) * max(32, *counts)
        most = max(int((_GPU_WORK if factory.on_gpu else _CPU_WORK) / work), 4)
        most = min(most, _MOST_OTHERS if factory.not_recorded else _MOST_RECORDED)
        locate = source.rows_of_tensors
        if (data := source.tensors_on(factory.model)) is None:
            staging = Staging(source, factory.model.anchor, most)
            data, locate, most = staging.data, staging.fill, staging.steps
        for size, count in counts.items():
            mine, _ = source.world.batch_share(size)
            step = factory.step(data, mine.stop - mine.start, min(count, most))
            if isinstance(step, EagerStep):
                self._replayed, self._eager = {}, step
                return
            self._replayed[size] = step
        self.steps_in_group, self._locate = most, locate
