"""A DataLoader's batches, which can only be read in order."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ..ops.generators import Generators
from .containers import unpack
from .inputs import Check, Chunk, Inputs
from .names import Names

Item = TypeVar("Item")


def seeded(start: Callable[[], Iterator[Item]], seed: int) -> Iterator[Item]:
    """An iterator whose draws from torch's generator depend on the seed and on nothing else."""
    generators = Generators(seed)
    with generators.as_global():
        items = start()
    while True:
        with generators.as_global():
            found = list(itertools.islice(items, 1))
        if not found:
            return
        yield found.pop()


class Stream:
    """`open_batch` makes `Inputs` of a batch's x, y, mask and size_factor."""

    rows = labels = None
    may_vary = True

    def __init__(
        self, name: str, loader: DataLoader[Any], open_batch: Callable[..., Inputs]
    ) -> None:
        self.name, self.loader, self.open_batch = name, loader, open_batch
        self._names: dict[str, Names | None] = {}
        self.samplers = _samplers(loader)
        self.sharder = next((s for s in self.samplers if isinstance(s, DistributedSampler)), None)

    @property
    def shuffles(self) -> bool:
        """Whether one of torch's samplers draws the order of the rows."""
        kinds = RandomSampler, SubsetRandomSampler, WeightedRandomSampler
        return any(
            isinstance(s, kinds) or getattr(s, "shuffle", None) is True for s in self.samplers
        )

    def batches(self) -> Iterator[Inputs]:
        rows = 0
        for batch in self.loader:
            inputs = self.open_batch(*unpack(f"{self.name}'s batches", batch))
            inputs.first_row, rows = rows, rows + inputs.rows
            self._names = self._names or inputs.names()
            yield inputs

    def chunks(self, size: int | None = None, check: Check | None = None) -> Iterator[Chunk]:
        """As for `Inputs`, but no chunk is larger than a batch."""
        for inputs in self.batches():
            yield from inputs.chunks(size, check)

    def names(self) -> dict[str, Names | None]:
        """Those of the first batch that was read."""
        return self._names

    def set_epoch(self, epoch: int) -> None:
        for owner in (*self.samplers, self.loader.dataset):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)

    @contextlib.contextmanager
    def generators_kept(self, seed: int | None = None) -> Iterator[None]:
        """Afterwards the loader's own generators are as they were. Meanwhile they have the seed."""
        with contextlib.ExitStack() as stack:
            for generator in own_generators(self.loader):
                stack.callback(generator.set_state, generator.get_state())
                if seed is not None:
                    generator.manual_seed(seed)
            yield

    def rows_without_padding(self) -> int | None:
        """How many of this process's rows are its own, where a DistributedSampler repeats some."""
        sharder, keep_order = self.sharder, (BatchSampler, DistributedSampler)
        if sharder is None or any(type(sampler) not in keep_order for sampler in self.samplers):
            return None
        return len(range(sharder.rank, len(sharder.dataset), sharder.num_replicas))  # type: ignore[arg-type]


def own_generators(x: Any) -> list[torch.Generator]:
    """Those that a DataLoader and its samplers were given."""
    owners = [x, *_samplers(x)] if isinstance(x, DataLoader) else []
    found = (getattr(owner, "generator", None) for owner in owners)
    return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())


def _samplers(loader: DataLoader[Any]) -> list[Any]:
    """The loader's samplers, and those that they wrap."""
    found: list[Any] = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    for sampler in found:
        for inner in getattr(sampler, "__dict__", {}).values():
            if isinstance(inner, Sampler) and not any(inner is each for each in found):
                found.append(inner)
    return found
