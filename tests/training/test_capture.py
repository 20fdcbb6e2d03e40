"""On a GPU, what cannot be recorded is captured, unless a graph might freeze its Python."""

import importlib
import math
import random

import numpy as np
import pytest
import torch
from stand_ins import gpu, pretend_gpu  # noqa: F401
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from zoo import BUILT_IN, ZOO, assert_paths_agree, assert_same_weights, make

import lvae_fast as lv
from lvae_fast.ops import graphs
from lvae_fast.ops.op import Op
from lvae_fast.training import captured, recorder, runner
from lvae_fast.training.inspection import Inspection

SCALE, TABLE = 0.5, [1.0]
KINDS = pytest.mark.parametrize(
    ("name", "kind"), [("CVAE", "recorded"), ("convolutional CVAE", "captured")]
)


@pytest.fixture
def same_draws(gpu, monkeypatch):
    """The stand-in has one generator for seeds and dropout, so all paths must take turns alike."""
    if gpu.type == "cpu":
        monkeypatch.setattr(runner, "_MOST_OTHERS", 1)


@pytest.mark.parametrize("name", [name for name in ZOO if name not in BUILT_IN])
def test_convolutions_batch_norm_and_dropout(gpu, same_draws, name):
    assert_paths_agree(name, "captured", lambda model: model.to(gpu, torch.float64), 1e-7)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_step_that_cannot_be_recorded(gpu, monkeypatch, name):
    monkeypatch.delitem(recorder._POINTWISE, "mul")
    assert_paths_agree(name, "captured", lambda model: model.to(gpu, torch.float64), 1e-7)


@pytest.mark.parametrize("name", ["CVAE of columns", "GuidedVAE", "UnsupervisedGuidedVAE"])
def test_ops_that_have_a_kernel_only_in_a_recording(monkeypatch, name):
    """As on a GPU, every call must take the reference, during the rehearsal too."""
    monkeypatch.delitem(recorder._POINTWISE, "mul")
    for module in ("mlp", "warp", "class_sums", "guidance_loss"):
        for op in vars(importlib.import_module(f"lvae_fast.ops.{module}")).values():
            if isinstance(op, Op):
                monkeypatch.setattr(op, "has_kernel", lambda _: False)
                monkeypatch.setattr(op, "plans", {})
    seen, dispatch = set(), captured._RefuseHostWork.__torch_dispatch__
    monkeypatch.setattr(
        captured._RefuseHostWork,
        "__torch_dispatch__",
        lambda *a: seen.add(str(a[1])) or dispatch(*a),
    )
    pretend_gpu(monkeypatch)
    assert_paths_agree(name, "captured", torch.nn.Module.double, 1e-7)
    assert "aten.addmm.default" in seen and "lvae_fast.mlp.default" not in seen


def test_half_precision_and_autocast(gpu, same_draws):
    assert_paths_agree("CVAE", "captured", lambda model: model.to(gpu, torch.bfloat16), 5e-2)
    options = {"tolerance": 5e-2, "autocast": torch.bfloat16}
    assert_paths_agree("convolutional VAE", "captured", lambda model: model.to(gpu), **options)


@KINDS
def test_an_autograd_graph_that_is_still_held(gpu, name, kind):
    specimen = make(name)
    held = specimen.model.to(gpu)(specimen.x, specimen.y)
    assert specimen.fit().path.kind == kind and held.loss.grad_fn is not None


@KINDS
def test_a_data_loader(gpu, name, kind):
    def run(fast):
        model, x, y, _ = make(name)
        loader = DataLoader(TensorDataset(x, y), 16, shuffle=True, pin_memory=gpu.type == "cuda")
        model.to(gpu, torch.float64)
        return model, lv.fit(model, loader, epochs=2, seed=0, progress=False, fast=fast)

    (model, history), (expected, expected_history) = run(True), run(False)
    assert history.path.kind == kind
    torch.testing.assert_close(history, expected_history, rtol=1e-7, atol=1e-7)
    assert_same_weights(model, expected, 1e-7)


def halved(x):
    return x * SCALE


def shaken(x):
    return x * random.random()


class Net(nn.Module):
    """A decoder with all kinds of attributes. Tests give it a `forward`."""

    depth = 2

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 5)
        self.layers = nn.ModuleList([nn.Linear(5, 5), nn.Linear(5, 5)])
        self.register_buffer("age", torch.ones(()))
        self.calls, self.sizes, self.seen, self.tensor = 0, (-1, 5), [], torch.ones(())
        self.activation, self.norm = torch.tanh, shaken

    def steady(self, x):
        return self.linear(x).relu()

    def count(self):
        self.calls += 1
        return self.calls

    @property
    def noise(self):
        return random.random()


def with_forward(forward):
    torch.manual_seed(0)
    return lv.VAE(5, 6, 9, "squared_error", decoder=type("Own", (Net,), {"forward": forward})())


def loop(self, z, gain=2.0):
    x, parts = self.linear(z), []
    for i, layer in enumerate(self.layers):
        x = x + layer(x) * gain if self.training and i < self.depth else x @ layer.weight
        parts.append(x)
    return torch.stack(parts).mean(0).view(*self.sizes)


def through_an_alias(self, z):
    alias = self
    return alias.norm(self.linear(z))


def fills_a_list(self, z):
    self.seen.append(z)
    return self.linear(z)


def sets_an_element(self, z):
    TABLE[0] += 1
    return self.linear(z)


def imports(self, z):
    from time import time

    return self.linear(z) * time()


STATIC = {
    "loop": loop,
    "method": lambda self, z: self.activation(self.steady(z)),
    "functions": lambda self, z: functional.gelu(halved(self.linear(z))) / math.sqrt(len(z)),
    "buffer": lambda self, z: self.linear(z) / self.age.add_(1).sqrt(),
    "noise": lambda self, z: self.linear(z + torch.randn_like(z))[:, : z.shape[1] - 1],
}
DYNAMIC = {
    "Net.count assigns to calls": lambda self, z: self.linear(z) / self.count(),
    "uses random": lambda self, z: self.linear(z) * random.random(),
    "uses np": lambda self, z: self.linear(z) * np.random.rand(),
    "shaken uses random": lambda self, z: shaken(self.linear(z)),
    "shaken uses": through_an_alias,
    "uses noise": lambda self, z: self.linear(z) * self.noise,
    "uses tensor": lambda self, z: self.linear(z) * self.tensor,
    "uses TABLE": lambda self, z: self.linear(z) * TABLE[0],
    "uses seen.append": fills_a_list,
    "TABLE": sets_an_element,
    "IMPORT_NAME": imports,
    "uses print": lambda self, z: print(z) or self.linear(z),
    "manual_seed": lambda self, z: torch.manual_seed(0) and self.linear(z),
    "Module.train": lambda self, z: self.linear.train(not self.training)(z),
    "uses register_hook": lambda self, z: z.register_hook(shaken) and self.linear(z),
    "a default that can change": lambda self, z, seen=[]: self.linear(z) * len(seen),
}


@pytest.mark.parametrize("name", STATIC)
def test_a_static_forward_is_captured(gpu, same_draws, name):
    x, models = torch.randn(40, 5), [with_forward(STATIC[name]).to(gpu) for _ in range(2)]
    options = {"epochs": 2, "batch_size": 16, "seed": 0, "progress": False}
    path = lv.fit(models[0], x, **options).path
    assert path == ("captured", "the model has your own decoder")
    assert "capture=False" in lv.fit(models[1], x, **options, capture=False).path.reason
    assert_same_weights(*models, 1e-4)


@pytest.mark.parametrize("doubt", DYNAMIC)
def test_python_that_may_do_something_new_is_doubted(doubt):
    assert doubt in Inspection(with_forward(DYNAMIC[doubt])).doubt


@pytest.mark.parametrize(
    ("layer", "doubt"),
    [
        (nn.LSTM(1, 1), "LSTM is not one of torch's plain layers"),
        (type("Own", (nn.Conv1d,), {"_conv_forward": shaken})(1, 1, 1), "replaces _conv_forward"),
        (type("Own", (nn.Module,), {"__call__": shaken})(), "replaces __call__"),
        (type("Own", (nn.Module,), {"forward": torch.no_grad()(halved)})(), "too general"),
        (type("Own", (nn.Sequential,), {"__init__": lambda s: nn.Module.__init__(s)})(), None),
    ],
)
def test_classes_of_layers(layer, doubt):
    found = Inspection(lv.VAE(5, 6, decoder=nn.Sequential(layer))).doubt
    assert found is None if doubt is None else doubt in found


def test_a_counting_network_is_frozen_only_on_request(gpu):
    def calls(**options):
        model = with_forward(lambda self, z: self.linear(z) / self.count()).to(gpu)
        step, x = lv.TrainStep(model, **options), torch.randn(9, 5)
        for _ in range(20):
            step(x)
        return model.decoder.calls, step.path

    count, path = calls()
    assert count == 20 and path.kind == "eager" and "capture=True" in path.reason
    count, path = calls(capture=True)
    assert count < 5 and path.kind == "captured"


def test_hooks_are_captured_only_on_request(gpu):
    def prepare(model):
        model.to(gpu).decoder[0].weight.register_hook(lambda grad: -grad)

    assert_paths_agree("VAE", "eager", prepare)
    assert_paths_agree("VAE", "captured", prepare, capture=True)


def test_a_variable_that_the_network_reads_is_watched(gpu, monkeypatch):
    def run(fast):
        model = with_forward(lambda self, z: halved(self.linear(z)) * self.depth).to(gpu)
        step, x = lv.TrainStep(model, fast=fast), torch.randn(9, 5)
        for scale, depth in [(0.5, 2), (3.0, 2), (3.0, 7)]:
            monkeypatch.setitem(globals(), "SCALE", scale)
            monkeypatch.setattr(Net, "depth", depth)
            yield step(x)
        assert step.path.kind == ("captured" if fast else "eager")

    torch.testing.assert_close(list(run(True)), list(run(False)))


def assert_falls_back(device, forward, cause):
    def prepare(model):
        last = type("Own", (nn.Module,), {"forward": forward})()
        model.to(device).decoder.net.append(last)

    assert_paths_agree("convolutional GuidedVAE", "eager", prepare, 0, capture=True)
    prepare((specimen := make("convolutional GuidedVAE")).model)
    assert f"capturing it failed: {cause}" in specimen.fit(capture=True).path.reason


@pytest.mark.parametrize(
    "forward", [lambda _, x: x if x.sum() > 0 else -x, lambda _, x: x + x[x > 0].mean()]
)
def test_a_network_that_reads_values_falls_back_with_nothing_changed(gpu, forward):
    assert_falls_back(gpu, forward, "the model reads a tensor's values on the host")


def test_a_capture_that_fails_late_falls_back_with_nothing_changed(gpu, monkeypatch):
    def capture(work, *arguments, **options):
        def fail():
            work()
            raise RuntimeError("out of memory\nand more")

        return original(fail, *arguments, **options)

    original = graphs.capture
    monkeypatch.setattr(graphs, "capture", capture)
    assert_falls_back(gpu, lambda _, x: x, "out of memory")


def test_a_number_drawn_on_the_cpu_is_not_frozen(gpu, monkeypatch):
    if gpu.type == "cpu":
        monkeypatch.setattr(captured.native, "is_gpu", lambda t: t.shape != (1,))
    model = with_forward(lambda self, z: self.linear(z) * torch.rand(1)[0]).to(gpu)
    step = lv.TrainStep(model)
    step(torch.randn(9, 5))
    assert step.path.kind == "eager" and "random numbers on the CPU" in step.path.reason


def test_the_models_own_error_is_raised(gpu):
    step = lv.TrainStep(with_forward(lambda self, z: self.linear(z)[:, :3]).to(gpu))
    with pytest.raises(ValueError, match="the decoder's output must have shape"):
        step(torch.randn(9, 5))
