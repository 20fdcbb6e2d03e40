"""The step as a program of native kernels, on the CPU or a GPU."""

from typing import Any

import torch
from torch import Tensor

from ..data import Data
from ..ops.adam import Update
from ..ops.batches import gather
from ..ops.program import Program
from ..ops.recording import recording
from .objective import Objective
from .optimizer import Optimizer
from .recorder import Recorder
from .step import Path, ReplayedStep
from .tables import StepTables


class RecordedStep(ReplayedStep):
    """Raises `Unrecordable` if an op has no kernel. Recording changes nothing in the model."""

    path = Path("recorded", "the model has only lvae_fast's own layers")

    def __init__(
        self, objective: Objective, optimizer: Optimizer, data: Data, tables: StepTables
    ) -> None:
        # The program stands in for autocast with products of reduced precision.
        super().__init__(objective._replace(autocast=None), optimizer, data, tables)
        model = objective.model
        with (
            recording() as self._launches,
            Recorder(self._launches),
            torch.autograd.set_multithreading_enabled(False),
        ):
            outputs = self.train_on_slots()
        shared = self.shared
        self.program = Program(
            model.anchor,
            self._launches,
            *self._adam,
            inputs=self.inputs,
            outputs=outputs,
            state=list(model.buffers()),
            shared_gradients=None if shared is None else (shared.buffer, shared.all_reduce),
            reduced_precision=objective.autocast is not None,
        )

    def gather(self, rows: Tensor) -> Data:
        def gathered(column: Any, dtype: torch.dtype) -> Any:
            if column is None:
                return None
            out = column.new_empty(len(rows), *column.shape[1:], dtype=dtype)
            self._launches.append(gather(column, rows, out))
            return out

        model = self.objective.model
        dtypes = {**model.data_dtypes(), "mask": torch.bool, "size_factor": model.anchor.dtype}
        return Data(**{k: gathered(column, dtypes[k]) for k, column in self.data._asdict().items()})

    def update(self, updates: list[Update], schedule: Tensor) -> None:
        self._adam = [u._replace(grad=u.grad.contiguous()) for u in updates], schedule

    def replay(self, steps: int) -> None:
        self.program.run(steps)
