"""The epochs of a run."""

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops import graphs, native
from ..ops.generators import Generators
from .checkpoint import Checkpoint
from .paths import Setup
from .run_state import RunState
from .runner import StepRunner
from .schedules import learning_rates
from .seeds import derived_seed
from .snapshots import Snapshots
from .sources import Source
from .validation import validate

Callback = Callable[[int, dict[str, float]], Any]


def _is_true(answer: Any) -> bool:
    """Only a boolean stops a run: a lambda may pass on whatever its last call returned."""
    dtype = getattr(answer, "dtype", None)
    return (isinstance(answer, bool | np.bool_) or dtype is torch.bool) and bool(answer)


class Observers(NamedTuple):
    """What looks at the model after each epoch."""

    held_out: Source | None
    patience: int | None
    checkpoint: Checkpoint | None
    callback: Callback | None


class _UnreadGroup(NamedTuple):
    """A group whose losses have not been read."""

    epoch: int
    metrics: Callable[[], Tensor]
    sizes: list[int]


class Epochs:
    """An epoch's randomness depends on the seed and its number alone, so that runs can resume.

    A GPU gets each group before the last one's losses are read, so that it never waits for Python.
    """

    def __init__(
        self, setup: Setup, source: Source, run: RunState, rates: tuple[int, float, float]
    ) -> None:
        """`rates` is the run's number of steps, its learning rate and its decay."""
        self._generators = Generators(0)  # each use starts with a seed of its own
        setup = setup._replace(objective=setup.objective._replace(generators=self._generators))
        self.objective, self.model = setup.objective, setup.objective.model
        self.source, self.world, self.run, self.rates = source, source.world, run, rates
        self.runner, self.bar = StepRunner(setup, source), None
        self._unread: collections.deque[_UnreadGroup] = collections.deque()
        # For each unfinished epoch, the sum of each metric over the rows, and then their number.
        self._totals: dict[int, np.ndarray] = {}
        self._refresh()

    def train(self, betas: Sequence[float], observers: Observers, bar: Any) -> None:
        """Runs the epochs that are left, one for each beta. `bar` is a tqdm or None."""
        run, patience, self.bar = self.run, observers.patience, bar
        is_observed = any(each is not None for each in observers) or self.world.size > 1
        if run.is_callback_due and self._call_back(observers):
            return
        for epoch in range(run.epoch, len(betas)):
            if patience and run.epochs_since_best() >= patience:
                return
            self._start(epoch, betas[epoch])
            if is_observed or epoch + 1 == len(betas):
                self._read(leave=0)
            while run.epoch < (self._unread[0].epoch if self._unread else epoch + 1):
                if self._finish(betas, observers):
                    return

    def keep_finite(self) -> bool:
        """Whether the weights were finite. They are afterwards."""
        if not (finite := self._snapshots.is_finite()):
            self._snapshots.restore()
        return finite

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        """For a pass outside training. Its noise is always the same, so that epochs compare."""
        self._seed(derived_seed(self.run.seed) + self.world.rank)
        return self._drawing()

    def _seed(self, seed: int) -> None:
        self._generators.reset(seed, self.model.anchor.device)

    def _drawing(self) -> contextlib.AbstractContextManager[None]:
        """For calls of the model. Only one that may need torch's global generator borrows it."""
        return self._generators.as_global() if self._may_draw else contextlib.nullcontext()

    def _refresh(self) -> None:
        if factory := self.runner.refresh():
            self._may_draw = factory.may_draw()
            self._ahead = int(native.is_gpu(self.model.anchor))  # groups that may stay unread
            # A snapshot is known to be good only once a loss on it was finite.
            self._snapshots = Snapshots(factory.parameters, factory.buffers, 2 + self._ahead)

    def _start(self, epoch: int, beta: float) -> None:
        key = derived_seed(self.run.seed, epoch)
        self._seed(key + 1 + self.world.rank)
        self._totals[epoch], rows = np.zeros(len(self.model.metric_names) + 1), 0
        for group in self.source.step_groups(epoch, key, self.runner.steps_in_group):
            first = self.run.step + sum(len(unread.sizes) for unread in self._unread)
            self._snapshots.take()
            rates = learning_rates(first, group.steps, *self.rates)
            with self._drawing():
                metrics, sizes = self.runner.run(group, beta, rates)
            self._unread.append(_UnreadGroup(epoch, graphs.download(metrics), sizes))
            rows += sum(sizes)
            self._read(leave=self._ahead)
        self._totals[epoch][-1] = rows
        if not self.world.total(rows):
            raise ValueError(
                f"x gave no rows in epoch {epoch}: a DataLoader must be able to start again"
            )

    def _read(self, leave: int) -> None:
        while len(self._unread) > leave:
            epoch, result, sizes = self._unread.popleft()
            metrics = result().numpy()
            finite = np.isfinite(self.world.total(metrics[0]))
            if not finite.all():
                # If even the group's first loss is bad, so is the snapshot from before the group.
                self._snapshots.restore(skip=len(self._unread) + (not finite[0]))
                step = self.run.step + finite.argmin()
                raise _failure(f"the loss is not finite at step {step}", epoch)
            self._totals[epoch][:-1] += np.dot(metrics, sizes)
            self.run.step += len(sizes)
            if self.bar is not None:
                self.bar.update(len(sizes))

    def _finish(self, betas: Sequence[float], observers: Observers) -> bool:
        """Ends the oldest unfinished epoch, and returns whether the callback stops the run."""
        held_out, patience, checkpoint, callback = observers
        model, run = self.model, self.run
        epoch = run.epoch
        totals = self.world.total(self._totals.pop(epoch))
        metrics = dict(zip(model.metric_names, (totals[:-1] / totals[-1]).tolist(), strict=True))
        self.world.copy_buffers(model)
        # No loss has yet been computed on the last step's weights.
        if (
            checkpoint or callback or patience or epoch + 1 == len(betas)
        ) and not self.keep_finite():
            raise _failure("the weights are not finite", epoch)
        if held_out is not None:
            with self.evaluating():  # at one beta throughout, so that epochs can be compared
                scores = validate(self.objective, held_out, max(betas))
            metrics |= {f"val_{name}": value for name, value in scores.items()}
        metrics["beta"] = betas[epoch]
        run.finish_epoch(metrics, model if patience else None)
        if self.bar is not None:
            status = f"epoch {epoch + 1}/{len(betas)}, loss {metrics['loss']:.4g}"
            self.bar.set_postfix_str(status, refresh=False)
        run.is_callback_due = callback is not None
        if checkpoint:
            checkpoint.write(run)
        return self._call_back(observers)

    def _call_back(self, observers: Observers) -> bool:
        """Calls the callback for the last epoch, and returns whether it stops the run.

        The checkpoint is written before it, so that its failure loses no epoch, and again after it,
        because it may change the model. A run that ended in between calls it again.
        """
        model, run = self.model, self.run
        run.is_callback_due = False
        if observers.callback is None:
            return False
        answer = observers.callback(run.epoch - 1, run.last_metrics())
        stops = any(self.world.gather(_is_true(answer)))
        if not model.training:  # the callback looked at it in eval() mode
            model.train()
        # A callback that stops the run may have frozen everything, and then no step can be made.
        if not stops or any(p.requires_grad for p in model.parameters()):
            self._refresh()
        run.drop_best_unless_it_fits(model)
        if observers.checkpoint:
            if not self.keep_finite():
                raise _failure("the callback left weights that are not finite", run.epoch - 1)
            observers.checkpoint.write(run)
        return stops


def _failure(what: str, epoch: int) -> FloatingPointError:
    return FloatingPointError(
        f"{what}, in epoch {epoch}. The model has its last good weights; try a lower lr"
    )
