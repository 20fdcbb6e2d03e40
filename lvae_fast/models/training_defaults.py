from collections.abc import Callable
from typing import NamedTuple


class TrainingDefaults(NamedTuple):
    """What `fit` uses for the arguments that it is not given. `for_data` chooses them."""

    lr: float = 1e-3
    batch_size: int = 128
    warmup_epochs: int = 0
    """Over which beta rises to 1. A short run warms up for half of its epochs."""

    def beta(self, epochs: int) -> Callable[[int], float]:
        """Each epoch's beta in a run of that length."""
        warmup = min(self.warmup_epochs, epochs // 2)
        return lambda epoch: min((epoch + 1) / (warmup + 1), 1.0)
