import copy
import math
import pickle

import numpy as np
import pytest
import torch
from conftest import needs_gpu
from torch import distributions, nn
from zoo import BUILT_IN, ROWS, ZOO, make

import lvae_fast as lv
from lvae_fast.ops import router


@pytest.fixture(params=ZOO)
def specimen(request):
    specimen = make(request.param)
    specimen.fit(epochs=1)
    specimen.model.eval()
    return specimen


def loss_and_grads(specimen, call=None):
    eps = torch.linspace(-2, 2, ROWS * 6).view(ROWS, 6)
    out = (specimen.model if call is None else call)(
        specimen.x, specimen.y, 0.5, eps, **specimen.options
    )
    return out.loss, torch.autograd.grad(out.loss, list(specimen.model.parameters()))


def test_every_gradient_equals_the_references(specimen, monkeypatch):
    ours = loss_and_grads(specimen)
    monkeypatch.setattr(router, "signature", lambda _: None)
    torch.testing.assert_close(ours, loss_and_grads(specimen), rtol=1e-3, atol=1e-3)


def test_compiles_to_one_graph(specimen):
    torch.compiler.reset()
    compiled = torch.compile(specimen.model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(
        loss_and_grads(specimen, compiled), loss_and_grads(specimen), rtol=1e-4, atol=1e-4
    )


def test_deepcopy_and_pickle(specimen):
    for clone in (copy.deepcopy(specimen.model), pickle.loads(pickle.dumps(specimen.model))):
        torch.testing.assert_close(
            loss_and_grads(specimen._replace(model=clone)), loss_and_grads(specimen)
        )


def test_the_methods_give_the_datas_shape(specimen):
    model, x = specimen.model, specimen.x
    c = (specimen.y,) if isinstance(model, lv.CVAE) else ()
    options = {k: v for k, v in specimen.options.items() if k != "free_bits"}
    mu, logvar = model.encode(x, *c, **options)
    assert mu.shape == logvar.shape == (ROWS, 6)
    for rows in (
        model.decode(mu, *c),
        model.sample(*c or [ROWS]),
        model.sample(*c or [ROWS], noise=False),
    ):
        assert rows.shape == x.shape and rows.isfinite().all()
    if model.likelihood != "squared_error":
        assert model.log_likelihood(x, *c, samples=3, **options).isfinite().sum() == ROWS
    if not model.user_networks:
        assert model(x[:0], None if specimen.y is None else specimen.y[:0]).nll == 0


def test_the_gaussian_loss_is_in_the_datas_units():
    specimen = make("VAE with missing values")
    specimen.fit()
    model, x, mask = specimen.model, specimen.x, specimen.options["mask"]
    out = model(x, beta=0.3, mask=mask, free_bits=0.01)
    spread = (0.5 * model.observation.logvar()).exp() * model.observation.scaling.scale
    density = distributions.Normal(model.decode(out.z), spread).log_prob(x.nan_to_num())
    kl = (0.5 * (out.mu**2 + out.logvar.exp() - 1 - out.logvar)).mean(0)
    torch.testing.assert_close(out.nll, -density[mask].sum() / ROWS, rtol=1e-4, atol=0)
    torch.testing.assert_close(
        (out.kl, out.loss), (kl.sum(), out.nll + 0.3 * kl.clamp(min=0.01).sum())
    )


def test_log_likelihood_of_a_linear_gaussian_model():
    class Posterior(nn.Module):
        def forward(self, x):  # near the true one, so that the estimate has to correct it
            return 0.8 * x @ weight / precision, (1.5 / precision).log().expand(len(x), 2)

    weight = torch.linalg.qr(torch.randn(4, 2))[0] * torch.tensor([2.0, 0.7])
    precision = 1 + weight.square().sum(0)
    decoder = nn.Linear(2, 4, bias=False)
    decoder.weight.data = weight
    model = lv.VAE(4, 2, encoder=Posterior(), decoder=decoder)
    model.observation.excess_logvar.data.fill_(math.log(1 - 1e-3))
    scale = torch.tensor([0.1, 1, 10, 100])
    model.observation.scaling.scale.copy_(scale)
    exact = distributions.MultivariateNormal(
        torch.zeros(4), scale[:, None] * (weight @ weight.T + torch.eye(4)) * scale
    )
    x = exact.sample((20,))
    torch.testing.assert_close(
        model.log_likelihood(x, samples=20_000), exact.log_prob(x), rtol=0, atol=0.04
    )


def test_log_likelihood_decodes_in_bounded_pieces():
    model, rows = lv.VAE(3000, 2, 4, "bernoulli"), []
    model.decoder.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    model.log_likelihood(torch.rand(3, 3000), samples=5000)
    assert sum(rows) == 15_000 and max(rows) * 3000 <= 2**21


def test_a_learned_prior_enters_log_likelihood():
    model = lv.CVAE(1, 1, 2, 4, "bernoulli", learned_prior=True)
    model.prior_network[-1].bias.data = torch.tensor([0.8, -1.0])
    for parameter in model.decoder.parameters():
        parameter.data *= 3
    chance = model.sample(1, n=100_000, noise=False).mean()
    assert model.log_likelihood(torch.ones(1, 1), 1, samples=50_000).exp().item() == pytest.approx(
        chance.item(), rel=0.02
    )


@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli", "poisson", "negative_binomial"])
def test_samples_follow_the_likelihood(likelihood):
    model = lv.VAE(1, 1, (), likelihood)
    model.decoder[0].weight.data.zero_(), model.decoder[0].bias.data.fill_(1)
    mean = model.sample(1, noise=False).item()
    variance = {
        "gaussian": math.exp(-3) + 1e-3,
        "bernoulli": mean * (1 - mean),
        "poisson": mean,
        "negative_binomial": mean + mean**2,
    }
    x = model.sample(100_000)
    assert (x.mean(), x.var()) == pytest.approx((mean, variance[likelihood]), rel=0.03)
    assert torch.equal(
        *(model.sample(9, generator=torch.Generator().manual_seed(1)) for _ in range(2))
    )


@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli", "poisson"])
def test_a_large_decode_in_place_equals_one_with_gradients(likelihood):
    model, z, seen = lv.VAE(600, 2, 4, likelihood), torch.randn(2000, 2), []
    options = {"size_factor": torch.rand(2000)} if likelihood == "poisson" else {}
    expected, output = model.decode(z, **options), model.decoder(z)
    with torch.no_grad():
        assert torch.equal(model.decode(z, **options), expected)
        model.decoder.register_forward_hook(lambda module, inputs, out: seen.append(out))
        model.decode(z, **options)
    assert torch.equal(seen[0], output)


def test_statistics_are_set_once_unless_asked():
    x = torch.stack([torch.randn(ROWS) * 1e-8, torch.full((ROWS,), 1000.1), torch.zeros(ROWS)], 1)
    model = lv.VAE(3, 2, 4)
    lv.fit(model, x, epochs=1, progress=False)
    scaling = model.observation.scaling
    torch.testing.assert_close(
        scaling.scale, torch.tensor([x[:, 0].std(correction=0), 1.0001e-3, 3e-5]), atol=0, rtol=1e-4
    )
    lv.fit(model, x + 1e-3, epochs=1, progress=False)
    assert scaling.shift[2] == 0
    model.set_statistics(x + 7)
    assert scaling.shift[2] == 7


@pytest.mark.parametrize("data_dim", [48, (2, 4, 6)])
def test_images_share_a_scale_for_each_channel(data_dim):
    x, model = (
        torch.rand(ROWS, 2, 4, 6) * torch.tensor([1, 50.0])[:, None, None],
        lv.VAE(data_dim, 2, 4),
    )
    model.set_statistics(x)
    torch.testing.assert_close(
        model.observation.scaling.scale, x.std((0, 2, 3), correction=0).repeat_interleave(24)
    )


@pytest.mark.parametrize("dtype", ["bool", "u1", "i1", "u2", "i2", "i4", "u4", "i8", "u8", "f4"])
def test_class_labels_in_any_dtype(dtype):
    model, x, c = lv.CVAE(2, 2, 2, 4), torch.randn(5, 2), np.array([0, 1, 1, 0, 1])
    torch.testing.assert_close(
        model.encode(x.double().numpy(), c.astype(dtype)),
        model.encode(x, torch.tensor(c)),
        rtol=0,
        atol=0,
    )


def test_one_condition_stands_for_every_row():
    for model, one in [
        (lv.CVAE(2, 2, 3, 4), 1),
        (lv.CVAE(2, 2, [2, 3], 4), [1, 2]),
        (lv.CVAE(2, 2, condition_dim=3), [0.5, 1, 2]),
    ]:
        z = torch.randn(4, 2)
        assert torch.equal(model.decode(z, one), model.decode(z, [one] * 4))
        assert model.sample(one, n=7).shape == (7, 2)
        with pytest.raises(ValueError, match="n must say"):
            model.sample(one)


def test_class_means_follow_a_loop_of_ones_own():
    model, y = lv.GuidedVAE(2, 2, 1, 8), torch.rand(64, 1) < 0.5
    x = torch.randn(64, 2) + 3 * y
    with pytest.raises(ValueError, match="has not been trained"):
        model.edit(x, 0, True)
    model(x * torch.nan, y)
    model(x, y)
    mu = model.encode(x)[0].detach()
    torch.testing.assert_close(
        model.class_means[:, 0], torch.stack([mu[~y[:, 0], 0].mean(), mu[y[:, 0], 0].mean()])
    )
    mu[:, 0] = model.class_means[0, 0]
    for value in (False, 0, -1):
        torch.testing.assert_close(model.edit(x, 0, value), model.decode(mu))
    before = model.state_dict()["moments"].clone()
    model.eval()(x + 1, y)
    assert torch.equal(model.state_dict()["moments"], before)


X = torch.zeros(4, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: lv.CVAE(3, 2, 2)(X, torch.tensor([0, 1, 2, 0])),
            ValueError,
            "label 2 in row 2, but classes run from 0 to 1",
        ),
        (
            lambda: lv.CVAE(3, 2, [2, 2]).sample([[0, -1]]),
            ValueError,
            "label -1 in row 0, column 1",
        ),
        (lambda: lv.CVAE(3, 2, 2)(X, X[:, 0] + 0.5), ValueError, "label 0.5"),
        (lambda: lv.CVAE(3, 2, 2)(X, X), ValueError, "c must be class indices"),
        (lambda: lv.CVAE(3, 2, 2)(X, [0, 1]), ValueError, "y has 2 rows, but x has 4"),
        (lambda: lv.CVAE(3, 2, 2)(X), TypeError, "c is required"),
        (lambda: lv.CVAE(3, 2, 2)(X, list("abab")), TypeError, "y must hold numbers"),
        (lambda: lv.CVAE(3, 2), ValueError, "n_classes or condition_dim"),
        (lambda: lv.VAE(2, 2)(X), ValueError, r"x must have shape \(rows, 2\)"),
        (lambda: lv.VAE((3, 4, 5), 2)(torch.zeros(1, 4, 5, 3)), ValueError, "x must have shape"),
        (lambda: lv.VAE(3, 2)(X.to("meta")), ValueError, "x is on meta, but the model is on cpu"),
        (lambda: lv.VAE(3, 2).decode(X), ValueError, "z must have shape"),
        (lambda: lv.VAE(3, 2, encoder=nn.Linear(3, 4))(X), TypeError, "must return .mu, logvar"),
        (lambda: lv.VAE(3, 2, decoder=nn.Linear(2, 4))(X), ValueError, "decoder's output"),
        (
            lambda: lv.VAE(3, 2, likelihood="squared_error").log_likelihood(X),
            ValueError,
            "no density",
        ),
        (
            lambda: lv.GuidedVAE(3, 2, 1).edit(X, 1, True),
            ValueError,
            "attribute must be from 0 to 0",
        ),
        (lambda: lv.GuidedVAE(3, 2, 1).edit(X, 0, 2), ValueError, "value must be"),
        (lambda: lv.UnsupervisedGuidedVAE((4, 4), 4), ValueError, "latent_dim"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_far_from_the_prior_guidance_only_pulls_z_back():
    model = lv.GuidedVAE(5, 3, 2)
    out = model(torch.randn(8, 5), torch.rand(8, 2) < 0.5, eps=torch.full((8, 3), 50.0))
    (grad,) = torch.autograd.grad(out.guidance, out.z)
    torch.testing.assert_close(grad, 2 * (out.z.detach() - 4) / 8)


@pytest.mark.parametrize("device", ["meta", "cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_model_on_another_device_takes_tensors_on_the_cpu(name, device):
    model, x, y, options = make(name)
    given = {key: t for key, t in options.items() if torch.is_tensor(t)}
    condition = [y] if isinstance(model, lv.CVAE) else []

    def results():
        mu = model.encode(x, *condition, **given)[0]
        mean = model.decode(torch.zeros(mu.shape), *condition)
        return mu, mean, model(x, y, seed=3, **given).loss

    expected = results()
    model.to(device)
    found = results()
    assert [(t.shape, t.device.type) for t in found] == [(t.shape, device) for t in expected]
    if device != "meta":
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_device=False)
