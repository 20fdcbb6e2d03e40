"""`TrainStep` does what a plain loop with torch's Adam does."""

import copy
import functools
import io

import pytest
import torch
from conftest import needs_gpu
from stand_ins import anywhere, gpu  # noqa: F401
from torch import nn
from zoo import BUILT_IN, ROWS, ZOO, assert_same_weights, make

import lvae_fast as lv
from lvae_fast.ops import checks
from lvae_fast.training import paths, step_cache


def prepared(name, device="cpu", dtype=torch.float64):
    specimen = make(name)
    specimen.model.to(device, dtype)
    specimen.model.set_statistics(specimen.x, specimen.y, mask=specimen.options.get("mask"))
    return specimen


def batch_of(specimen, rows=slice(16), device="cpu"):
    columns = {"x": specimen.x, "y": specimen.y, **specimen.options}
    return {name: t[rows].to(device) for name, t in columns.items() if torch.is_tensor(t)}


@pytest.fixture
def made(monkeypatch):
    """The batch size of each step that has been recorded or captured."""
    sizes, original = [], paths.StepFactory.step
    monkeypatch.setattr(paths.StepFactory, "step", lambda *a: sizes.append(a[2]) or original(*a))
    return sizes


def assert_equals_a_plain_loop(name, device, kind):
    ours, plain = prepared(name, device), prepared(name, device)
    free_bits = ours.options.get("free_bits", 0.0)
    step = lv.TrainStep(ours.model, lr=0.01, free_bits=free_bits)
    optimizer, found, expected = torch.optim.Adam(plain.model.parameter_groups()), [], []
    for i, size in enumerate([16, 16, 7, 16, 7]):
        # Batches come from the CPU and from the model's device in turn.
        batch = batch_of(ours, slice(5 * i, 5 * i + size), device if i % 2 else "cpu")
        beta, lr = 0.5 + i / 4, 0.003 if i == 3 else None
        torch.manual_seed(i)
        found.append(step(**batch, beta=beta, lr=lr))
        assert step.path.kind == kind, step.path

        torch.manual_seed(i)
        own_seed = kind == "eager"  # the CPU's eager step leaves the draw to the model
        seed = None if own_seed else torch.randint(2**62, ())
        out = plain.model(**batch, beta=beta, free_bits=free_bits, seed=seed)
        rates = plain.model.parameter_groups(lr or 0.01)
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate["lr"]
        optimizer.zero_grad()
        out.loss.backward()
        optimizer.step()
        expected.append({name: getattr(out, name).detach() for name in found[0]})
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6)
    assert_same_weights(ours.model, plain.model, 1e-6)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_recorded_step_equals_a_plain_loop(device, name):
    assert_equals_a_plain_loop(name, device, "recorded")


@pytest.mark.parametrize("name", [name for name in ZOO if name not in BUILT_IN])
def test_a_captured_step_equals_a_plain_loop(gpu, name):
    assert_equals_a_plain_loop(name, gpu, "captured")


def test_an_eager_step_equals_a_plain_loop():
    assert_equals_a_plain_loop("convolutional CVAE", "cpu", "eager")


def replace_a_layer(model):
    model.decoder[2] = copy.deepcopy(model.decoder[2])


def replace_a_parameter(model):
    model.guidance.bias = nn.Parameter(model.guidance.bias.detach() + 1)


def widen(model):
    model.decoder[2], model.decoder[4] = nn.Linear(9, 4), nn.Linear(4, 5)
    model.to(model.anchor)


def prune(model):
    """The parameters keep their addresses."""
    for p in model.decoder[2].parameters():
        p.data = p.data[:4]
    model.decoder[4].weight.data = model.decoder[4].weight.data.flatten()[:20].view(5, 4)


def move_the_memory(model):
    model.encoder[0].weight.data = model.encoder[0].weight.data / 2


def hook_again(model):
    """The first hook has left a table of hooks behind."""
    model.decoder[0].bias.register_hook(lambda grad: -grad)


CHANGES = {
    "layer": replace_a_layer,
    "parameter": replace_a_parameter,
    "shape": widen,
    "pruned": prune,
    "memory": move_the_memory,
    "values": lambda model: model.encoder[0].weight.data.mul_(2),
    "assigned": lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
    "statistics": lambda model: model.set_statistics(torch.randn(9, 5) * 100),
    "cast": lambda model: model.float().double(),
    "frozen": lambda model: model.decoder.requires_grad_(False),
    "thawed": lambda model: model.encoder.requires_grad_(True),
    "option": lambda model: setattr(model.guidance, "reversal", -3.0),
    "option as a tensor": lambda model: setattr(model.guidance, "reversal", torch.tensor(-3.0)),
    "activation": lambda model: setattr(model.decoder[1], "__class__", nn.Tanh),
    "eval": lambda model: model.eval(),
    "hook": lambda model: model.decoder.register_forward_hook(lambda _, __, out: out / 2),
    "gradient hook": lambda model: model.decoder[2].bias.register_hook(lambda grad: -grad),
    "second gradient hook": hook_again,
    "forward": lambda model: setattr(model.decoder[1], "forward", torch.tanh),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_noticed(anywhere, change):
    def run(fast):
        model = (specimen := prepared("GuidedVAE of classes", anywhere)).model
        model.encoder[2].requires_grad_(False)
        model.decoder[0].bias.register_hook(lambda grad: grad).remove()
        step = lv.TrainStep(model, lr=0.01, fast=fast)
        for i in range(4):
            if i == 2:
                CHANGES[change](model)
            metrics = step(**batch_of(specimen))
            if not fast:  # so that the expected result does not rest on the fingerprint
                step.load_state_dict(step.state_dict())
        return metrics, model.state_dict()

    torch.testing.assert_close(run(True), run(False), rtol=1e-7, atol=1e-7)


def test_a_model_that_is_moved_or_cast_keeps_its_moments(home):
    expected, moved = prepared("CVAE"), prepared("CVAE", dtype=torch.float32)
    for specimen in (expected, moved):
        step = lv.TrainStep(specimen.model, lr=0.01)
        torch.manual_seed(0)
        for i in range(4):
            step(**batch_of(specimen))
            if i == 1 and specimen is moved:
                specimen.model.to(home, torch.float64)
    assert_same_weights(moved.model.cpu(), expected.model, 1e-4)


def test_torchs_settings_are_noticed(gpu, made, request):
    specimen = prepared("VAE", gpu, torch.float32)
    step = lv.TrainStep(specimen.model)
    step(specimen.x)
    with torch.autocast(gpu.type, torch.bfloat16):
        step(specimen.x)
    assert step.path.kind == "eager" and "autocast" in step.path.reason
    step(specimen.x), step(specimen.x)
    assert len(made) == 2
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(
        functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision)
    )
    matmul.fp32_precision = "tf32"
    step(specimen.x)
    assert len(made) == 3 and step.path.kind == "recorded"


def test_a_model_that_is_as_it_was_is_not_recorded_again(made):
    specimen = prepared("GuidedVAE")
    step = lv.TrainStep(specimen.model)
    for _ in range(3):
        step(specimen.x, specimen.y), step(specimen.x.numpy(), specimen.y.tolist())
        specimen.model.eval().encode(specimen.x)
        specimen.model.train()
    assert made == [ROWS]


def test_batches_of_ever_new_sizes_are_not_all_recorded(made):
    specimen = prepared("VAE")
    step = lv.TrainStep(specimen.model)
    for size in range(1, ROWS):
        step(specimen.x[:size]), step(specimen.x[:1])
    assert len(made) < 12 and made.count(1) == 1, "the size in constant use is kept"
    assert len(step._steps._steps) == step_cache._MOST_STEPS
    step(specimen.x)
    assert step.path.kind == "eager" and "too often" in step.path.reason
    for _ in range(step_cache._PRICE):
        step(specimen.x)
    assert step.path.kind == "recorded"


@pytest.mark.parametrize("fast", [True, False])
def test_a_stale_autograd_graph_raises(home, fast):
    specimen = prepared("VAE", home)
    for train in (
        lambda: lv.TrainStep(specimen.model, fast=fast)(specimen.x),
        lambda: specimen.fit(fast=fast),
    ):
        loss = specimen.model(specimen.x).loss
        train()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_trains_whatever_the_gradient_mode(anywhere, mode, fast):
    def run(first_mode):
        specimen = prepared("CVAE", anywhere)
        step, x = lv.TrainStep(specimen.model, fast=fast), specimen.x.requires_grad_()
        with first_mode():
            step(x, specimen.y)
        assert not step(x, specimen.y)["loss"].requires_grad and x.grad is None
        return specimen.model

    assert_same_weights(run(mode), run(torch.enable_grad))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_saved_state_resumes(anywhere, dtype):
    def train(step):
        torch.manual_seed(0)
        step(**batch_of(whole)), step(**batch_of(whole))

    whole, resumed = prepared("GuidedVAE", anywhere, torch.float32), prepared("GuidedVAE", anywhere)
    first, second = lv.TrainStep(whole.model, 0.02), lv.TrainStep(resumed.model.to(dtype))
    train(first), train(second)
    torch.save(first.state_dict(), file := io.BytesIO())
    file.seek(0)
    second.load_state_dict(torch.load(file, map_location="cpu"))
    resumed.model.load_state_dict(whole.model.state_dict())
    train(first), train(second)
    assert_same_weights(resumed.model.float(), whole.model, 0 if dtype is torch.float32 else 1e-3)


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda s: s.pop("steps"), ValueError, "a TrainStep's state_dict"),
        (lambda s: s.update(steps=-1), ValueError, "steps must be at least 0"),
        (lambda s: s["moments"].update(other=torch.ones(2)), ValueError, "other, which the model"),
        (lambda s: s["moments"]["decoder.4.bias"].resize_(2, 4), ValueError, r"shape \(2, 5\)"),
        (
            lambda s: s["moments"].update({"decoder.4.bias": torch.ones(2, 5).long()}),
            TypeError,
            "decoder.4.bias in state must be a float32 or float64 tensor, not torch.int64",
        ),
    ],
)
def test_a_bad_state_is_refused_whole(damage, error, message):
    specimen = prepared("VAE")
    step = lv.TrainStep(specimen.model)
    step(specimen.x)
    state = step.state_dict()
    step(specimen.x)
    before = step.state_dict()
    damage(state)
    with pytest.raises(error, match=message):
        step.load_state_dict(state)
    torch.testing.assert_close(step.state_dict(), before, rtol=0, atol=0)


def test_a_deep_copy_trains_a_model_of_its_own(home):
    specimen = prepared("VAE", home)
    step = lv.TrainStep(specimen.model)
    step(specimen.x)
    model, other = copy.deepcopy((specimen.model, step))
    for each in (step, other):
        torch.manual_seed(0)
        each(specimen.x)
    assert_same_weights(model, specimen.model)


def with_label(y, value):
    return torch.cat([y[:-1], torch.full_like(y[:1], value)])


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(
    "name", ["GuidedVAE of classes", "CVAE of a vector", "VAE of negative binomial counts"]
)
def test_each_tensor_may_be_on_the_cpu_or_the_gpu(gpu, name, fast):
    def trained(is_on_gpu):
        specimen = make(name)
        model, batch = specimen.model.to(gpu, torch.float64), batch_of(specimen)
        batch = {key: t.to(gpu) if is_on_gpu(key) else t for key, t in batch.items()}
        model.set_statistics(batch["x"], batch.get("y"), mask=batch.get("mask"))
        step = lv.TrainStep(model, fast=fast)
        step(**batch), step(**batch)
        lv.fit(model, **batch, epochs=1, seed=0, progress=False, fast=fast)
        return model

    expected = trained(lambda key: True)
    for odd in batch_of(make(name)):
        for is_on_gpu in (odd.__eq__, odd.__ne__):
            assert_same_weights(trained(is_on_gpu), expected, 1e-9)


def test_set_statistics_takes_a_mask_on_the_cpu_for_data_elsewhere(monkeypatch):
    """The meta device has no values, so this stops where the first one would be read."""

    def stop(name, values, *_):
        raise InterruptedError(values.device)

    model, x, _, options = make("VAE with missing values")
    monkeypatch.setattr(checks, "within", stop)
    with pytest.raises(InterruptedError, match="meta"):
        model.to("meta").set_statistics(x.to("meta"), mask=options["mask"])


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_gpu)])
def test_labels_on_the_cpu_are_checked_when_the_rest_is_elsewhere(device):
    model, x, y, _ = prepared("CVAE", device)
    with pytest.raises(ValueError, match="label 3 in row 49"):
        lv.TrainStep(model)(x.to(device), with_label(y, 3))


@pytest.mark.parametrize(
    ("name", "call", "error", "message"),
    [
        ("CVAE", lambda step, x, y: step(x), TypeError, "y is required"),
        ("CVAE", lambda step, x, y: step([x, y]), TypeError, r"step\(\*batch\)"),
        ("CVAE", lambda step, x, y: step(x[:, :3], y), ValueError, r"shape \(rows, 5\)"),
        ("CVAE", lambda step, x, y: step(x, y[:9]), ValueError, "y has 9 rows"),
        ("CVAE", lambda step, x, y: step(x[:0], y[:0]), ValueError, "x has no rows"),
        ("CVAE", lambda step, x, y: step(x, y, beta=-1), ValueError, "beta must be"),
        ("CVAE", lambda step, x, y: step(x, y, lr=torch.nan), ValueError, "lr must be"),
        ("CVAE", lambda step, x, y: step(x, y, size_factor=y), ValueError, "size_factor belongs"),
        ("CVAE", lambda step, x, y: step(x, with_label(y, 3)), ValueError, "label 3 in row 49"),
        ("GuidedVAE", lambda step, x, y: step(x, with_label(y.long(), 2)), ValueError, "label 2"),
        *[
            (
                "GuidedVAE of classes",
                lambda step, x, y, v=v: step(x, with_label(y, v)),
                ValueError,
                m,
            )
            for v, m in [(2, "2.0 in row 49, column 0"), (-1, "column 1"), (0.5, "label 0.5")]
        ],
    ],
)
def test_a_bad_call_changes_nothing(name, call, error, message):
    specimen = prepared(name)
    step, x = lv.TrainStep(specimen.model), specimen.x.nan_to_num()
    step(x, specimen.y)
    before = copy.deepcopy(specimen.model)
    with pytest.raises(error, match=message):
        call(step, x, specimen.y)
    assert_same_weights(specimen.model, before)
    assert step.state_dict()["steps"] == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": nn.Linear(1, 1)}, TypeError, "one of lvae_fast's models"),
        ({"lr": -1}, ValueError, "lr must be"),
        ({"capture": "yes"}, TypeError, "capture must be"),
        ({"capture": True, "fast": False}, ValueError, "needs fast=True"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        lv.TrainStep(**{"model": lv.VAE(1, 1), **options})


def test_missing_statistics_are_pointed_out_once():
    step, x = lv.TrainStep(lv.VAE(5, 2)), torch.randn(9, 5)
    assert step.path is None
    with pytest.warns(UserWarning, match="set_statistics") as caught:
        step(x), step(x[:3])
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("likelihood", "argument", "value", "message"),
    [
        ("gaussian", "x", torch.nan, "x has nan in row 2, column 1"),
        ("bernoulli", "x", 255, "x has 255 in row 2, column 1"),
        ("poisson", "x", -1, "x has -1 in row 2, column 1"),
        ("poisson", "size_factor", 0, "size_factor has 0 in row 2"),
        ("gaussian", "y", torch.inf, "has inf in row 2, column 1"),
    ],
)
def test_a_bad_value_on_the_cpu_is_refused_before_it_spoils_the_weights(
    likelihood, argument, value, message
):
    model = lv.CVAE(3, 2, hidden=4, likelihood=likelihood, condition_dim=2)
    batch = {"x": torch.rand(5, 3), "y": torch.rand(5, 2)}
    batch |= {"size_factor": torch.ones(5)} if likelihood == "poisson" else {}
    model.set_statistics(**batch)
    step = lv.TrainStep(model)
    step(**batch)
    before = copy.deepcopy(model.state_dict())
    batch[argument][(2, 1)[: batch[argument].ndim]] = value
    with pytest.raises(ValueError, match=message):
        step(**batch)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
