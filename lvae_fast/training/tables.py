"""What differs from one step to the next, in tables that have a row for each step."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ops import graphs, native
from ..reference.common import precision
from ..reference.noise import redraw_seeds


class StepTables:
    """Adam's schedules, the noise's seeds and the batches' rows; and one beta for all the steps.

    They share a block of memory, so that a GPU gets them in one copy. The rows start as 0, 1, 2...
    """

    def __init__(self, like: Tensor, steps: int, batch_size: int, updates: int) -> None:
        # Lengths in words of eight bytes. Even ones keep every table aligned for vector loads.
        lengths = [2, 2 * steps * updates, steps + steps % 2, steps * batch_size]

        def tables_in(block: Tensor) -> list[Tensor]:
            beta, schedule, seeds, rows = block.split_with_sizes(lengths)
            return [
                beta.view(precision(like))[0],
                schedule.view(torch.float64).view(steps, updates, 2),
                seeds[:steps],
                rows.view(steps, batch_size),
            ]

        self._host = self._block = torch.zeros(sum(lengths), dtype=torch.int64, device="cpu")
        beta, schedule, self._seeds, rows = tables_in(self._host)
        self._beta, self._schedule, self._rows = beta.numpy(), schedule.numpy(), rows.numpy()
        self._rows[:] = np.arange(batch_size)
        if native.is_gpu(like):
            self._block = graphs.copy_into(
                like.new_empty(sum(lengths), dtype=torch.int64), self._host
            )
        self.beta, self.schedule, self.seeds, self.rows = tables_in(self._block)
        self._all_but_rows = self._block[: sum(lengths[:3])], self._host[: sum(lengths[:3])]

    def draw_seeds(self, steps: int, generator: torch.Generator | None) -> None:
        """On the CPU, for the next `fill`. None stands for torch's global generator."""
        seeds = self._seeds if steps == len(self._schedule) else self._seeds[:steps]
        redraw_seeds(seeds, generator)

    def fill(self, steps: int, beta: float, schedule: Any, rows: Tensor | None = None) -> None:
        """Sets up the first `steps` steps, and sends the tables to the device."""
        self._beta[()], self._schedule[:steps] = beta, schedule
        if rows is not None:
            self._rows[:steps] = rows.numpy()
        if self._block is not self._host:
            target, source = self._all_but_rows if rows is None else (self._block, self._host)
            graphs.copy_into(target, source, is_pageable=True)
