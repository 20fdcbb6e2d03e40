"""Networks as users write them: with batch norm, with a last activation, and exported."""

import copy

import pytest
import torch
from torch import nn
from zoo import make

import lvae_fast as lv


def fit(model, *data, epochs=40):
    return lv.fit(model, *data, epochs=epochs, lr=1e-2, progress=False)


@pytest.mark.parametrize("name", ["convolutional CVAE", "convolutional GuidedVAE"])
def test_inference_ignores_training_mode_and_changes_nothing(name):
    model, x, y, _ = specimen = make(name)
    specimen.fit(epochs=1)
    c = (y,) if isinstance(model, lv.CVAE) else ()

    def results():
        generator = torch.Generator().manual_seed(0)
        return [
            model.sample(*c or [1], generator=generator),
            model.log_likelihood(x, *c, samples=2, generator=generator),
            model.transfer(x[:1], y[:1], 0) if c else model.edit(x[:1], 0, True),
        ]

    expected, state = results(), copy.deepcopy(model.state_dict())
    model.train().decoder.eval()
    modes = [module.training for module in model.modules()]
    found = results()
    torch.testing.assert_close((found, model.state_dict()), (expected, state), rtol=0, atol=0)
    assert [module.training for module in model.modules()] == modes
    assert not any(t.requires_grad for t in found)


class Functional(nn.Linear):
    def forward(self, z):
        return torch.sigmoid(super().forward(z)).view(-1, 2, 3).transpose(1, 2).transpose(1, 2)


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = DECODERS["MLP"]()

    def forward(self, z):
        return self.net(z)


DECODERS = {
    "wrapped MLP": Wrapped,
    "Sequential": lambda: nn.Sequential(nn.Linear(2, 6), nn.Sigmoid(), nn.Unflatten(1, (2, 3))),
    "MLP": lambda: lv.MLP(nn.Linear(2, 6), nn.Sigmoid()),
    "functional": lambda: Functional(2, 6),
    "edited": lambda: None,
}


@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian"])
@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_that_ends_in_a_sigmoid_is_refused_untrained(name, likelihood):
    x, model = torch.rand(50, 2, 3), lv.VAE((2, 3), 2, 8, likelihood, decoder=DECODERS[name]())
    if name == "edited":
        model.decoder.append(nn.Sigmoid())
    before = copy.deepcopy(list(model.parameters()))
    for call in (lambda: fit(model, x), lambda: model(x))[: 1 if name == "edited" else 2]:
        with pytest.raises(ValueError, match=r"ends in Sigmoid.*Remove"):
            call()
    torch.testing.assert_close(list(model.parameters()), before, rtol=0, atol=0)


def test_a_sigmoid_suits_the_squared_error():
    model = lv.VAE((2, 3), 2, 8, "squared_error", decoder=DECODERS["functional"]())
    fit(model, torch.rand(50, 2, 3), epochs=1)
    z = torch.randn(4, 2)
    assert torch.equal(model.decode(z), model.decoder(z))


@pytest.mark.parametrize("ending", [nn.Softplus, nn.Softmax, nn.LogSoftmax])
def test_a_decoder_of_counts_may_give_factors_or_shares(ending):
    mean, z = torch.tensor([50.0, 200, 750]), torch.randn(4, 2)
    decoder = nn.Sequential(nn.Linear(2, 3), ending(1))
    model = lv.VAE(3, 2, likelihood="poisson", decoder=decoder)
    model.set_statistics(mean[None])
    result = decoder(z).exp() if ending is nn.LogSoftmax else decoder(z)
    torch.testing.assert_close(model.decode(z), result * (mean if ending is nn.Softplus else 1000))


@pytest.mark.parametrize(
    ("likelihood", "ending", "scale"),
    [
        ("bernoulli", nn.Tanh, 1),
        ("bernoulli", nn.ReLU, 1),
        ("poisson", nn.Sigmoid, 9),
        ("gaussian", nn.Tanh, 1),
    ],
)
def test_an_ending_that_cannot_give_the_data_is_refused(likelihood, ending, scale):
    model = lv.VAE(3, 2, likelihood=likelihood, decoder=nn.Sequential(nn.Linear(2, 3), ending()))
    with pytest.raises(ValueError, match=f"ends in {ending.__name__}.*Remove"):
        fit(model, torch.rand(20, 3) * scale)


@pytest.mark.filterwarnings("ignore")
def test_onnx_export_with_its_defaults():
    pytest.importorskip("onnxscript")
    from onnx.reference import ReferenceEvaluator

    model = lv.CVAE(3, 2, 4, 8).eval()
    x, z, c = torch.randn(5, 7), torch.randn(5, 2), torch.arange(5) % 4
    for network, inputs in ((model.encoder, (x,)), (model.decoder, (z, c, (4,)))):
        graph = torch.onnx.export(network, inputs, verbose=False).model_proto
        feeds = {each.name: t.numpy() for each, t in zip(graph.graph.input, inputs, strict=False)}
        (found,) = ReferenceEvaluator(graph).run(None, feeds)
        torch.testing.assert_close(torch.from_numpy(found), network(*inputs))
