"""Adam's state. `torch.optim` would take seconds to import, and cannot be recorded."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, float32, float64

from ..models.core import Autoencoder
from ..ops import checks
from ..ops.adam import Update, schedule_row
from ..reference.common import precision
from .world import World


class State(NamedTuple):
    """Under each parameter's name: its two moments `[2, *shape]`, and how many steps are in them.

    The bias correction follows that count, so a late starter begins as the others did.
    """

    moments: dict[str, Tensor]
    counts: dict[str, int]


class Optimizer:
    """`updates` has one for each parameter that learns, which stands in for its own gradient.

    If `world` is set, each step averages its gradients over those processes.
    """

    def __init__(self, model: Autoencoder) -> None:
        self.model, self.state = model, State({}, {})
        self.updates: list[Update] = []
        self.world: World | None = None
        self._names: list[str] = []  # of the parameter in each row of the schedule

    def refresh(self) -> None:
        """Moments follow a parameter that was moved or cast, and restart with a new shape."""
        rates = {
            p: group["lr"] for group in self.model.parameter_groups(1.0) for p in group["params"]
        }
        before, (moments, counts) = self.state, State({}, {})
        updates: list[Update] = []
        names = []
        for name, p in self.model.named_parameters():
            if name in before.moments and before.moments[name].shape[1:] == p.shape:
                moments[name] = before.moments[name].to(p.device, precision(p))
                counts[name] = before.counts[name]
            elif p.requires_grad:
                moments[name], counts[name] = p.new_zeros(2, *p.shape, dtype=precision(p)), 0
            if p.requires_grad:
                first, second = moments[name].unbind()
                updates.append(Update(p, p, first, second, rates[p], row=len(updates)))
                names.append(name)
        if not updates:
            raise ValueError("the model has no parameter that requires a gradient")
        self.state, self.updates, self._names = State(moments, counts), updates, names

    def schedule(self, rates: Any) -> Any:
        """Adam's schedules for the next steps, one for each of the learning rates.

        The result broadcasts to `[step, update, 2]`.
        """
        counts = list(map(self.state.counts.__getitem__, self._names))
        if counts.count(counts[0]) == len(counts):
            if len(rates) == 1:  # as in every call of TrainStep, which NumPy would slow
                return schedule_row(counts[0] + 1, float(rates[0]))
            counts = counts[:1]
        steps = np.arange(1.0, len(rates) + 1)[:, None] + counts
        return np.stack(schedule_row(steps, np.asarray(rates)[:, None]), 2)

    def count(self, updates: Iterable[Update], steps: int) -> None:
        """Notes that these updates were made `steps` times."""
        counts, names = self.state.counts, self._names
        for update in updates:
            counts[names[update.row]] += steps

    def checked(
        self, moments: Mapping[str, Tensor], counts: Mapping[str, int], origin: str
    ) -> State:
        """A copy of a saved state, on the devices and in the precisions of its parameters."""
        parameters, state = dict(self.model.named_parameters()), State({}, {})
        for name, saved in moments.items():
            if name not in parameters:
                raise ValueError(f"{origin} has Adam's moments for {name}, which the model lacks")
            p = parameters[name]
            if not isinstance(saved, Tensor) or saved.dtype not in (float32, float64):
                found = saved.dtype if isinstance(saved, Tensor) else type(saved).__name__
                raise TypeError(
                    f"Adam's moments for {name} in {origin} must be a float32 or float64 tensor, "
                    f"not {found}"
                )
            if saved.shape != (2, *p.shape):
                raise ValueError(
                    f"Adam's moments for {name} in {origin} must have shape {(2, *p.shape)}, not "
                    f"{tuple(saved.shape)}"
                )
            state.moments[name] = p.new_empty(saved.shape, dtype=precision(p)).copy_(saved.detach())
            count = counts.get(name)
            state.counts[name] = checks.count(f"the count of {name} in {origin}", count, 0)
        return state
