"""Where a run stands between epochs."""

import dataclasses
import math

from torch import Tensor, nn


@dataclasses.dataclass
class RunState:
    seed: int
    epoch: int = 0  # how many are done
    step: int = 0
    history: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    is_callback_due: bool = False  # the last epoch's callback has not returned yet
    # For early stopping: the best weights since the epoch in which the model got its shapes.
    best: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    best_since: int = 0

    def finish_epoch(self, metrics: dict[str, float], keep_best_of: nn.Module | None) -> None:
        for name, value in metrics.items():
            self.history.setdefault(name, []).append(value)
        self.epoch += 1
        if keep_best_of is not None and self.epochs_since_best() == 0:
            self.best = {name: t.clone() for name, t in keep_best_of.state_dict().items()}

    def last_metrics(self) -> dict[str, float]:
        return {name: values[-1] for name, values in self.history.items()}

    def epochs_since_best(self) -> int:
        losses = self.history.get("val_loss", [])[self.best_since :]
        losses = [math.inf if math.isnan(loss) else loss for loss in losses]
        return len(losses) - 1 - losses.index(min(losses)) if losses else 0

    def drop_best_unless_it_fits(self, model: nn.Module) -> None:
        """A callback may have widened the model, or added a layer."""
        if self.best and _shapes(self.best) != _shapes(model.state_dict()):
            self.best, self.best_since = {}, self.epoch


def _shapes(state: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: t.shape for name, t in state.items()}
