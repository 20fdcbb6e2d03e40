"""A checkpoint knows every value of its data, and nothing of what held it."""

import random

import numpy as np
import pandas as pd
import pytest
import torch
from holders import HOLDERS, ROWS, Pairs, numbers
from torch.utils.data import DataLoader, IterableDataset

import lvae_fast as lv
from lvae_fast.data import inputs

X, Y = numbers()
MASK, SCALE = X != 3, np.linspace(1, 2, ROWS)


def run(path, x, y=None, epochs=1, **options):
    """The epochs that were trained."""
    model, trained = lv.CVAE(4, 2, 3, 5, "poisson"), []
    options |= {"checkpoint": path / "run", "callback": lambda epoch, _: trained.append(epoch)}
    lv.fit(model, x, y, epochs=epochs, progress=False, **options)
    return trained


def last_changed(values):
    values = values.copy()
    values.reshape(-1)[-1] = not values.reshape(-1)[-1] if values.dtype != float else 3
    return values


@pytest.mark.parametrize(
    ("changes", "argument"),
    [
        ({"x": last_changed(X)}, "x"),
        ({"x": X[:, ::-1], "mask": MASK[:, ::-1]}, "x"),
        ({"x": X + 1e-9}, "x"),
        ({"y": last_changed(Y)}, "y"),
        ({"y": Y[::-1]}, "y"),
        ({"mask": MASK & (X != 0)}, "mask"),
        ({"size_factor": last_changed(SCALE)}, "size_factor"),
        ({"validation": (X, last_changed(Y), None, SCALE)}, "validation"),
    ],
)
def test_one_other_value_anywhere_is_refused(monkeypatch, tmp_path, changes, argument):
    monkeypatch.setattr(inputs, "_CHUNK", 16 * 9)
    data = {"x": X, "y": Y, "mask": MASK, "size_factor": SCALE, "validation": (X, Y, None, SCALE)}
    run(tmp_path, **data)
    with pytest.raises(ValueError, match=f"data in {argument} "):
        run(tmp_path, **data | changes)


@pytest.mark.parametrize(
    "holder", ["half", "lists", "frame", "CSC", "big-endian memmap", "Dataset"]
)
def test_the_same_values_in_another_container_resume(monkeypatch, tmp_path, holder):
    run(tmp_path, pd.DataFrame(X).add_prefix("gene "), Y, validation=0.2)
    monkeypatch.setattr(inputs, "_CHUNK", 16 * 9)
    assert run(tmp_path, *HOLDERS[holder](X, Y, tmp_path), epochs=2, validation=0.2) == [1]


def test_values_under_the_mask_do_not_count(tmp_path):
    run(tmp_path, X, Y, mask=MASK)
    assert run(tmp_path, np.where(MASK, X, np.nan), Y, 2, mask=MASK) == [1]


class Stream(IterableDataset):
    """Python's generator is one that no seed of `fit`'s reaches."""

    def __init__(self, y, noise=0):
        self.y, self.noise = y, noise

    def __iter__(self):
        rows = random.sample(range(ROWS), ROWS)
        return ((X[row] + self.noise * random.random(), self.y[row]) for row in rows)


@pytest.mark.parametrize(
    "loader",
    [
        lambda y: DataLoader(Pairs(X, y), 16, shuffle=True, drop_last=True),
        lambda y: DataLoader(
            Pairs(X, y),
            16,
            True,
            drop_last=True,
            generator=torch.Generator().manual_seed(random.getrandbits(30)),
        ),
        lambda y: DataLoader(Stream(y), 16),
    ],
)
def test_a_loader_is_known_by_its_rows_in_any_order(tmp_path, loader):
    run(tmp_path, loader(Y))
    with pytest.raises(ValueError, match="data in y"):
        run(tmp_path, loader(Y[::-1].copy()))
    assert run(tmp_path, loader(Y), epochs=2) == [1]


def test_a_loader_that_never_repeats_can_still_resume(tmp_path):
    run(tmp_path, DataLoader(Stream(Y, noise=1), 16))
    assert run(tmp_path, DataLoader(Stream(Y, noise=1), 16), epochs=2) == [1]
