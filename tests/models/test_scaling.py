"""Real-valued data and conditions get the right units, whatever is odd about them."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch.utils.data import DataLoader

import lvae_fast as lv


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def fit(model, *data, epochs=30, **options):
    return lv.fit(model, *data, epochs=epochs, lr=3e-3, progress=False, **options)


def scaling_of(x, data_dim=None, **options):
    model = lv.VAE(data_dim or x.shape[1:], 1, 2)
    model.set_statistics(x, **options)
    return model.observation.scaling


@pytest.mark.parametrize("stray", [999_999, -9999, 3e38])
@pytest.mark.parametrize("share", [1e-4, 0.03])
def test_strays_leave_the_units_alone(rng, stray, share):
    x = np.c_[rng.normal(40, 10, 10_000), rng.random(10_000) < 0.1, rng.normal(size=10_000)]
    x[rng.choice(len(x), round(share * len(x))), :2] = stray
    scaling = scaling_of(x.astype(np.float32))
    assert scaling.shift.tolist() == pytest.approx([40, 0.1, 0], rel=0.02, abs=0.03)
    assert scaling.scale.tolist() == pytest.approx([10, 0.3, 1], rel=0.07)
    x = torch.tensor(x, dtype=torch.float32)
    if stray < 1e30:
        torch.testing.assert_close(scaling.inverse(scaling(x)), x, rtol=1e-4, atol=1e-4)


def test_samples_of_a_column_with_strays(rng):
    x = rng.normal(40, 10, (1000, 2))
    x[:3, 0] = 999_999, -1e12, 1e5
    fit(model := lv.VAE(2, 2, 32), x, epochs=60)
    rows = model.sample(5000)
    assert np.quantile(rows[:, 0], [0.1, 0.5, 0.9]) == pytest.approx([27, 40, 53], abs=4)
    assert rows.abs().max() < 1e13


def test_rare_values_of_a_sparse_column_are_no_strays(rng):
    x = (rng.random((5000, 2)) < [0.001, 0.02]) * rng.uniform(1, 5, (5000, 2))
    expected = (x - x.mean(0)) / x.std(0)
    torch.testing.assert_close(scaling_of(x)(torch.tensor(x)), torch.tensor(expected).float())


def test_the_units_do_not_depend_on_the_chunks(rng):
    x = torch.tensor(rng.standard_cauchy((9000, 2)))
    lv.fit(model := lv.VAE(2, 1, 2), DataLoader(x, 700), epochs=0, progress=False)
    torch.testing.assert_close(model.observation.scaling.state_dict(), scaling_of(x).state_dict())


def test_the_density_integrates_to_one_with_its_squeezed_tails():
    model = lv.VAE(1, 1, ()).double()
    model.set_statistics(torch.linspace(3, 7, 100)[:, None])
    model.decoder[0].weight.data.zero_(), model.observation.excess_logvar.data.fill_(3.0)
    x = torch.linspace(-30, 30, 6001, dtype=torch.float64).sinh()
    output = model.output(x[:, None] * 0, None)
    target = model.observation.target(x[:, None], None, None, torch.float64)
    density = (-model.observation.nll(output, target, "sample")).exp().detach()
    assert torch.trapezoid(density, x).item() == pytest.approx(1, abs=1e-3)
    assert torch.trapezoid(density * (x.abs() > 20), x) > 0.01


def test_a_held_out_value_in_a_constant_column_does_not_stop_training():
    x, y = load_digits(return_X_y=True)
    x, held_out, y, held_out_y = train_test_split(x, y, random_state=2)
    assert (held_out[:, x.std(0) == 0] != 0).any()
    model = lv.CVAE(64, 8, 10, 64)
    history = fit(model, x, y, epochs=25, validation=(held_out, held_out_y), patience=10)
    assert np.argmin(history["val_loss"]) > 12 and min(history["val_loss"]) < 130
    assert model.sample(0, n=100)[:, 0].abs().max() < 1e-3


@pytest.mark.parametrize("time_first", [True, False])
@pytest.mark.parametrize(
    ("shift", "scale"),
    [([0, 0, 0], [1, 1e-3, 1e3]), ([3e3, 0, -15], [1, 1, 1]), ([0, 30, 0], [1] * 3)],
)
def test_each_feature_of_a_series_has_its_own_units(rng, time_first, shift, scale):
    x = rng.normal(shift, scale, (300, 20, 3))
    x = x if time_first else x.swapaxes(1, 2)
    found = scaling_of(x).scale.reshape(x.shape[1:])
    found = found if time_first else found.T
    assert found.flatten().tolist() == pytest.approx(scale * 20, rel=0.05)
    assert (found == found[0]).all()


def test_pixels_share_their_units_despite_blank_borders_and_a_stray():
    x = lv.datasets.sprites(300).images[:, 0]
    expected = x.std().item()
    x[5, 0, 0] = 1e6
    assert scaling_of(x).scale.unique().tolist() == pytest.approx([expected], rel=0.05)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(
    ("offset", "dtype"), [(1.7e9, np.float64), (1.7e9, np.int32), (1.7e12, np.int64)]
)
def test_a_large_offset_changes_nothing_but_the_results_offset(tmp_path, rng, fast, offset, dtype):
    near = rng.integers(0, 40, (300, 2)).astype(dtype)
    far, results = near + np.array([offset, 0], dtype), []
    for x in (near, far):
        torch.manual_seed(0)
        model = lv.CVAE(2, 2, hidden=8, condition_dim=2)
        history = fit(model, x, x[::-1], epochs=3, fast=fast)
        assert history.path.kind == ("recorded" if fast else "eager")
        model.save(tmp_path / "model")
        model = lv.load(tmp_path / "model").double().float()
        rows = model.sample(x, generator=torch.Generator().manual_seed(0))
        results.append((history["loss"], rows.double() - torch.tensor(x[0] - near[0])))
    assert results[1][0] == pytest.approx(results[0][0], rel=1e-4)
    torch.testing.assert_close(results[1][1], results[0][1], rtol=0, atol=0.3)


def test_a_stray_condition_does_not_hide_the_others(rng):
    c = rng.normal(size=(1000, 1))
    x = 5 * c + rng.normal(size=(1000, 1))
    c[0] = 1e9
    fit(model := lv.CVAE(1, 1, hidden=32, condition_dim=1), x, c)
    means = [model.sample([value], n=1000).mean().item() for value in (-1.0, 1.0)]
    assert means == pytest.approx([-5, 5], abs=1)


def test_data_and_conditions_get_their_gradients():
    model = lv.CVAE(2, 2, hidden=4, condition_dim=2).double()
    x, c, eps = torch.randn(3, 30, 2, dtype=torch.float64)
    model.set_statistics(x, c)
    inputs = [(t[:3] * t.new_tensor([1, 99])).requires_grad_() for t in (x, c)]
    assert torch.autograd.gradcheck(lambda x, c: model(x, c, eps=eps[:3]).loss, inputs)
