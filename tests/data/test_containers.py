"""Whatever holds the rows, `fit` and the methods give what they give for clean tensors."""

import functools
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from holders import HOLDERS, ROWS, Pairs, memmap, numbers
from scipy import sparse
from stand_ins import gpu  # noqa: F401
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from zoo import assert_same_weights

import lvae_fast as lv
from lvae_fast.data import fields, inputs
from lvae_fast.models import method_call
from lvae_fast.training import staging

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR")


@pytest.fixture
def small_chunks(monkeypatch):
    """A few dozen rows then count as too many to convert at once."""
    monkeypatch.setattr(fields, "_SMALL", 0)
    monkeypatch.setattr(staging, "_BYTES", 1400)
    monkeypatch.setattr(inputs, "_CHUNK", 16 * 30)
    monkeypatch.setattr(method_call, "_ELEMENTS", 1)
    monkeypatch.setattr(method_call, "_LEAST_ROWS", 30)


def trained(x, y=None, device="cpu", **options):
    torch.manual_seed(0)
    model = lv.CVAE(4, 2, 3, 5).to(device)
    history = lv.fit(model, x, y, epochs=2, batch_size=16, progress=False, **options)
    return model, history


def clean():
    return [torch.tensor(each) for each in numbers()]


@functools.cache
def clean_run():
    return trained(*clean(), validation=clean())


def clean_model():
    return clean_run()[0]


@pytest.mark.parametrize("holder", HOLDERS)
def test_fit_gives_the_same_weights_on_the_recorded_path(request, tmp_path, holder):
    expected, expected_history = clean_run()
    request.getfixturevalue("small_chunks")
    x, y = HOLDERS[holder](*numbers(), tmp_path)
    model, history = trained(x, y, validation=x if y is None else (x, y))
    assert history.path.kind == "recorded"
    assert_same_weights(model, expected, 1e-5)
    for name in ("loss", "val_kl"):  # the noise of validation depends on the size of a chunk
        assert history[name] == pytest.approx(expected_history[name], 1e-5)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("holder", ["lists", "mixed frame", "CSR", "Dataset"])
def test_small_data_gives_the_same_weights_on_both_paths(holder, fast):
    assert_same_weights(
        trained(*HOLDERS[holder](*numbers(), None), fast=fast)[0], clean_model(), 1e-5
    )


def test_a_gpu_gets_sparse_rows_a_chunk_at_a_time(gpu, small_chunks, monkeypatch):  # noqa: F811
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 2**40))
    model, history = trained(*HOLDERS["CSR"](*numbers(), None), device=gpu)
    assert history.path.kind == "recorded"
    assert_same_weights(model.cpu(), clean_model(), 1e-4)


class Streamed(IterableDataset):
    def __iter__(self):
        return ({"x": x, "y": y} for x, y in zip(*numbers(), strict=True))


LOADERS = {
    "loader": lambda x, y, _: (DataLoader(Pairs(x, y), 30), None),
    "stream": lambda *_: (Streamed(), None),
}


@pytest.mark.parametrize("holder", HOLDERS | LOADERS)
def test_every_method_takes_what_fit_takes(small_chunks, monkeypatch, tmp_path, holder):
    monkeypatch.setattr(sys.modules["lvae_fast.evaluation.evaluate"], "_LEAST_SAMPLES", 1)
    x, y = (HOLDERS | LOADERS)[holder](*numbers(), tmp_path)
    model, (clean_x, clean_y) = clean_model(), clean()
    mu, logvar = model.encode(x, y)
    torch.testing.assert_close((mu, logvar), model.encode(clean_x, clean_y))
    assert mu.requires_grad == (isinstance(x, torch.Tensor) and x.layout is torch.strided)
    torch.testing.assert_close(model.transfer(x, y, 2), model.decode(mu, 2))
    scores = (
        model.log_likelihood(*data, 2, generator=torch.Generator()) for data in ((x, y), clean())
    )
    torch.testing.assert_close(*scores)
    found, expected = lv.evaluate(model, x, y), lv.evaluate(model, clean_x, clean_y)
    assert found.rows == ROWS and found.kl == pytest.approx(expected.kl)
    np.testing.assert_allclose(found.classes[2].data_mean, clean_x[clean_y == 2].double().mean(0))
    fresh = lv.CVAE(4, 2, 3, 5)
    fresh.set_statistics(x, y)
    torch.testing.assert_close(*(m.observation.scaling.state_dict() for m in (fresh, model)))


@pytest.mark.parametrize("holder", ["lists", "nullable frame", "CSR", "torch COO", "Dataset"])
def test_forward_and_train_step_take_it_too(holder):
    def stepped(x, y):
        torch.manual_seed(0)
        (model := lv.CVAE(4, 2, 3, 5)).set_statistics(*clean())
        step = lv.TrainStep(model)
        step(x, y), step(x, y)
        return model(x, y, seed=0).loss

    torch.testing.assert_close(stepped(*HOLDERS[holder](*numbers(), None)), stepped(*clean()))


def test_each_row_keeps_its_own_target_and_size_factor_across_chunks(small_chunks):
    (x, y), scale = numbers(), np.linspace(1, 3, ROWS)
    model = lv.CVAE(4, 2, 3, 5, "poisson")
    found = model.transfer(sparse.csr_array(x), y, 2 - y, size_factor=scale)
    x, y, scale = map(torch.tensor, (x, y, scale))
    z = model.encode(x, y, size_factor=scale)[0]
    torch.testing.assert_close(found, model.decode(z, 2 - y, size_factor=scale))
    with pytest.raises(ValueError, match="target has 5 rows, but x has 70"):
        model.transfer(x.numpy(), y, y[:5])


def test_evaluate_reads_a_shuffling_loader_by_its_own_seed():
    model, loader = clean_model(), DataLoader(Pairs(*numbers()), 16, shuffle=True)
    state = torch.get_rng_state()
    first = lv.evaluate(model, loader).nll
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert lv.evaluate(model, loader).nll == first
    with pytest.raises(ValueError, match="DataLoader that shuffles"):
        lv.evaluate(model, loader, factors=numbers()[0])


def test_an_array_of_latents_gets_results_with_no_graph():
    model, z = lv.UnsupervisedGuidedVAE((4, 4), 6, 5), np.ones((2, 6))
    for method in (model.decode, model.template):
        assert method(torch.tensor(z)).requires_grad and not method(z).requires_grad


def test_no_rows_give_an_empty_result():
    model = clean_model()
    assert model.encode(np.zeros((0, 4)), np.zeros(0))[0].shape == (0, 2)
    assert model.sample([]).shape == model.sample(np.int8(1), 0).shape == (0, 4)


@pytest.mark.parametrize("rows", [1, 2, 4, 30])
def test_a_list_in_validation_is_rows_or_parts(rows):
    (x, y), options = numbers(), {"epochs": 1, "seed": 0, "progress": False}

    def score(model, validation):
        return lv.fit(model, x, y, validation=validation, lr=0, **options)["val_loss"]

    plain, conditional = lv.VAE(4, 2), lv.CVAE(4, 2, 3)
    assert score(plain, x[:rows].tolist()) == score(plain, list(x[:rows])) == score(plain, x[:rows])
    parts = x[:rows], y[:rows]
    assert (
        score(conditional, [part.tolist() for part in parts])
        == score(conditional, dict(zip("xy", parts, strict=True)))
        == score(conditional, parts)
    )


@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_array, lambda x: Pairs(x, x)])
@pytest.mark.parametrize("fast", [True, False])
def test_a_share_is_held_out_from_training_and_from_the_statistics(small_chunks, hold, fast):
    def run(x, model=None, **options):
        torch.manual_seed(0)
        model = model or lv.VAE(1, 1, 4)
        return model, lv.fit(model, x, epochs=2, batch_size=8, progress=False, fast=fast, **options)

    x, seen = np.arange(50.0)[:, None], {True: set(), False: set()}
    watched = lv.VAE(1, 1, 4)
    watched.register_forward_pre_hook(lambda m, a: seen[m.training].update(a[0].flatten().tolist()))
    run(x, watched, validation=0.2)
    assert len(seen[False]) == 10 and seen[True] == set(range(50)) - seen[False]
    assert seen[False] not in (set(range(10)), set(range(40, 50)))
    kept, left = (np.array(sorted(seen[training]))[:, None] for training in (True, False))
    (model, history), (expected, scores) = run(hold(x), validation=0.2), run(kept, validation=left)
    assert_same_weights(model, expected, 1e-5)
    assert history["val_loss"] == pytest.approx(scores["val_loss"], 1e-5)


@pytest.mark.parametrize(
    ("x", "share", "message"),
    [
        (np.ones((9, 1)), 1, "between 0 and 1"),
        (np.ones((9, 1)), 0.99, "leaves none of the 9 rows"),
        (DataLoader(torch.ones(9, 1)), 0.5, "share of a DataLoader"),
    ],
)
def test_a_share_that_cannot_be_held_out(x, share, message):
    with pytest.raises(ValueError, match=message):
        lv.fit(lv.VAE(1, 1), x, epochs=1, validation=share)


def test_a_datasets_random_rows_are_new_in_each_epoch_and_follow_the_seed():
    class Noisy(TensorDataset):
        def __getitem__(self, row):
            drawn.append(noise := torch.rand(1))
            return noise

    def run():
        drawn.clear()
        lv.fit(lv.VAE(1, 1), Noisy(torch.ones(20)), epochs=2, seed=1, progress=False)
        return torch.cat(drawn[-40:])

    drawn = []
    assert torch.equal(first := run(), run()) and len(first.unique()) == 40


@pytest.mark.parametrize("kind", ["sparse", "frame", "memmap"])
def test_large_data_is_never_converted_whole(monkeypatch, tmp_path, kind):
    """NumPy does all the converting, and tracemalloc sees its arrays."""
    monkeypatch.setattr(fields, "_SMALL", 2**16)
    monkeypatch.setattr(staging, "_BYTES", 2**18)
    monkeypatch.setattr(inputs, "_CHUNK", 2**15)
    monkeypatch.setattr(method_call, "_ELEMENTS", 2**15)
    x = np.random.default_rng(0).poisson(0.05, (12_000, 100))
    held = {
        "sparse": lambda: sparse.csr_array(x),
        "frame": lambda: pd.DataFrame(x).astype({0: "bool", 1: "f4"}),
        "memmap": lambda: memmap(x, ">f8", tmp_path),
    }[kind]()
    model = lv.VAE(100, 2, 4, "poisson")
    tracemalloc.start()
    try:
        lv.fit(model, held, epochs=1, validation=0.1, progress=False)
        model.encode(held)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 4
