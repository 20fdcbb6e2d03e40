"""`GuidedVAE.residual` keeps what is not an attribute, and gives no attribute away."""

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from torch import nn

import lvae_fast as lv
from lvae_fast.evaluation.probes import probe
from lvae_fast.models.alignment import Alignment


class Transparent(nn.Module):
    """mu is x. Every coordinate is in use but the last."""

    def __init__(self):
        super().__init__()
        self.logvar = nn.Parameter(torch.tensor([-4.0] * 5 + [0.0]))

    def forward(self, x):
        return x, self.logvar.expand_as(x)


def leaky_codes(rows, seed):
    """Attribute 0 is in a tiny coordinate and two others' joint shape. Attribute 1 is a shift."""
    random = np.random.default_rng(seed)
    y = np.stack([random.random(rows) < 0.3, random.integers(3, size=rows)], 1)
    free = random.normal(size=(rows, 2))
    is_wrong = (free.prod(1) > 0) != y[:, 0]
    free[is_wrong & (random.random(rows) < 0.8), 1] *= -1
    guided = [8 * y[:, 0] - 4, 12 * (y[:, 1] == 1) - 6, 12 * (y[:, 1] == 2) - 6]
    x = np.column_stack([*guided, free + y[:, 1:] / 2, 0.01 * y[:, 0]])
    return torch.tensor(x, dtype=torch.float32), y, free


@pytest.fixture(scope="module")
def fitted():
    model = lv.GuidedVAE(6, 6, [2, 3], 4, "squared_error", encoder=Transparent())
    x, y, _ = leaky_codes(4000, 0)
    order = np.lexsort(y.T)
    lv.fit(model, x[order], y[order], epochs=1, lr=0, batch_size=1000, progress=False)
    return model


def test_no_attribute_can_be_read_and_the_rest_is_kept(fitted):
    x, y, free = leaky_codes(4000, 1)
    residual = fitted.residual(x)
    assert residual.shape == (4000, 3) and not residual[:, 2].any() and not residual.requires_grad
    assert probe(x[:, 3:5].numpy(), y[:, 0], 0) > 0.75 > 0.56 > probe(residual.numpy(), y[:, 0], 0)
    assert probe(x[:, 3:5].numpy(), y[:, 1], 0) > 0.45 > 0.38 > probe(residual.numpy(), y[:, 1], 0)
    assert min(np.corrcoef(residual[:, i], free[:, i])[0, 1] for i in (0, 1)) > 0.85


def test_a_rows_residual_depends_on_that_row_alone(fitted):
    x = leaky_codes(50, 1)[0]
    torch.testing.assert_close(fitted.residual(x.numpy()[7:8]), fitted.residual(x)[7:8])
    assert fitted.residual(x[:0]).shape == (0, 3)


def test_it_is_saved_without_any_rows_code(fitted, tmp_path):
    x = leaky_codes(50, 1)[0]
    fitted.save(tmp_path / "model")
    loaded = lv.load(tmp_path / "model", encoder=Transparent())
    assert torch.equal(loaded.residual(x), fitted.residual(x))
    assert all(
        4000 not in t.shape for t in safetensors.torch.load_file(tmp_path / "model").values()
    )


def test_after_other_training_it_only_zeroes_until_it_is_fitted_again():
    model = lv.GuidedVAE(6, 6, [2, 3], 4, "squared_error", encoder=Transparent())
    x = leaky_codes(600, 0)[0]
    unmoved = x[:, 3:] * torch.tensor([1, 1, 0])
    assert torch.equal(model.residual(x), unmoved)
    model.fit_residual(x)
    aligned = model.residual(x)
    assert (aligned - unmoved).std() > 0.1
    assert torch.equal(model.double().residual(x).float(), aligned)
    model.encoder.logvar.data[0] = -5
    assert torch.equal(model.residual(x).float(), unmoved)


@pytest.mark.parametrize("size", [0, 1, 3])
@pytest.mark.parametrize("rare", [0, 10])
def test_classes_too_small_to_measure_are_left_alone(size, rare):
    points, is_rare = np.random.default_rng(0).normal(size=(500, size)), np.arange(500) < rare
    weights = [np.stack([~is_rare, is_rare]).astype(float)]
    alignment = Alignment.from_arrays(Alignment.of(points, weights).arrays())
    np.testing.assert_array_equal(alignment(points, weights), points)


def test_a_trained_model_with_a_tint_and_the_gaussian_likelihood():
    def tinted(rows, seed):
        images, is_red = lv.datasets.sprites(rows, seed=seed).images, torch.arange(rows) % 2 == 0
        images = nn.functional.avg_pool2d(images, 3)
        colours = torch.stack([is_red, ~is_red], 1)[:, :, None, None]
        return images * colours, pd.DataFrame({"red": is_red})

    model = lv.GuidedVAE((2, 8, 8), 7, 1, 48)
    lv.fit(model, *tinted(4000, 0), epochs=15, lr=3e-3, progress=False)
    report = lv.evaluate(model, *tinted(3000, 1))
    (red,) = report.attributes
    assert red.leak_mu > 0.8 and red.leak_residual < 0.65 and report.active_units > 3
    assert red.name == "red" and "leak in residual" in str(report)
