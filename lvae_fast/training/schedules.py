"""How beta and the learning rate change over a run."""

from collections.abc import Callable

import numpy as np

from ..ops import checks


def linear_beta(epochs: int, end: float = 1.0, start: float = 0.0) -> Callable[[int], float]:
    """A beta that goes from `start` to `end` over the first `epochs` epochs, and stays there."""
    checks.count("epochs", epochs)
    return lambda epoch: start + (end - start) * min(epoch / epochs, 1.0)


def cyclical_beta(period: int, end: float = 1.0, ramp: float = 0.5) -> Callable[[int], float]:
    """A beta that rises from 0 to `end` over the first `ramp` of every `period` epochs."""
    checks.count("period", period)
    if not 0 < ramp <= 1:
        raise ValueError(f"ramp must be above 0 and at most 1, not {ramp}")
    return lambda epoch: end * min(epoch % period / (ramp * period), 1.0)


def learning_rates(first: int, count: int, total: int, lr: float, decay: float) -> np.ndarray:
    """For `count` steps after the `first`. They fall to 0 over the last `decay` of `total`."""
    left = np.maximum(total - np.arange(first, first + count, dtype=np.float64), 0)
    return lr * np.minimum(left / max(decay * total, 1), 1)
