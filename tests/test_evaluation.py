import math

import numpy as np
import pytest
import torch
from zoo import ZOO, assert_same_weights, make

import lvae_fast as lv
from lvae_fast import plots
from lvae_fast.evaluation.disentanglement import disentanglement
from lvae_fast.evaluation.probes import attribute_reports, probe
from lvae_fast.evaluation.report import ClassReport


@pytest.mark.parametrize("name", ZOO)
def test_every_model_has_a_report_and_is_left_alone(name):
    (model, x, y, options), twin = (specimen := make(name)), make(name)
    specimen.fit(), twin.fit()
    options, state = {k: v for k, v in options.items() if k != "free_bits"}, torch.get_rng_state()
    report = lv.evaluate(model.train(), x, y, **options)
    assert model.training and torch.equal(torch.get_rng_state(), state)
    assert_same_weights(model, twin.model)
    assert report.kl == pytest.approx(model.eval()(x, y, **options).kl.item(), rel=1e-4)
    assert report.elbo == pytest.approx(-report.nll - report.kl_per_coordinate.sum())
    assert f"ELBO {report.elbo:.2f}" in str(report)


def test_class_statistics_and_collapse():
    x, c = lv.datasets.mixture()
    model = lv.CVAE(2, 2, 2, 32, "squared_error")
    lv.fit(model, x, c, epochs=40, beta=20, lr=3e-3, progress=False)
    report = lv.evaluate(model, x, c)
    assert report.collapsed and "posterior collapse" in str(report)
    for k, found in enumerate(report.classes):
        np.testing.assert_allclose(found.data_spread, x[c == k].std(0), rtol=1e-3)
        np.testing.assert_allclose(found.sample_mean, found.data_mean, atol=0.1)
        assert (found.sample_spread < 0.2).all()


def test_a_class_is_summed_up_by_the_median_over_the_features_that_vary():
    data_mean, data_spread = np.zeros(4), np.array([1.0, 2, 4, 0])
    found = ClassReport((0,), 9, data_mean, np.array([-90.0, 4, 4, 7]), data_spread, np.full(4, 8))
    assert (found.mean_error, found.spread_ratio) == (2, 4)


def test_probes_find_a_nonlinear_leak_and_the_labels_floor():
    random = np.random.default_rng(0)
    mu = random.normal(size=(4000, 4))
    first = (mu[:, 2] * mu[:, 3] > 0).astype(int)
    labels = np.stack([first, first ^ (random.random(4000) < 0.2)], 1)
    mu[:, 0] = first
    z, residual = mu * [1, 1, 0, 0], np.where(mu[:, 1:2] > 0, mu[:, :1], 0.5)
    report = attribute_reports(lv.Guidance(4, 2), z, mu, residual, labels, 0)[0]
    assert report.leak_residual == pytest.approx(0.75, abs=0.04)
    assert (report.accuracy, report.leak, report.leak_mu, report.floor) == pytest.approx(
        (1, 0.5, 1, 0.8), abs=0.04
    )
    assert math.isnan(probe(mu, np.where(first, -1, 0), 0))


def test_disentanglement_tells_aligned_from_mixed_codes():
    random = np.random.default_rng(0)
    factors = np.stack([random.random(3000), random.integers(5, size=3000) / 4], 1)
    noise = random.normal(size=(3000, 1))
    aligned = disentanglement(np.hstack([factors[:, ::-1], noise, 0 * noise]), factors, 0)
    mixed = disentanglement(factors @ [[1, 1], [1, -1]], factors, 0)
    assert min(vars(aligned).values()) > 0.95
    assert (
        max(mixed.mig, mixed.sap, mixed.disentanglement, mixed.completeness)
        < 0.15
        < 0.9
        < mixed.informativeness
    )


@pytest.mark.parametrize(
    "factor",
    [
        np.arange(2000) < 40,
        np.where(np.arange(2000) < 60, np.arange(2000) % 3 + 1, 0),
        np.where(np.arange(2000) < 60, np.arange(2000) / 7, 0),
    ],
    ids=["rare", "mostly zero", "mostly zero and continuous"],
)
def test_a_perfect_code_of_an_unbalanced_factor_has_a_mig_of_one(factor):
    noise = np.random.default_rng(0).normal(size=2000)
    mu = np.stack([factor + 1e-6 * noise, 0 * noise], 1)
    assert disentanglement(mu, factor[:, None].astype(float), 0).mig == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("unit", [1, math.pi / 20])
def test_mig_bins_the_code_and_not_a_discrete_factor(unit):
    """Twenty bins hold log 20 of the log 40 nats in forty equally frequent values."""
    factor = unit * (np.arange(400) % 40.0)[:, None]
    assert disentanglement(factor, factor, 0).mig == pytest.approx(math.log(20) / math.log(40))


@pytest.mark.parametrize(
    "name", ["VAE", "CVAE", "GuidedVAE", "convolutional VAE", "convolutional CVAE"]
)
def test_plots(tmp_path, name):
    model, x, y, _ = specimen = make(name)
    history = specimen.fit(validation=(x, y))
    curves, space, drawn = (
        plots.training_curves(history),
        plots.latent_space(model, x, y),
        plots.samples(model),
    )
    assert curves.axes[0].lines[1].get_ydata().tolist() == history["val_loss"]
    assert len(space.axes[0].collections[0].get_offsets()) == len(x)
    assert len(drawn.axes[0].get_yticks()) == (3 if "CVAE" in name else 1)
    figures = [curves, space, drawn] + ([] if "CVAE" in name else [plots.traversals(model, x)])
    for figure in figures + ([plots.edits(model, x)] if name == "GuidedVAE" else []):
        figure.savefig(tmp_path / "figure.png", dpi=30)


@pytest.mark.parametrize(
    "context", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_a_probe_is_the_same_in_any_mode(context):
    features = np.random.default_rng(0).normal(size=(400, 3))
    labels = np.where(features[:, 0] * features[:, 1] > 0, 7, 2)
    expected = probe(features, labels, 0)
    with context():
        assert probe(features, labels, 0) == expected > 0.85
