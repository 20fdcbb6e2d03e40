"""A GuidedVAE's representation without its attributes.

The adversaries see only z. Its noise hides much that a probe still reads from mu: tiny values in
unused coordinates, and slight differences between the classes in the others. So the unused ones are
zeroed, and the others are aligned across the classes that the guided coordinates name.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ..layers import Guidance
from .alignment import Alignment
from .weight_sample import WeightSample

_LEAST_KL = 0.1  # of a coordinate that is in use, in nats
_DOUBT = 0.1  # a class with less than this share of the likeliest one's chance counts for nothing


class Residual:
    """What is known of the training rows' codes.

    Working out the alignment takes a second or so, which `fit` should not pay for. So a sample of
    the codes is kept in memory until the alignment is first needed. `save` does not write them.
    """

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self._arrays = arrays

    @staticmethod
    def of(mu: Tensor, logvar: Tensor, guidance: Guidance, encoder: nn.Module) -> "Residual":
        head = torch.stack([guidance.slope, guidance.bias])
        tensors = {"mu": mu, "logvar": logvar, "head": head}
        arrays = {name: _array(t) for name, t in tensors.items()}
        return Residual(arrays | {"encoder": WeightSample.of(encoder).values})

    @staticmethod
    def from_tensors(tensors: Mapping[str, Tensor]) -> "Residual":
        return Residual({name: t.numpy() for name, t in tensors.items()})

    def tensors(self, n_classes: Sequence[int]) -> dict[str, Tensor]:
        """For a file."""
        return {name: torch.tensor(a, device="cpu") for name, a in self._aligned(n_classes).items()}

    def is_of(self, encoder: nn.Module) -> bool:
        """Whether the encoder still has the weights that gave the codes, up to rounding."""
        return WeightSample(self._arrays["encoder"]).matches(encoder)

    def __call__(self, mu: Tensor, n_classes: Sequence[int]) -> Tensor:
        arrays = self._aligned(n_classes)
        rest, weights = _split(_array(mu), arrays["head"], n_classes)
        result, used = np.zeros_like(rest), arrays["used"]
        result[:, used] = Alignment.from_arrays(arrays)(rest[:, used], weights)
        return torch.from_numpy(result).to(mu)

    def _aligned(self, n_classes: Sequence[int]) -> dict[str, np.ndarray]:
        if "mu" in (arrays := self._arrays):
            mu, logvar = arrays["mu"], arrays["logvar"]
            rest, weights = _split(mu, arrays["head"], n_classes)
            kl = 0.5 * (mu**2 + np.expm1(logvar) - logvar).mean(0)
            used = kl[arrays["head"].shape[1] :] > _LEAST_KL
            kept = {"head": arrays["head"], "encoder": arrays["encoder"], "used": used}
            self._arrays = kept | Alignment.of(rest[:, used], weights).arrays()
        return self._arrays


def without_unused(mu: Tensor, logvar: Tensor) -> Tensor:
    """For a model with no `Residual`. An unused coordinate keeps the prior's variance."""
    return torch.where(logvar < -2 * _LEAST_KL, mu, 0.0)


def _split(
    mu: np.ndarray, head: np.ndarray, n_classes: Sequence[int]
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The unguided coordinates, and each row's membership of each attribute's classes."""
    slope, bias = head
    logits = (slope * mu[:, : len(slope)] + bias).T
    weights = []
    for own in np.split(logits, np.cumsum(np.subtract(n_classes, 1)))[:-1]:
        chances = torch.from_numpy(np.pad(own, ((1, 0), (0, 0)))).softmax(0).numpy()
        excess = (chances - _DOUBT * chances.max(0)).clip(min=0)
        weights.append(excess / excess.sum(0))
    return mu[:, len(slope) :], weights


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float64).numpy()
