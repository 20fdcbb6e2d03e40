"""A table's real rows beside samples for the same conditions: each column, and each pair."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import Data, Table
from ..data.columns import NumberColumn
from ..models.batch import as_conditions
from ..models.condition import Classes
from ..models.core import Autoencoder
from ..models.generation import generate
from .report import ColumnReport, PairReport

_GROUPS = 10  # of a column's classes in a pair's joint table, and then one for missing cells
_MOST_PAIRED_COLUMNS, _WORST_PAIRS = 200, 10


class TableComparison:
    """Counts the classes of the real rows and of two sets of samples, a chunk at a time.

    The second set differs from the first by chance alone, which gives each distance its yardstick.
    """

    def __init__(self, model: Autoencoder, form: Table, generator: torch.Generator) -> None:
        self.model, self.columns, self.generator = model, form.columns, generator
        self.places = np.argsort(form.sources[: len(form.columns)])
        self.counts = [np.zeros((3, len(column.counts) + 1)) for column in form.columns]
        paired = form.columns[:_MOST_PAIRED_COLUMNS]
        self.names = [column.name for column in paired]
        self.groups = [_groups(c.counts, isinstance(c, NumberColumn)) for c in paired]
        if isinstance(model.condition, Classes):
            counts, names = model.condition.counts, model.schema.y and model.schema.y.names
            self.names += names or (
                ["y"] if len(counts) == 1 else [f"y[{i}]" for i in range(len(counts))]
            )
            self.groups += [_groups(np.ones(count), True) for count in counts]
        width = len(self.names) * (_GROUPS + 1)
        self.joint = torch.zeros(3, width, width, dtype=torch.float64, device="cpu")

    def add(self, data: Data) -> None:
        model, rows = self.model, len(data.x)
        c = as_conditions(model, data.y, rows)
        samples = [generate(model, rows, c, None, True, self.generator) for _ in range(2)]
        counted = (
            np.ones((rows, len(self.places)), bool) if data.mask is None else self._own(data.mask)
        )
        for which, x in enumerate([data.x, *samples]):
            codes = list(np.nan_to_num(self._own(x), nan=-1).astype(int).T)  # missing is the last
            for counts, own, flags in zip(self.counts, codes, counted.T, strict=True):
                size = counts.shape[1]
                counts[which] += np.bincount(own[flags] % size, minlength=size)
            codes, flags = codes[:_MOST_PAIRED_COLUMNS], counted[:, :_MOST_PAIRED_COLUMNS]
            if isinstance(model.condition, Classes) and c is not None:
                codes += list(c.reshape(rows, -1).long().cpu().numpy().T)
            groups = np.stack([each[own] for each, own in zip(self.groups, codes, strict=True)], 1)
            marks = groups[:, :, None] == np.arange(_GROUPS + 1)
            marks[:, : flags.shape[1]] &= flags[:, :, None]
            one_hot = torch.from_numpy(marks).flatten(1).float()
            self.joint[which] += one_hot.T @ one_hot

    def column_reports(self) -> list[ColumnReport]:
        reports = []
        for column, counts in zip(self.columns, self.counts, strict=True):
            real, sampled, again = _shares(counts[:, :-1], 1)
            distance = _largest_gap if isinstance(column, NumberColumn) else _total_variation
            missing = _shares(counts, 1)[:, -1]
            reports.append(
                ColumnReport(
                    column.name,
                    float(distance(real - sampled)),
                    float(distance(again - sampled)),
                    data_missing=float(missing[0]),
                    sample_missing=float(missing[1]),
                    data_classes=int(np.count_nonzero(real)),
                    sample_classes=int(np.count_nonzero(sampled)),
                )
            )
        return reports

    def pair_reports(self) -> list[PairReport]:
        """The pairs whose distance is the furthest above chance."""
        size = len(self.names)
        tables = self.joint.numpy().reshape(3, size, _GROUPS + 1, size, _GROUPS + 1).swapaxes(2, 3)
        real, sampled, again = _shares(tables.reshape(3, size, size, -1), 3)
        distance, chance = _total_variation(real - sampled), _total_variation(again - sampled)
        own = min(len(self.columns), _MOST_PAIRED_COLUMNS)
        pairs = [pair for pair in itertools.combinations(range(size), 2) if pair[0] < own]
        pairs.sort(key=lambda pair: chance[pair] - distance[pair])
        return [
            PairReport((self.names[i], self.names[j]), float(distance[i, j]), float(chance[i, j]))
            for i, j in pairs[:_WORST_PAIRS]
        ]

    def _own(self, codes: Tensor) -> np.ndarray:
        """In the order of the user's columns, without the indicators."""
        return codes.cpu().numpy()[:, self.places]


def _groups(counts: np.ndarray, is_ordered: bool) -> np.ndarray:
    """Each class's group: a number's deciles, or the most frequent categories and the rest."""
    groups = np.minimum(np.arange(len(counts)), _GROUPS - 1)
    if is_ordered and len(counts) > _GROUPS:
        groups = ((np.cumsum(counts) - counts / 2) / counts.sum() * _GROUPS).astype(int)
    return np.append(groups, _GROUPS)


def _shares(counts: np.ndarray, axis: int) -> np.ndarray:
    return counts / np.maximum(counts.sum(axis, keepdims=True), 1)


def _total_variation(difference: np.ndarray) -> Any:
    return abs(difference).sum(-1) / 2


def _largest_gap(difference: np.ndarray) -> Any:
    """The Kolmogorov-Smirnov distance, at the bins' edges."""
    return abs(difference.cumsum()).max()
