"""A sample of a data set's rows, for the quantiles that a FeatureSummary cannot give."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .feature_summary import exact_dtype

_ELEMENTS = 2**18  # that a sample aims at
_MOST_ROWS = 2048
_GOLDEN = (5**0.5 - 1) / 2  # its multiples, modulo 1, spread evenly and follow no short period


def _size(shape: tuple[int, ...]) -> int:
    least = 64 if len(shape) == 1 else 8  # an image's pixels are pooled
    return min(max(_ELEMENTS // int(np.prod(shape)), least), _MOST_ROWS)


class RowSample(NamedTuple):
    """The rows whose numbers have the lowest keys, however the data was cut into chunks.

    The number of rows is not known beforehand, so each part holds the keys and the rows of a chunk
    that would be in the sample if the data ended with them.
    """

    parts: tuple[tuple[np.ndarray, np.ndarray], ...]

    @staticmethod
    def of(x: Tensor, mask: Tensor | None, first_row: int) -> "RowSample":
        numbers = np.arange(first_row + 1, first_row + len(x) + 1)
        keys = numbers * _GOLDEN % 1
        (chosen,) = np.nonzero(keys * numbers < _size(x.shape[1:]))
        if not len(chosen):
            return RowSample(())
        index = torch.from_numpy(chosen).to(x.device)
        rows = x.detach()[index].to(exact_dtype(x))
        if mask is not None:
            rows = rows.where(mask[index], torch.nan)
        return RowSample(((keys[chosen], rows.cpu().numpy()),))

    def merged(self, other: "RowSample") -> "RowSample":
        return RowSample(self.parts + other.parts)

    def rows(self) -> np.ndarray:
        """`[rows, ...]`, with NaN where a value is missing."""
        keys, rows = (np.concatenate(each) for each in zip(*self.parts, strict=True))
        return rows[np.argsort(keys, kind="stable")[: _size(rows.shape[1:])]]
