"""Count models follow the scale of the data, and not that of the size factors."""

import numpy as np
import pytest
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
