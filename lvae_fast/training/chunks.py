"""Runs a source's chunks of steps for `fit`."""

import collections
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .batchwise import Batchwise
from .eager import EagerStep
from .paths import Paths, Setup
from .sources import Chunk, Shuffled, Source
from .staging import Staging
from .step import Path, ReplayedStep

# The most steps between looks at the losses: recorded ones, and any others.
_LONG, _SHORT = 256, 32
# Parameters times rows in a chunk. It is little enough that Ctrl-C and the bar do not wait long.
_CPU_WORK, _GPU_WORK = 1e10, 2e11


class Result(NamedTuple):
    metrics: Tensor  # `[metric, step]`, on the model's device
    sizes: list[int]  # each batch's number of rows


class ChunkRunner:
    """The steps gather their own batches, many to a call: from the data, or else from a `Staging`.

    A loader's go one by one, as in `TrainStep`. `counts` has each path's number of steps.
    """

    def __init__(self, setup: Setup, source: Source) -> None:
        self.source, self.batchwise = source, Batchwise(setup)
        self.counts: collections.Counter[Path | None] = collections.Counter()
        self._paths: Paths | None = None

    def refresh(self) -> Paths | None:
        """If the model has changed in more than its weights, makes steps and returns the Paths."""
        if (paths := self.batchwise.refresh()) is self._paths:
            return None
        self._paths, self.chunk_steps = paths, _SHORT
        self._replayed: dict[int, ReplayedStep] = {}  # by the rows of all the processes
        self._eager: EagerStep | None = None
        if isinstance(self.source, Shuffled) and not paths.only_eager:
            self._make_steps(paths, self.source)
        return paths

    def run(self, chunk: Chunk, beta: float, schedule: np.ndarray) -> Result:
        """On a GPU, this does not wait for the steps."""
        metrics: list[Tensor] = []
        sizes: list[int] = []
        if self._replayed:
            shares = [self.source.world.batch_share(table.shape[1]) for table in chunk.rows]
            tables = [table[:, mine] for table, (mine, _) in zip(chunk.rows, shares, strict=True)]
            for whole, rows, (_, weight) in zip(
                chunk.rows, self._locate(tables), shares, strict=True
            ):
                (count, size), first = rows.shape, len(sizes)
                step = self._replayed[whole.shape[1]]
                step.run(beta, schedule[first : first + count], rows, weight)
                metrics.append(step.metrics[:, :count])
                sizes += [size] * count
                self.counts[step.path] += count
            return Result(torch.cat(metrics, 1), sizes)
        runner = self._eager or self.batchwise
        for i, (batch, weight) in enumerate(chunk.batches):
            metrics.append(runner.run(batch, beta, schedule[i : i + 1], weight))
            sizes.append(len(batch.x) if weight else 0)
            self.counts[runner.path] += 1
        return Result(torch.stack(metrics, 1), sizes)

    def _make_steps(self, paths: Paths, source: Shuffled) -> None:
        counts = source.batch_counts()
        work = sum(p.numel() for p in paths.parameters) * max(32, *counts)
        most = max(int((_GPU_WORK if paths.on_gpu else _CPU_WORK) / work), 4)
        most = min(most, _SHORT if paths.not_recorded else _LONG)
        locate = source.rows_of_tensors
        if (data := source.tensors_on(paths.model)) is None:
            staging = Staging(source, paths.model.anchor, most)
            data, locate, most = staging.data, staging.fill, staging.steps
        for size, count in counts.items():
            mine, _ = source.world.batch_share(size)
            step = paths.step(data, mine.stop - mine.start, min(count, most))
            if isinstance(step, EagerStep):
                self._replayed, self._eager = {}, step
                return
            self._replayed[size] = step
        self.chunk_steps, self._locate = most, locate
