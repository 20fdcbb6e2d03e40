"""`TrainStep`: `fit`'s step, for a loop of your own."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..data import Data
from ..ops import checks, native
from ..ops.router import can_read
from .paths import Setup
from .step import Path
from .step_cache import StepCache


class TrainStep:
    """Forward, backward and Adam on one batch, at `fit`'s speed and with no wait for a GPU.

        step = TrainStep(model, lr=1e-3)
        for x, y in loader:
            metrics = step(x, y)

    As for any loop of your own, call `model.set_statistics` first if the model standardises its
    data. The batch size may vary, and the model may be changed between calls.

    Args:
        lr: the learning rate of calls that give none; by default that of the
            model's `training_defaults`. The attribute `lr` may be changed.
        free_bits, autocast, fast, capture: as for `fit`.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float | None = None,
        *,
        free_bits: float = 0.0,
        autocast: torch.dtype | None = None,
        fast: bool = True,
        capture: bool | None = None,
    ) -> None:
        setup = Setup.checked(model, free_bits, autocast, fast, capture)
        lr = setup.objective.model.training_defaults.lr if lr is None else lr
        self.lr, self._count = checks.finite("lr", lr, 0), 0
        self._model, self._optimizer = setup.objective.model, setup.optimizer
        self._steps = StepCache(setup)

    @property
    def path(self) -> Path | None:
        """How the last call ran, and why. It is None before the first."""
        return self._steps.path

    def __call__(
        self,
        x: Any,
        y: Any = None,
        beta: float = 1.0,
        lr: float | None = None,
        mask: Any = None,
        size_factor: Any = None,
    ) -> dict[str, Tensor]:
        """Trains on a batch, each of whose tensors may be on the CPU or on the model's device.

        Args:
            y, beta, mask, size_factor: as for the model's `forward`.
            lr: the learning rate of this step alone.

        Returns:
            "loss", "nll", "kl" and any guidance terms, from before the update. They are 0-d
            tensors on the model's device, which later steps leave alone.
        """
        beta = checks.finite("beta", beta, 0)
        lr = checks.finite("lr", self.lr if lr is None else lr, 0)
        batch, steps = Data(x, y, mask, size_factor), self._steps
        steps.refresh()
        if not (self._model.schema.is_plain and steps.has_seen(batch)):
            batch = self._checked(batch)
        if can_read(batch.x) and not native.is_gpu(batch.x):
            self._model.check_rows(batch.x, batch.mask, batch.size_factor)
        metrics = steps.run(batch, beta, (lr,))
        self._count += 1
        return dict(zip(self._model.metric_names, metrics.unbind(), strict=True))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the number of steps, `lr` and Adam's state. The weights are the model's.

        "moments" has each parameter's two, and "counts" the number of steps that it has taken.
        """
        moments, counts = copy.deepcopy(self._optimizer.state)
        return {"steps": self._count, "lr": self.lr, "moments": moments, "counts": counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes all of a `state_dict`, in the model's precision, or raises and takes none of it."""
        if not isinstance(state, Mapping) or set(state) - {"counts"} != {"steps", "lr", "moments"}:
            raise ValueError("state must be a TrainStep's state_dict, with steps, lr and moments")
        count, lr = checks.count("steps", state["steps"], 0), checks.finite("lr", state["lr"], 0)
        counts = state.get("counts", dict.fromkeys(state["moments"], count))
        self._optimizer.state = self._optimizer.checked(state["moments"], counts, "state")
        self._count, self.lr = count, lr
        self._steps.forget()

    def _checked(self, given: Data) -> Data:
        if isinstance(given.x, tuple | list) and all(isinstance(t, Tensor) for t in given.x):
            raise TypeError("x must be one tensor, not a sequence of them: call step(*batch)")
        model = self._model
        inputs = model.schema.open_batch(*given)
        batch = inputs.read().map(Tensor.detach)
        model.observation.check_size_factor(batch.size_factor is not None)
        if not len(batch.x):
            raise ValueError("x has no rows")
        if self.path is None and self._model.unset_statistics():
            warnings.warn(
                "the model has no statistics yet, so it trains on unstandardised data: call "
                "model.set_statistics(x, y) with the training data and any size factors first",
                stacklevel=3,
            )
        if batch.size_factor is not None:
            model.observation.notes.needs_size_factor = True
        if (schema := model.schema.named(inputs.names())) != model.schema:
            model.schema = schema
        return batch
