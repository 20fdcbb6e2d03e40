"""Count models follow the scale of the data, and not that of the size factors."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from torch import nn

import lvae_fast as lv

COUNTS = ["poisson", "negative_binomial"]


def fit(model, *data, epochs=30, **options):
    return lv.fit(model, *data, epochs=epochs, seed=0, progress=False, **options)


@pytest.fixture
def cells():
    """Counts and their rows' totals."""
    rng = np.random.default_rng(0)
    shares = np.exp(rng.normal(size=(200, 2)) @ rng.normal(0, 0.5, (2, 12)) + rng.normal(size=12))
    x = torch.tensor(rng.poisson(shares * rng.lognormal(4, 0.5, (200, 1))))
    return x, x.sum(1).float()


@pytest.mark.parametrize("likelihood", COUNTS)
@pytest.mark.parametrize("mean", [0.5, 100, 1000])
def test_samples_have_their_classes_means(likelihood, mean):
    c = torch.arange(1000) % 2
    x = torch.poisson(mean * (1 + c[:, None]) * torch.ones(10))
    fit(model := lv.CVAE(10, 2, 2, 64, likelihood), x, c, epochs=50)
    means = [model.sample(k, n=1000).mean().item() for k in (0, 1)]
    assert means == pytest.approx([mean, 2 * mean], rel=0.1)


def test_ones_own_decoder_starts_at_the_datas_scale(cells):
    x, _ = cells
    fit(model := lv.VAE(12, 2, likelihood="poisson", decoder=nn.Linear(2, 12)), x, epochs=0)
    model.decoder.bias.data.zero_()
    torch.testing.assert_close(model.decode(torch.zeros(1, 2))[0], x.float().mean(0))


@pytest.mark.parametrize("likelihood", COUNTS)
@pytest.mark.parametrize("masked", [False, True])
def test_any_multiple_of_the_size_factors_gives_the_same_model(cells, likelihood, masked):
    (x, totals), results = cells, []
    mask = torch.rand(x.shape) < 0.8 if masked else None
    for size_factor in (totals, totals / totals.mean(), totals * 1e-9):
        torch.manual_seed(0)
        model = lv.VAE(12, 2, 16, likelihood)
        history = fit(model, x, size_factor=size_factor, mask=mask, epochs=5)
        mu = model.encode(x, size_factor=size_factor)[0]
        rows = model.decode(mu, size_factor=size_factor), model.decode(mu)
        results.append((torch.tensor(history["loss"]), mu, *rows))
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("training", ["fit", "second fit", "TrainStep", "loop"])
def test_a_model_trained_with_size_factors_needs_them(cells, tmp_path, training):
    (x, totals), y = cells, torch.arange(200) % 2
    model = lv.GuidedVAE(12, 2, 1, 8, "poisson")
    if training != "fit":
        fit(model, x, y, epochs=1)
    if training == "TrainStep":
        lv.TrainStep(model)(x, y, size_factor=totals / totals.mean())
    elif training == "loop":
        model.train()(x, y, size_factor=totals / totals.mean())
    else:
        assert fit(model, x, y, size_factor=totals, epochs=1)["loss"][0] < 2000
    model.save(tmp_path / "model")
    for each in (model, lv.load(tmp_path / "model")):
        for call in (
            lambda m: m(x, y),
            lambda m: m.encode(x),
            lambda m: m.edit(x, 0, True),
            lambda m: m.log_likelihood(x),
            lambda m: lv.evaluate(m, x, y),
            lambda m: lv.TrainStep(m)(x, y),
            lambda m: fit(m, x, y),
        ):
            with pytest.raises(ValueError, match="size_factor is required"):
                call(each)


def test_validation_needs_size_factors_if_training_has_them(cells):
    (x, totals), model = cells, lv.VAE(12, 2, 8, "poisson")
    before = model.decoder[0].weight.clone()
    with pytest.raises(ValueError, match=r"validation.*size_factor"):
        fit(model, x, size_factor=totals, validation=x[:20])
    assert torch.equal(model.decoder[0].weight, before)
    fit(model, x, validation=x[:20], epochs=1)


@pytest.fixture(scope="module")
def libraries():
    """A sparse matrix whose second class is sequenced three times as deeply, and its model."""
    rng, c = np.random.default_rng(0), np.arange(512) % 2
    depth = (1 + 2 * c) * rng.lognormal(0, 0.3, 512)
    x = scipy.sparse.csr_matrix(rng.poisson(depth[:, None] * rng.gamma(1, 5, 20)))
    torch.manual_seed(0)
    model = lv.CVAE.for_data(x, c)
    assert fit(model, x, c, epochs=60).path.kind == "recorded"
    return model, x, c


def row_totals(rows):
    return np.asarray(rows.sum(1)).ravel()


def test_samples_are_sparse_and_have_their_classes_library_sizes(libraries, tmp_path):
    model, x, c = libraries
    model.save(tmp_path / "model")
    rows = lv.load(tmp_path / "model").sample(np.tile(c, 4))
    assert (type(rows), rows.dtype, model.likelihood) == (type(x), x.dtype, "negative_binomial")
    for k in (0, 1):
        real, drawn = np.log(row_totals(x[c == k])), np.log(row_totals(rows[np.tile(c, 4) == k]))
        assert (drawn.mean(), drawn.std()) == pytest.approx((real.mean(), real.std()), abs=0.08)


def test_rows_keep_their_own_library_size_or_take_the_one_given(libraries):
    model, x, c = libraries
    assert row_totals(model.transfer(x, c, c)) == pytest.approx(row_totals(x), abs=1.5)
    deeper = row_totals(model.transfer(x[c == 0], 0, 1)) / row_totals(x[c == 0])
    assert np.median(deeper) == pytest.approx(3, rel=0.15)
    means = model.decode(model.encode(x, c)[0], c, size_factor=np.full(512, 1e4))
    assert row_totals(means) == pytest.approx(1e4, rel=0.02)


def test_the_library_size_of_a_row_with_holes_or_no_counts(libraries):
    model, x, c = libraries
    x, hidden = x.toarray().astype(float), np.arange(20) < 8
    filled = model.impute(np.where(hidden, np.nan, x)[:40], c[:40], samples=32)
    assert np.median(row_totals(filled) / row_totals(x[:40])) == pytest.approx(1, abs=0.05)
    x[0], mask = 0, np.ones(x.shape, bool)
    mask[1] = False
    assert model.log_likelihood(x, c, samples=2, mask=mask).isfinite().all()


@pytest.mark.parametrize("masked", [False, True])
def test_the_recorded_step_with_library_sizes_equals_the_eager_one(device, cells, masked):
    x, results = cells[0][:40], []
    mask = torch.rand(x.shape) < 0.8 if masked else None
    for fast in (True, False):
        torch.manual_seed(0)
        model = lv.VAE(12, 2, 8, {"name": "negative_binomial", "library_size": True})
        history = fit(model.to(device, torch.float64), x, mask=mask, epochs=3, fast=fast)
        assert history.path.kind == ("recorded" if fast else "eager")
        results.append((history["loss"], model.state_dict()))
    torch.testing.assert_close(*results)


def test_for_data_tells_counts_from_other_whole_numbers():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.gamma(0.5, 8, (200, 120)))
    for x, expected in [
        (counts, "negative_binomial"),
        (pd.DataFrame(counts), "negative_binomial"),
        (scipy.sparse.coo_matrix(counts.astype(np.float32)), "negative_binomial"),
        (torch.tensor(counts).to_sparse(), "negative_binomial"),
        (pd.DataFrame(counts[:, :9]), "table"),
        (scipy.sparse.csr_matrix(np.log1p(counts)), "gaussian"),
        (scipy.sparse.csr_matrix(counts > 0), "bernoulli"),
        (counts - 1, "gaussian"),
        (counts.clip(0, 5), "gaussian"),
        (rng.normal(2000, 9, (200, 3)).round(), "gaussian"),
    ]:
        assert lv.VAE.for_data(x).likelihood == expected
    model = lv.VAE.for_data(counts, likelihood="poisson", latent_dim=3)
    assert model.observation.config() == {"name": "poisson", "library_size": True}
    assert model.latent_dim == 3
