"""The passes over a whole data set: before training, for validation, and after training."""

import functools
import zlib
from collections.abc import Iterator

import torch

from ..likelihoods.summary import Summary, merge
from ..models.core import Autoencoder
from ..models.modes import mode
from .objective import Objective
from .sources import Data, InMemory, Source

_MOST_ROWS = 2**15  # that the built-in networks get at once


class Survey:
    """Checks every value of a source, and gathers the statistics that the model still lacks."""

    def __init__(self, model: Autoencoder, source: Source, name: str = "x") -> None:
        self.model, wanted = model, model.unset_statistics() if name == "x" else []
        self.rows = pieces = self.checksum = 0
        found: dict[str, Summary] = {}
        error = None
        try:
            for data in source.pieces():
                first_row = source.first_row() + self.rows
                model.check_values(*data, name=name, first_row=first_row)
                found = merge(found, model.summarize(*data, first_row=first_row, parts=wanted))
                if not pieces and isinstance(source, InMemory):
                    self.checksum = zlib.crc32(
                        data.x[:64].float().nan_to_num().cpu().numpy().tobytes()
                    )
                self.rows, pieces = self.rows + len(data.x), pieces + 1
        except ValueError as found_error:  # one process's bad row must stop them all
            error = found_error
        self.steps = source.steps(pieces)
        shares = source.world.gather((error, self.steps, self.rows, found))
        errors, steps, rows, summaries = zip(*shares, strict=True)
        for error in filter(None, errors):
            raise error
        if len(set(steps)) > 1:
            raise ValueError(f"{name} must give every process as many batches, not {list(steps)}")
        self.rows = sum(rows)
        if not self.rows:
            raise ValueError(f"{name} has no rows")
        self.summaries = functools.reduce(merge, summaries)

    def set_statistics(self) -> None:
        self.model.apply_statistics(self.summaries)


def _batches(model: Autoencoder, source: Source) -> Iterator[Data]:
    """The user's networks get no more rows at once than in training, which is known to fit."""
    for data in source.pieces():
        size = len(data.x)
        if isinstance(source, InMemory):
            size = source.batch_size if model.own_networks else _MOST_ROWS
        for first in range(0, len(data.x), max(size, 1)):
            yield data.part(slice(first, first + size)).to(model.anchor.device)


@torch.no_grad()
def validate(objective: Objective, source: Source, beta: float) -> dict[str, float]:
    """The mean of each metric."""
    model, rows, sums = objective.model, 0, []
    with mode(model, training=False):
        for data in _batches(model, source):
            sums.append(torch.stack(objective(model, data, beta)) * len(data.x))
            rows += len(data.x)
    totals = torch.stack(sums).cpu().double().sum(0) if sums else 0.0
    means = source.world.total(totals) / source.world.total(rows)
    return dict(zip(model.metric_names, means.tolist(), strict=True))


@torch.no_grad()
def finish(model: Autoencoder, source: Source) -> None:
    """Lets the model set whatever depends on its final weights."""
    with mode(model, training=False):
        model.finish_training(lambda: _batches(model, source), source.world.total)
