"""Data for training: each epoch's batches, and each process's share of them."""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from ..data import Data, Fingerprint, Inputs, Stream
from ..data.inputs import Check, Chunk
from ..data.loaders import seeded
from ..models.core import Autoencoder
from ..ops.batches import shuffled
from ..ops.generators import Generators
from .world import World

# Every pass outside training has this seed, so that it sees the same rows in every run and process.
_FIXED_SEED = 0
_COMPARED_BATCHES = 8  # to tell whether the processes' loaders are the same
_MOST_ROWS = 2**15  # that the built-in networks get at once outside training
_ALL = slice(None)


class StepGroup(NamedTuple):
    """Consecutive steps. Each batch comes with its number of rows over all processes' mean."""

    steps: int
    batches: Iterable[tuple[Data, float]]
    rows: list[Tensor]  # for `ShuffledRows`: `[steps, batch]`, and then any odd last batch


class ShuffledRows:
    """Every process can read all rows, and takes its share of each shuffled batch."""

    def __init__(self, inputs: Inputs, batch_size: int, world: World, lone_row: bool) -> None:
        """Without `lone_row`, a last batch of one row joins the one before it."""
        self.inputs, self.batch_size, self.world = inputs, batch_size * world.size, world
        joins = not lone_row and inputs.rows > 1 and inputs.rows % self.batch_size == 1
        self.count = -(-inputs.rows // self.batch_size) - joins
        self._generators = Generators(_FIXED_SEED) if inputs.may_vary else None

    def batch_counts(self) -> dict[int, int]:
        """How many batches of each size an epoch has."""
        last = self.inputs.rows - (self.count - 1) * self.batch_size
        return collections.Counter({self.batch_size: self.count - 1}) + collections.Counter([last])

    def tensors_on(self, model: Autoencoder) -> Data | None:
        """All the data, if it is on the model's device and needs no conversion."""
        data = self.inputs.tensors()
        is_there = data and all(t.device == model.anchor.device for t in data.columns())
        return data if is_there else None

    def rows_of_tensors(self, tables: list[Tensor]) -> list[Tensor]:
        """Where the tables' rows are in `tensors_on`, which has any held-out ones as well."""
        selection = self.inputs.selection
        return tables if selection is None else [selection[table] for table in tables]

    def read(self, rows: Tensor) -> Data:
        with self._generators.as_global() if self._generators else contextlib.nullcontext():
            return self.inputs.read(rows)

    def chunks(self, check: Check | None = None, size: int | None = None) -> Iterator[Chunk]:
        """This process's share of the rows, in order. The arguments are as for `Inputs.chunks`."""
        chunks = self.inputs.chunks(size, check, self.world.share(self.inputs.rows))
        return seeded(lambda: chunks, _FIXED_SEED) if self.inputs.may_vary else chunks

    def step_groups(self, epoch: int, key: int, steps: int) -> Iterator[StepGroup]:
        n, size = self.inputs.rows, self.batch_size
        if self._generators:  # a Dataset may draw random changes to its rows
            self._generators = Generators(key - 1 - self.world.rank)
        for first in range(0, self.count, steps):
            count = min(steps, self.count - first)
            stop = n if first + count == self.count else (first + count) * size
            order = shuffled(n, key, first * size, stop)
            whole = count if order.shape[0] == count * size else count - 1
            rows = [order[: whole * size].view(whole, size)] if whole else []
            rows += [order[None, whole * size :]] if whole < count else []
            yield StepGroup(count, self._batches(rows), rows)

    def _batches(self, tables: list[Tensor]) -> Iterator[tuple[Data, float]]:
        for rows in itertools.chain(*tables):
            mine, share = self.world.batch_share(len(rows))
            yield self.read(rows[mine]), share


class LoaderBatches:
    """A DataLoader's batches. Processes split each of them only if they all get the same ones.

    `count` is the number of batches in the last whole pass of `chunks`.
    """

    def __init__(self, inputs: Stream, world: World, trains: bool) -> None:
        self.inputs, self.world, self.count = inputs, world, 0
        self.batch_size = inputs.loader.batch_size
        self.is_shared = world.size > 1 and inputs.sharder is None and self._all_agree(trains)

    def chunks(self, check: Check | None = None, size: int | None = None) -> Iterator[Chunk]:
        """Each row goes to one process, once."""
        own_rows, count = self.inputs.rows_without_padding(), 0
        with self.inputs.generators_kept(_FIXED_SEED):
            for batch in self._start(0, _FIXED_SEED):
                count += 1
                mine = self.world.share(batch.rows) if self.is_shared else _ALL
                if own_rows is not None:
                    mine = slice(max(own_rows - batch.first_row, 0))
                yield from batch.chunks(size or batch.rows, check, mine)
        self.count = count

    def step_groups(self, epoch: int, key: int, steps: int) -> Iterator[StepGroup]:
        batches = self._batches(self._start(epoch, key))
        while (first := next(batches, None)) is not None:
            yield StepGroup(
                steps, itertools.chain([first], itertools.islice(batches, steps - 1)), []
            )

    def _start(self, epoch: int, seed: int) -> Iterator[Inputs]:
        self.inputs.set_epoch(epoch)
        return (batch for batch in seeded(self.inputs.batches, seed) if batch.rows)

    def _batches(self, batches: Iterator[Inputs]) -> Iterator[tuple[Data, float]]:
        if not (self.world.size == 1 or self.is_shared or self.inputs.sharder):
            yield from self._uneven(batches)
            return
        for batch in batches:
            mine, share = self.world.batch_share(batch.rows) if self.is_shared else (_ALL, 1.0)
            yield batch.read(mine), share

    def _uneven(self, batches: Iterator[Inputs]) -> Iterator[tuple[Data, float]]:
        """A process whose shard has ended repeats its last batch, with no weight."""
        data = None
        while True:
            batch = next(batches, None)
            data, rows = (data, 0) if batch is None else (batch.read(), batch.rows)
            counts, have_data = zip(*self.world.gather((rows, data is not None)), strict=True)
            if not sum(counts):
                return
            if data is None or not all(have_data):
                raise ValueError(f"{self.inputs.name} gives one of the processes no rows at all")
            yield data, rows * self.world.size / sum(counts)

    def _all_agree(self, trains: bool) -> bool:
        """Whether the first batches are the same everywhere, from the seeds that they will have."""
        found, stream = Fingerprint(), self.inputs
        # The scan reports bad data, and does so in every process.
        with (
            contextlib.suppress(TypeError, ValueError),
            stream.generators_kept(None if trains else _FIXED_SEED),
        ):
            for batch in itertools.islice(self._start(0, _FIXED_SEED), _COMPARED_BATCHES):
                found.add(batch.read(), batch.first_row)
        return all(digests == found.digests() for digests in self.world.gather(found.digests()))


Source = ShuffledRows | LoaderBatches


def batches_for(model: Autoencoder, source: Source) -> Iterator[Data]:
    """This process's rows on the model's device, for a pass outside training.

    Networks other than MLPs get no more rows at once than in training, which is known to fit.
    """
    size = None
    if isinstance(source, ShuffledRows):
        most = min(source.inputs.chunk_size(), _MOST_ROWS)
        size = most if model.has_only_mlps else source.batch_size
    return (data.to(model.anchor.device) for data, _ in source.chunks(size=size))
