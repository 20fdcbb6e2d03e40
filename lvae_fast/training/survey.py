"""The passes over a whole data set: before training, for validation, and after training."""

import contextlib
import functools
import itertools
import zlib
from collections.abc import Iterator

import torch

from ..data import Data, Fingerprint, Stream
from ..data.inputs import Chunk
from ..likelihoods.summary import Summary, merge
from ..models.core import Autoencoder
from ..models.modes import mode
from ..ops.checks import BadValue
from .objective import Objective
from .sources import Shuffled, Source

_MOST_ROWS = 2**15  # that the built-in networks get at once


class Survey:
    """Checks every value of a source, and gathers the statistics that the model still lacks.

    Attributes:
        rows, steps: of an epoch.
        digests: if `fingerprinted`, of every value of x, y, mask and size_factor.
        checksum: of the first rows, which is all that a checkpoint of format 1 knows of its data.
    """

    def __init__(
        self, model: Autoencoder, source: Source, name: str = "x", fingerprinted: bool = False
    ) -> None:
        self.model, wanted = model, model.unset_statistics() if name == "x" else []
        self.rows = self.checksum = 0
        found: dict[str, Summary] = {}
        start: dict[str, str] = {}
        fingerprint, error = Fingerprint(), None
        try:
            for piece in source.pieces(lambda data: model.check_values(*data)):
                data, first_row = piece
                found = merge(found, model.summarize(*data, first_row=first_row, parts=wanted))
                if fingerprinted:
                    _add(fingerprint, piece, source)
                    start = start or fingerprint.digests()
                if fingerprinted and not self.rows and isinstance(source, Shuffled):
                    first = data.x[:64].detach().float().nan_to_num()
                    self.checksum = zlib.crc32(first.cpu().numpy().tobytes())
                self.rows += len(data.x)
        except (TypeError, ValueError) as found_error:  # one process's bad row must stop them all
            error = found_error
        shares = source.world.gather((error, source.count, self.rows, found))
        errors, steps, rows, summaries = zip(*shares, strict=True)
        for error in filter(None, errors):
            if name == "x" or isinstance(error, BadValue) or name in str(error):
                raise error
            raise type(error)(f"in {name}, {error}") from None
        self.rows, self.steps = sum(rows), max(steps)
        if not self.rows:
            raise ValueError(f"{name} has no rows")
        self.summaries = functools.reduce(merge, summaries)
        self.digests = _repeatable(source, fingerprint, start) if fingerprinted else {}

    def set_statistics(self) -> None:
        self.model.apply_statistics(self.summaries)


def _add(fingerprint: Fingerprint, piece: Chunk, source: Source) -> None:
    fingerprint.add(piece.data, None if isinstance(source.inputs, Stream) else piece.first_row)


def _repeatable(source: Source, found: Fingerprint, start: dict[str, str]) -> dict[str, str]:
    """All processes' digests; "random" for data that differs at each reading, whatever the seed.

    `start` has the digests of this process's first piece.
    """

    def read_again(pieces: int | None) -> Fingerprint:
        again = Fingerprint()
        with contextlib.closing(source.pieces()) as all_pieces:  # type: ignore[type-var]
            for piece in itertools.islice(all_pieces, pieces):
                _add(again, piece, source)
        return again

    def total(own: Fingerprint) -> dict[str, str]:
        return functools.reduce(Fingerprint.merged, source.world.gather(own)).digests()

    digests = total(found)
    if not source.inputs.may_vary or all(source.world.gather(read_again(1).digests() == start)):
        return digests
    return digests if total(read_again(None)) == digests else dict.fromkeys(digests, "random")


def _batches(model: Autoencoder, source: Source) -> Iterator[Data]:
    """Networks other than MLPs get no more rows at once than in training, which is known to fit."""
    size = None
    if isinstance(source, Shuffled):
        most = min(source.inputs.chunk_size(), _MOST_ROWS)
        size = most if model.has_only_mlps else source.batch_size
    return (data.to(model.anchor.device) for data, _ in source.pieces(size=size))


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
