"""The models learn what they are for, with default settings."""

import pytest
import torch
from scipy.stats import spearmanr

import lvae_fast as lv
from lvae_fast import datasets


def assert_finds_the_mixture(model, scale=1.0, shift=0.0):
    for c, (mean, spread) in enumerate(
        zip(datasets.MIXTURE_MEANS, datasets.MIXTURE_SPREADS, strict=True)
    ):
        x = (model.sample(c, n=5000) - shift) / scale
        assert x.mean(0).tolist() == pytest.approx(mean, abs=0.15)
        assert x.std(0).tolist() == pytest.approx([spread] * 2, rel=0.2)


def test_the_cvae_recipe_with_squared_error():
    model = lv.CVAE(2, 2, 2, likelihood="squared_error")
    lv.fit(
        model, *datasets.mixture(), epochs=300, beta=lambda e: min(0.05, e / 2000), progress=False
    )
    assert_finds_the_mixture(model)


@pytest.mark.parametrize("learned_prior", [False, True])
@pytest.mark.parametrize(("scale", "shift"), [([1, 1], [0, 0]), ([0.01, 1000], [50, -3e4])])
def test_the_default_cvae_in_any_units(learned_prior, scale, shift):
    (x, c), scale, shift = datasets.mixture(), torch.tensor(scale), torch.tensor(shift)
    model = lv.CVAE(2, 2, 2, learned_prior=learned_prior)
    lv.fit(model, x * scale + shift, c, epochs=100, progress=False)
    assert_finds_the_mixture(model, scale, shift)


@pytest.mark.parametrize("learned_prior", [False, True])
def test_transfer_keeps_a_rows_place_in_its_class(learned_prior):
    c, style = torch.arange(2000) % 2, torch.randn(2000, 1)
    x = style * torch.tensor([1.0, -2, 1, 0.5]) + 4 * c[:, None] + 0.1 * torch.randn(2000, 4)
    model = lv.CVAE(4, 1, 2, 32, learned_prior=learned_prior)
    lv.fit(model, x, c, epochs=60, lr=3e-3, progress=False)
    assert (model.transfer(x[c == 0], 0, 1) - (x[c == 0] + 4)).abs().mean() < 0.3


def test_samples_of_images_follow_their_class():
    templates, c = torch.randn(10, 784), torch.arange(4000) % 10
    x = (0.6 * templates[c] + torch.randn(4000, 2) @ torch.randn(2, 784) - 2).sigmoid()
    model = lv.CVAE(784, 16, 10, likelihood="bernoulli")
    lv.fit(model, x, c, epochs=10, progress=False)
    scores = model.sample(c, noise=False).logit(1e-4) @ (templates - templates.mean(1, True)).T
    assert (scores.argmax(1) == c).float().mean() > 0.95


def test_a_real_condition_in_its_own_units():
    age = 20 + 50 * torch.rand(2000, 1)
    model = lv.CVAE(1, 1, hidden=32, condition_dim=1)
    lv.fit(model, age / 10 + 0.3 * torch.randn(2000, 1), 1000 * age, epochs=60, progress=False)
    x = model.sample(30_000.0, n=2000)
    assert (x.mean(), x.std()) == pytest.approx((3, 0.3), abs=0.07)


def test_counts_with_size_factors_recover_their_dispersion():
    size = (0.5 * torch.randn(3000)).exp()
    x = torch.distributions.NegativeBinomial(
        3.0, logits=(size[:, None] * 8 / 3).log().expand(3000, 6)
    ).sample()
    model = lv.VAE(6, 2, 16, "negative_binomial")
    lv.fit(model, x, size_factor=size, epochs=40, lr=3e-3, progress=False)
    drawn = model.sample(20_000, size_factor=torch.full((20_000,), 2.0))
    assert (drawn.mean(), drawn.var()) == pytest.approx((16, 16 + 16**2 / 3), rel=0.12)


def table(y, counts):
    """Twenty columns that mix the attributes with four other factors."""
    codes = [2.0 * torch.nn.functional.one_hot(y[:, t], k)[:, 1:] - 1 for t, k in enumerate(counts)]
    factors = torch.cat([*codes, torch.randn(len(y), 4)], 1)
    return torch.tanh(factors @ torch.randn(factors.shape[1], 32) / 2.6) @ torch.randn(32, 20) / 4


@pytest.mark.parametrize(
    ("likelihood", "beta", "labels"),
    [
        *[(name, 1, "plain") for name in ("gaussian", "bernoulli", "poisson", "negative_binomial")],
        ("squared_error", 0, "plain"),
        ("gaussian", 0.1, "plain"),
        ("gaussian", 8, "plain"),
        *[("gaussian", 1, labels) for labels in ("missing", "rare", "correlated", "classes")],
    ],
)
def test_guidance_on_tables(likelihood, beta, labels):
    counts = [4 if labels == "classes" else 2, 2]
    y = torch.stack([torch.randint(k, (10_000,)) for k in counts], 1)
    if labels in ("rare", "correlated"):
        y[:, 0] = (
            (torch.rand(len(y)) < 0.03)
            if labels == "rare"
            else y[:, 1] ^ (torch.rand(len(y)) < 0.2)
        )
    x = table(y, counts)
    if likelihood == "bernoulli":
        x = (4 * x).sigmoid()
    else:
        x = (
            x + 0.1 * torch.randn_like(x)
            if likelihood in ("gaussian", "squared_error")
            else torch.poisson((x + 2).exp())
        )
    seen = y.where(torch.rand(y.shape) < 0.2, torch.nan) if labels == "missing" else y
    model = lv.GuidedVAE(20, 10, counts, likelihood=likelihood)
    lv.fit(model, x[:7000], seen[:7000], epochs=30, beta=beta, progress=False)

    x, y = x[7000:], y[7000:]
    for attribute in lv.evaluate(model, x, y).attributes:
        assert attribute.accuracy > 0.93
        assert attribute.leak < attribute.floor + 0.2
    # An edit counts if a classifier of the data sees the new value.
    judge = torch.linalg.lstsq(
        torch.nn.functional.pad(x, (0, 1), value=1), torch.eye(2)[y[:, 1]]
    ).solution
    edited = torch.nn.functional.pad(model.edit(x[y[:, 1] == 0], 1, True), (0, 1), value=1)
    assert (edited @ judge).argmax(1).float().mean() > 0.9


@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli"])
def test_pose_coordinates_follow_the_sprites(likelihood):
    train, test = datasets.sprites(), datasets.sprites(2000, seed=1)
    model = lv.UnsupervisedGuidedVAE((1, 24, 24), 10, likelihood=likelihood)
    lv.fit(model, train.images, epochs=20, progress=False)
    pose = model.pose(model.encode(test.images)[0]).detach()
    for i, least in enumerate([0.9, 0.9, 0.9, 0.8]):
        assert spearmanr(pose[:, i], test.factors[:, i])[0] >= least
    torch.testing.assert_close(model.basis.T @ model.basis, torch.eye(6), atol=0.25, rtol=0)
