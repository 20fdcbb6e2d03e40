"""Steps on batches that arrive one at a time."""

from typing import Any

import torch
from torch import Tensor

from ..data import Data
from ..ops import graphs, native
from ..ops.router import can_read
from .eager import EagerStep
from .paths import Setup, StepFactory
from .step import Path, ReplayedStep

_MOST_STEPS = 8  # kept at a time, each for batches of one shape
# Recording or capturing costs about as much as this many eager steps. So after the first
# `_MOST_STEPS`, it is done at most once in that many batches.
_PRICE = 32
_TOO_OFTEN = "the batch's shape or the model changes too often for recording or capturing to pay"


class StepCache:
    """Copies each batch into the memory of a step for its shapes and dtypes."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.path: Path | None = None  # of the last step
        self._factory: StepFactory | None = None
        self._steps: dict[Any, ReplayedStep | EagerStep] = {}  # the least recently used is first
        self._credit = _MOST_STEPS * _PRICE

    def __getstate__(self) -> dict[str, Any]:
        """The steps hold this model's addresses, so a copy makes its own."""
        return {**vars(self), "_factory": None, "_steps": {}}

    def refresh(self) -> StepFactory:
        """Drops the steps if the model has changed in more than its tensors' values."""
        if self._factory is None or not self._factory.guards.hold():
            self.forget()
            with torch.inference_mode(False):
                self._factory = StepFactory(self.setup)
        return self._factory

    def forget(self) -> None:
        self._factory, self._steps = None, {}

    def has_seen(self, batch: Data) -> bool:
        """Whether a batch of these shapes and dtypes has a step, and so has passed the checks."""
        return native.signature(batch) in self._steps

    def run(self, batch: Data, beta: float, rates: Any, weight: float = 1.0) -> Tensor:
        """One step, at the one learning rate in `rates`. Returns the metrics as a new tensor."""
        model = self.setup.objective.model
        # A bad label would turn the weights to NaN, and it cannot be seen once it is on a GPU.
        if batch.y is not None and can_read(batch.y) and not native.is_gpu(batch.y):
            model.check_batch_labels(batch.y)
        if (key := native.signature(batch)) is None:  # its columns may be on several devices
            key = native.signature(batch := batch.to(model.anchor.device))
        step = self._steps.pop(key, None) or self._new_step(batch, key)
        self._credit = min(self._credit + 1, _MOST_STEPS * _PRICE)
        self.path = step.path
        if step.path.reason is not _TOO_OFTEN and key is not None:
            self._steps[key] = step
            if len(self._steps) > _MOST_STEPS:
                del self._steps[next(iter(self._steps))]
        if isinstance(step, EagerStep):
            return step.run(batch, beta, rates, weight)
        for target, column in zip(step.data, batch, strict=True):
            if target is not None and column is not None:
                graphs.copy_into(target, column)
        step.run(beta, rates, weight=weight)
        return step.first_metrics.clone()

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _new_step(self, batch: Data, key: Any) -> ReplayedStep | EagerStep:
        factory = self._factory or self.refresh()
        if factory.only_eager or key is None:
            return factory.eager(factory.only_eager or "the kernels cannot read the batch")
        if self._credit < _PRICE:
            return factory.eager(_TOO_OFTEN)
        self._credit -= _PRICE
        like = factory.model.anchor
        memory = batch.map(lambda t: graphs.copy_into(like.new_empty(t.shape, dtype=t.dtype), t))
        return factory.step(memory, len(batch.x), 1)
