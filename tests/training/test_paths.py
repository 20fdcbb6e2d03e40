"""The recorded step gives what the eager one gives, and is taken only when it can be."""

import pytest
import torch
from stand_ins import GPUS, pretend_gpu
from torch.nn.utils.parametrizations import weight_norm
from zoo import BUILT_IN, assert_paths_agree, assert_same_weights, make

import lvae_fast as lv
from lvae_fast.training import recorder


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_recorded_step_with_a_ragged_batch_and_a_changing_beta(device, name, dtype):
    tolerance = 2e-4 if dtype is torch.float32 else 1e-9
    assert_paths_agree(name, "recorded", lambda model: model.to(device, dtype), tolerance)


@pytest.mark.parametrize("by_fit", [True, False])
def test_a_float64_model_has_float64_statistics_of_float32_data(home, by_fit):
    model, x, y, _ = specimen = make("CVAE of a vector")
    model.to(home, torch.float64)
    if by_fit:
        specimen.fit(epochs=1)
    else:
        model.set_statistics(x, y)
    for scaling, values in ((model.observation.scaling, x), (model.condition.scaling, y)):
        expected = torch.std_mean(values.to(home, torch.float64), 0, correction=0)
        torch.testing.assert_close((scaling.scale, scaling.shift), expected, rtol=1e-12, atol=0)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("name", BUILT_IN)
def test_one_seed_gives_the_same_weights_on_the_cpu_and_a_gpu(monkeypatch, name, fast, gpu):
    expected, specimen = make(name), make(name)
    expected.model.double()
    history = expected.fit()
    specimen.model.to(pretend_gpu(monkeypatch) if gpu == "stand-in" else gpu, torch.float64)
    torch.testing.assert_close(specimen.fit(fast=fast), history, rtol=1e-6, atol=1e-6)
    assert_same_weights(specimen.model.cpu(), expected.model, 1e-6)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_recorded_step_under_autocast_on_a_gpu(monkeypatch, gpu, name):
    device = pretend_gpu(monkeypatch) if gpu == "stand-in" else gpu
    assert_paths_agree(
        name, "recorded", lambda model: model.to(device), 2e-3, autocast=torch.bfloat16
    )


@pytest.mark.parametrize("batch_size", [100, 300])
def test_wide_layers_on_several_threads(cpu, threads, batch_size):
    x, y, models = torch.rand(700, 131), torch.rand(700, 5) < 0.5, []
    for count, fast in ((1, False), (1, True), (3, True)):
        threads(count)
        torch.manual_seed(0)
        models.append(lv.GuidedVAE(131, 9, 5, 150, "bernoulli").double())
        lv.fit(models[-1], x, y, epochs=1, batch_size=batch_size, seed=0, progress=False, fast=fast)
    assert_same_weights(models[0], models[1], 1e-9)
    assert_same_weights(models[1], models[2])


@pytest.mark.parametrize("batch_size", [2, 100, 300])
def test_many_classes(cpu, threads, batch_size):
    x, c, models = torch.rand(400, 40), torch.randint(150, (400, 2)), []
    for count, fast in ((1, False), (1, True), (3, True)):
        threads(count)
        torch.manual_seed(0)
        models.append(lv.CVAE(40, 3, (150, 150), 70, learned_prior=True).double())
        lv.fit(models[-1], x, c, epochs=1, batch_size=batch_size, seed=0, progress=False, fast=fast)
    assert_same_weights(models[0], models[1], 1e-9)
    assert_same_weights(models[1], models[2])


def test_frozen_and_tied_weights(device):
    def prepare(model):
        model.to(device)
        model.encoder[0].weight.requires_grad_(False)
        model.decoder[2].weight = model.encoder[2].weight

    assert_paths_agree("VAE", "recorded", prepare)


class Heavier(lv.VAE):
    def forward(self, x, y=None, beta=1.0):
        out = super().forward(x, y, beta)
        return out._replace(loss=out.loss + out.mu.abs().mean())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: setattr(model, "__class__", Heavier), "Heavier has no kernel"),
        (lambda model: model.register_forward_hook(lambda *_: None), "hooks"),
        (lambda model: model.decoder[0].register_forward_pre_hook(lambda *_: None), "hooks"),
        (lambda model: model.decoder[0].bias.register_hook(lambda grad: grad), "hooks"),
        (lambda model: model.decoder.insert(1, torch.nn.Dropout()), "Dropout has no kernel"),
        (lambda model: weight_norm(model.encoder[0]), "ParametrizedLinear has no kernel"),
        (lambda model: model.bfloat16(), "not all float32"),
    ],
)
def test_what_a_recording_cannot_express_runs_eagerly(change, reason):
    specimen = make("VAE")
    change(specimen.model)
    history = specimen.fit(lr=0.01)
    assert history.path.kind == "eager" and reason in history.path.reason
    assert history["loss"][-1] < history["loss"][0]


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a[:, :1] * b,
        lambda a, b: 2 - a.T,
        lambda a, b: a <= b,
        lambda a, b: a.logical_and(b),
        lambda a, b: torch.where((a > 0)[:, None], b, 0.0),
        lambda a, b: a + b.double(),
        lambda a, b: a.double() / b[0].double(),
        lambda a, b: a.long() / 2,
    ],
)
def test_a_recorded_pointwise_result_has_torchs_shape_and_dtype(function):
    a, b = torch.rand(3, 4), torch.rand(4)
    with recorder.Recorder([]):
        found = function(a, b)
    expected = function(a, b)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)


def test_an_unknown_op_runs_eagerly(monkeypatch):
    specimen, expected = make("VAE"), make("VAE")
    expected.fit(fast=False)
    monkeypatch.delitem(recorder._POINTWISE, "add")
    assert "eager: the step cannot be recorded (aten.add" in str(specimen.fit().path)
    assert_same_weights(specimen.model, expected.model)


def test_a_callback_may_change_the_model(device):
    def run(fast):
        def callback(epoch, _):
            model.guidance.reversal = float(epoch)
            model.decoder.requires_grad_(epoch % 2 == 1)
            model.encoder[0].bias.data = model.encoder[0].bias.data / 2

        model = (specimen := make("GuidedVAE")).model.to(device)
        specimen.fit(fast=fast, callback=callback, epochs=4)
        return model

    assert_same_weights(run(True), run(False), 2e-4)
