"""Run by two_processes.py: however a loader is sharded, each row is used once."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

import lvae_fast as lv

ROWS = 23
X = torch.arange(float(ROWS))[:, None]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class ShuffledAsItGoes(IterableDataset):
    def __iter__(self):
        for part in X.split(6):
            yield from part[torch.randperm(len(part))]


def from_both(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def loaders(rank):
    own = X[:15] if rank == 0 else X[15:]  # four batches in one process, and two in the other
    return {
        "nested sampler": DataLoader(
            X, batch_sampler=BatchSampler(DistributedSampler(X), 4, False)
        ),
        "sharded stream": DataLoader(Stream(own), 4),
        "bare sharded stream": Stream(X[rank::2]),
        "own rows": DataLoader(own, 4, shuffle=True),
        "same stream": DataLoader(Stream(X), 6),
        "same stream that draws": DataLoader(ShuffledAsItGoes(), 6),
        "shuffled": DataLoader(X, 6, shuffle=True),
        "same generator": DataLoader(X, 6, True, generator=torch.Generator().manual_seed(3)),
    }


def rows_used(loader, validation):
    def watch(module, inputs):
        seen[module.training].extend(inputs[0].flatten().tolist())

    torch.manual_seed(dist.get_rank())
    model, seen = lv.VAE(1, 1, 4), {True: [], False: []}
    model.register_forward_pre_hook(watch)
    lv.fit(model, loader, epochs=1, batch_size=4, validation=validation, progress=False)
    torch.testing.assert_close(*from_both(model.state_dict()), rtol=0, atol=0)
    return model, *(sorted(itertools.chain(*from_both(seen[each]))) for each in (True, False))


def every_row_is_used_once():
    everything, rank = list(range(ROWS)), dist.get_rank()
    (expected := lv.VAE(1, 1, 4)).set_statistics(X)
    for name, loader in loaders(rank).items():
        model, trained, scored = rows_used(loader, loader)
        assert scored == everything, name
        # The sampler pads its shards, and a process whose shard has ended repeats a batch.
        extra = {"nested sampler": 1, "sharded stream": 8, "own rows": 8}.get(name, 0)
        assert sorted(set(trained)) == everything and len(trained) == ROWS + extra, name
        torch.testing.assert_close(*(m.observation.scaling.state_dict() for m in (model, expected)))
    apart = DataLoader(X, 6, True, generator=torch.Generator().manual_seed(rank))
    assert rows_used(X, apart)[2] == everything
    _, trained, scored = rows_used(X, 0.3)
    assert len(scored) == 7 and sorted(trained + scored) == everything


def a_repeated_batch_has_no_weight():
    """With no noise, the run is one process's on the joined batches."""

    class Quiet(lv.VAE):
        def forward(self, x, y, beta):
            return super().forward(x, y, beta, eps=torch.zeros(len(x), 1))

    def fresh():
        torch.manual_seed(0)
        (model := Quiet(1, 1, 4)).set_statistics(X)
        return model

    shards = [[X[:4], X[4:8], X[8:11]], [X[11:13]]]
    loader = DataLoader(shards[dist.get_rank()], None)
    history = lv.fit(model := fresh(), loader, epochs=1, decay=0, lr=0.1, progress=False)
    step, total = lv.TrainStep(expected := fresh(), lr=0.1), 0
    for batch in (torch.cat([X[:4], X[11:13]]), X[4:8], X[8:11]):
        total += len(batch) * step(batch)["loss"].item()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-4)
    assert history["loss"] == pytest.approx([total / 13], 1e-4)


def main():
    every_row_is_used_once()
    a_repeated_batch_has_no_weight()
    with pytest.raises(ValueError, match="one of the processes no rows"):
        lv.fit(lv.VAE(1, 1), Stream(X[: 5 * dist.get_rank()]), epochs=1, progress=False)
