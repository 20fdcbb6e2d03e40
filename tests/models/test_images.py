"""Images as users hold them, and the built-in convolutional networks."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from stand_ins import gpu  # noqa: F401
from torch import nn
from zoo import assert_same_weights, flat_parameters

import lvae_fast as lv

PIXELS = np.random.default_rng(0).integers(256, size=(24, 3, 9, 12), dtype=np.uint8)
LABELS = np.arange(24) % 2
HELD = {
    "uint8": lambda x: x,
    "channels last": lambda x: x.transpose(0, 2, 3, 1),
    "from 0 to 1": lambda x: torch.tensor(x) / 255,
    "from -1 to 1": lambda x: x.transpose(0, 2, 3, 1) / 127.5 - 1,
    "floats to 255": lambda x: x.astype("f4"),
}


def trained(kind, x, *y, **arguments):
    torch.manual_seed(0)
    model = kind.for_data(x, *y, **{"hidden": 8, "latent_dim": 6, **arguments})
    history = lv.fit(model, x, *y, epochs=2, batch_size=12, seed=0, progress=False)
    return model, history


@pytest.mark.parametrize("held", HELD)
def test_any_dtype_and_layout_gives_the_same_model_and_comes_back_as_it_was(held):
    x = HELD[held](PIXELS)
    (model, history), expected = (trained(lv.CVAE, each, LABELS) for each in (x, PIXELS))
    assert history.path.kind == "recorded" and model.likelihood == "pixels"
    assert history["loss"] == pytest.approx(expected[1]["loss"], rel=1e-4)
    drawn, in_bytes = (
        m.sample(LABELS, generator=torch.Generator().manual_seed(0)) for m in (model, expected[0])
    )
    assert (type(drawn), drawn.dtype, drawn.shape) == (type(x), x.dtype, x.shape)
    span = float(x.max()) - float(x.min())
    np.testing.assert_allclose(drawn, HELD[held](in_bytes), atol=span / 100)


def test_samples_of_small_images_are_in_range_varied_and_not_speckled():
    def roughness(images):
        return np.abs(np.diff(images, axis=1)).mean()

    x, y = load_digits().images, load_digits().target
    model = lv.CVAE.for_data(x, y, hidden=64)
    lv.fit(model, x, y, epochs=25, progress=False)
    drawn = model.sample(y)
    assert drawn.min() >= 0 and drawn.max() <= 16 and roughness(drawn) < roughness(x)
    assert drawn[y == 3].std(0).mean() > 0.5 * x[y == 3].std(0).mean()
    assert np.abs(drawn[y == 3].mean(0) - x[y == 3].mean(0)).mean() < 1


def test_what_is_taken_for_images():
    random = np.random.default_rng(0)
    noise = random.normal(size=(30, 12, 12))
    for x, likelihood in [
        (PIXELS[:, 0], "pixels"),
        (PIXELS[:, 0] > 99, "pixels"),
        (noise.cumsum(1).cumsum(2), "pixels"),
        (noise[:, None], "pixels"),
        (noise.cumsum(1), "gaussian"),  # [time, feature]
        (random.random((30, 50, 3)), "gaussian"),
        (random.normal(size=(30, 9, 9, 9)), "gaussian"),
    ]:
        assert lv.VAE.for_data(x).likelihood == likelihood, x.shape
    assert lv.VAE.for_data(PIXELS, likelihood="poisson").schema.x.is_plain


@pytest.mark.parametrize(
    ("shape", "stages"), [((28, 28), 0), ((32, 32, 3), 3), ((3, 64, 50), 3), ((1, 128, 128), 5)]
)
def test_larger_images_get_convolutions_unless_the_user_says_otherwise(shape, stages):
    x = np.zeros((2, *shape), np.uint8)
    assert len(lv.VAE.for_data(x).convolutions) == stages
    assert isinstance(lv.VAE.for_data(x, convolutions=(), hidden=2).decoder, lv.MLP)


@pytest.mark.parametrize(
    ("kind", "y"),
    [
        (lv.VAE, ()),
        (lv.CVAE, (LABELS,)),
        (lv.CVAE, (np.linspace(0, 1, 48).reshape(24, 2),)),
        (lv.GuidedVAE, (LABELS,)),
        (lv.UnsupervisedGuidedVAE, ()),
    ],
)
def test_convolutional_networks_train_and_are_saved_like_the_others(tmp_path, kind, y):
    x = HELD["channels last"](PIXELS)
    model, history = trained(kind, x, *y, convolutions=(4, 5))
    assert "convolutions have no" in history.path.reason and "convolutions=(4, 5)" in repr(model)
    model.save(tmp_path / "model")
    assert_same_weights(loaded := lv.load(tmp_path / "model"), model)
    z = torch.randn(24, 6)
    decoded = [m.decode(z, *y[: kind is lv.CVAE]) for m in (loaded, model)]
    np.testing.assert_array_equal(*decoded)
    assert decoded[0].shape == x.shape and not model.description()["edits"]


def test_convolutional_networks_learn_where_a_square_is():
    x = np.zeros((9, 12, 12), np.uint8)
    for i, image in enumerate(x):
        image[i // 3 * 4 :, i % 3 * 4 :][:4, :4] = 255
    model = lv.VAE.for_data(x, hidden=(32,), convolutions=(8, 8), latent_dim=4)
    lv.fit(model, x, epochs=150, lr=0.01, progress=False)
    assert np.abs(model.decode(model.encode(x)[0]) / 255 - x / 255).mean() < 0.01


def test_the_networks_read_every_pixel_and_the_condition():
    model = lv.CVAE((7, 9), 2, 2, 8, "pixels", condition_dim=1, convolutions=(4, 4))
    x, c = torch.rand(1, 7, 9, requires_grad=True), torch.tensor([[0, 0.5]])
    mu = model.encode(x, c)[0]
    assert torch.autograd.grad(mu.sum(), x)[0].ne(0).all()
    for other in (torch.tensor([[1, 0.5]]), torch.tensor([[0, 1.5]])):
        assert not torch.allclose(model.encode(x, other)[0], mu)
        assert not torch.allclose(model.decode(mu, other), model.decode(mu, c))


def test_an_edited_convolutional_network_does_not_load_as_the_built_in_one(tmp_path):
    model = lv.VAE((8, 8), 2, 4, convolutions=(4,))
    model.decoder.stages[0] = nn.Tanh()
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="edited decoder"):
        lv.load(tmp_path / "model")


def test_convolutional_networks_are_captured(gpu):  # noqa: F811
    def run(fast):
        torch.manual_seed(0)
        model = lv.GuidedVAE.for_data(PIXELS, LABELS, hidden=8, convolutions=(4, 5))
        model.to(gpu, torch.float64)
        history = lv.fit(model, PIXELS, LABELS, epochs=2, batch_size=12, fast=fast, progress=False)
        return history.path.kind, flat_parameters(model)

    (kind, found), (_, expected) = run(True), run(False)
    assert kind == "captured"
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize(
    ("data_dim", "convolutions", "message"),
    [(64, (4,), "need a data_dim of"), ((8, 8), (4,) * 4, "4 stages"), ((8, 8), 4, "such as")],
)
def test_convolutions_that_cannot_be_built(data_dim, convolutions, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lv.VAE(data_dim, 2, convolutions=convolutions)
