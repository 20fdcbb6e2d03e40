"""A checksum of every value of a data set, whatever holds it."""

import numpy as np
import torch
from torch import Tensor

from .batch import Data


def _mixed(words: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64 (Steele et al. 2014)."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    return words ^ (words >> np.uint64(31))


def _row_hashes(values: Tensor) -> np.ndarray:
    """Equal numbers hash alike in every dtype."""
    flat = values.detach().reshape(len(values), -1).to("cpu", torch.float64, copy=True)
    words = flat.nan_to_num_(nan=torch.inf).add_(0.0).numpy().view(np.uint64)  # -0 becomes 0
    # A product carries bits only upwards, and most numbers differ only in their upper bits.
    words ^= words >> np.uint64(32)
    weights = _mixed(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    return np.einsum("rc,c->r", words, weights)


class Fingerprint:
    """For each of x, y, mask and size_factor, a sum over the rows, which chunking cannot change."""

    def __init__(self) -> None:
        self.sums: dict[str, int] = {}

    def add(self, data: Data, first_row: int | None) -> None:
        """Without `first_row`, the order of the rows does not count. Masked values never do."""
        if not (rows := len(data.x)):
            return
        x = _row_hashes(data.x if data.mask is None else data.x.where(data.mask, 0))
        # What ties a label to its row is the row's number, or else its x.
        ties = x if first_row is None else np.arange(first_row, first_row + rows, dtype=np.uint64)
        ties = _mixed(ties + np.uint64(1))
        for role, values in data._asdict().items():
            if values is not None:
                self._add(
                    role, int(_mixed(ties + (x if role == "x" else _row_hashes(values))).sum())
                )

    def merged(self, other: "Fingerprint") -> "Fingerprint":
        both = Fingerprint()
        for role, total in (*self.sums.items(), *other.sums.items()):
            both._add(role, total)
        return both

    def digests(self) -> dict[str, str]:
        return {role: f"{total:016x}" for role, total in self.sums.items()}

    def _add(self, role: str, total: int) -> None:
        self.sums[role] = (self.sums.get(role, 0) + total) % 2**64
