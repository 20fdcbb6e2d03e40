"""Tells whether a network has been trained since something was worked out from it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn

_DRIFT = 0.02  # of the weights, relative to their norm, beyond which it is another network


class WeightSample(NamedTuple):
    """A few of each parameter's values."""

    values: np.ndarray

    @staticmethod
    def of(network: nn.Module) -> "WeightSample":
        starts = [p.detach().flatten()[:64] for p in network.parameters()]
        values = torch.cat(starts) if starts else torch.zeros(0, device="cpu")
        return WeightSample(values.to("cpu", torch.float64).numpy())

    def matches(self, network: nn.Module) -> bool:
        """Whether the network still has these weights, up to rounding."""
        now, norm = WeightSample.of(network).values, np.linalg.norm
        if now.shape != self.values.shape:
            return False
        return bool(norm(now - self.values) <= _DRIFT * norm(self.values))
