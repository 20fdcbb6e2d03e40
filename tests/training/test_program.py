"""A step program's gradients and updates, on shapes that reach each of the CUDA planner's choices.

Adam hides a gradient's scale from the weights, so these tests compare its moments as well.
"""

import copy

import pytest
import torch
from conftest import ON_SHIM, SHIM_DEVICES, needs_gpu, use, use_shim
from frames import customers
from hypothesis import given
from hypothesis import strategies as st
from zoo import BUILT_IN, make

import lvae_fast as lv
from lvae_fast.ops.program import Program

GPUS = (
    [pytest.param(name, id=f"module-{name}") for name in ("H100", "A100", "T4")]
    if ON_SHIM
    else [pytest.param("cuda", marks=needs_gpu)]
)


@pytest.fixture(params=GPUS)
def gpu(request, monkeypatch):
    if not ON_SHIM:
        return use("cuda", monkeypatch)
    use_shim(monkeypatch, SHIM_DEVICES[request.param])
    return torch.device("cpu")


@pytest.fixture
def programs(monkeypatch):
    """The programs that have run."""
    found, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda self, steps: found.append(self) or run(self, steps))
    return found


def trained(model, x, y, steps=2, free_bits=0.0, fast=True, autocast=None, **options):
    """The last step's metrics, Adam's first moments, and how far the model's tensors moved."""
    model = copy.deepcopy(model)
    before = {name: t.double().clone() for name, t in model.state_dict().items()}
    step = lv.TrainStep(model, free_bits=free_bits, fast=fast, autocast=autocast)
    torch.manual_seed(0)
    for _ in range(steps):
        metrics = step(x, y, beta=0.7, **options)
    assert step.path.kind == ("recorded" if fast else "eager"), step.path
    moments = {name: both[0] for name, both in step.state_dict()["moments"].items()}
    return metrics, moments, {n: t.double() - before[n] for n, t in model.state_dict().items()}


def worst_error(found, expected):
    """The largest error of a tensor, relative to its norm or, if that is tiny, to the others'."""
    floor = 1e-3 * max(t.norm() for t in expected.values())
    errors = [(found[n].double() - t).norm() / max(t.norm(), floor) for n, t in expected.items()]
    return torch.stack(errors).max().item()


def errors_against_float64(model, x, y, autocast=None, **options):
    model.set_statistics(x, y, **{k: v for k, v in options.items() if k == "mask"})
    found = trained(model, x, y, autocast=autocast, **options)
    expected = trained(copy.deepcopy(model).double(), x, y, fast=False, **options)
    return [worst_error(*pair) for pair in zip(found, expected, strict=True)]


def assert_matches_autograd(model, x, y, **options):
    metrics, moments, moves = errors_against_float64(model, x, y, **options)
    if model.anchor.dtype is torch.float64:
        assert max(metrics, moments, moves) < 1e-8
    else:
        # Where a gradient is nearly zero, its rounding decides which way Adam moves.
        assert metrics < 1e-5 and moments < 1e-4 and moves < 2e-2


def specimen(kind, features, hidden, latent, likelihood, labels, rows, **options):
    """A model and a batch. `labels` are a CVAE's or a GuidedVAE's numbers of classes."""
    torch.manual_seed(0)
    x = torch.rand(rows, *features) if isinstance(features, tuple) else torch.rand(rows, features)
    x = torch.poisson(4 * x) if likelihood in ("poisson", "negative_binomial") else x
    y = torch.stack([torch.randint(k, (rows,)) for k in labels], 1) if labels else None
    arguments = [labels] if labels else []
    model = getattr(lv, kind)(
        features, latent, *arguments, hidden=hidden, likelihood=likelihood, **options
    )
    return model, x, y


def on(device, model, x, y, dtype=torch.float32):
    return model.to(device, dtype), x.to(device), None if y is None else y.to(device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", BUILT_IN)
def test_every_model(device, name, dtype):
    model, x, y, options = make(name)
    assert_matches_autograd(*on(device, model, x, y, dtype), **options)


SHAPES = {
    "one row": ("CVAE", 5, 9, 3, "squared_error", [3], 1),
    "as many features as rows": ("VAE", 24, 24, 24, "gaussian", [], 24),
    "tiles of many rows": ("GuidedVAE", 7, 12, 5, "gaussian", [2, 3], 1100),
    "wide": ("CVAE", 333, 211, 7, "bernoulli", [5], 21),
    "wide and aligned": ("VAE", 400, 224, 8, "gaussian", [], 40),
    "wide, with many rows": ("CVAE", 67, (263,), 3, "bernoulli", [2], 900),
    "wide and aligned, with more rows": ("VAE", 600, (20,), 4, "squared_error", [], 1750),
    "many features": ("CVAE", 2101, 30, 3, "negative_binomial", [4], 19),
    "long rows on a narrow layer": ("VAE", 2500, (6,), 2, "poisson", [], 9),
    "a large latent": ("VAE", 6, 10, 300, "gaussian", [], 10),
    "deep": ("VAE", 5, (6,) * 45, 2, "gaussian", [], 6),
    "many classes": ("CVAE", 6, 20, 2, "bernoulli", [700, 3], 12),
    "many attributes": ("GuidedVAE", 9, 16, 40, "bernoulli", [2] * 35, 18),
    "attributes of many classes": ("GuidedVAE", 9, 16, 50, "gaussian", [40, 2, 7], 30),
    "one attribute": ("GuidedVAE", 9, 16, 4, "poisson", [3], 10),
    "images": ("UnsupervisedGuidedVAE", (3, 13, 11), 16, 7, "bernoulli", [], 9),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", SHAPES)
def test_every_kind_of_plan(gpu, name, dtype):
    assert_matches_autograd(*on(gpu, *specimen(*SHAPES[name]), dtype))


def table_specimen(kind, rows):
    """With rows enough for some numbers to have logits of their own, and then a batch of them."""
    x, y = customers(700)
    labels = {"VAE": [], "CVAE": [y], "GuidedVAE": [y]}[kind]
    model = getattr(lv, kind).for_data(x, *labels)
    assert 0 < model.observation.smooth < model.observation.ordinal
    return model, x[:rows], y[:rows] if labels else None


@pytest.mark.parametrize(
    ("kind", "rows", "dtype"),
    [("CVAE", 37, torch.float32), ("GuidedVAE", 1, torch.float64), ("VAE", 170, torch.float64)],
)
def test_a_table(device, kind, rows, dtype):
    model, x, y = table_specimen(kind, rows)
    options = {"mask": torch.rand(x.shape) < 0.8} if kind == "VAE" else {}
    assert_matches_autograd(model.to(device, dtype), x, y, **options)


def test_a_tables_step_has_few_launches_and_jobs(gpu, programs):
    model, x, y = table_specimen("CVAE", 128)
    lv.fit(model.to(gpu), x, y, epochs=1, batch_size=128, progress=False)
    launches = programs[0].describe()
    assert len(launches) == 2 and len(launches[0]) <= 25


def test_large_products_go_to_cublas(gpu, programs):
    """In float64 they are large sooner. The first layer's input needs no gradient."""
    shape = "CVAE", 1021, (1027,), 3, "bernoulli", [2], 66
    assert_matches_autograd(*on(gpu, *specimen(*shape), torch.float64))
    assert programs[0].describe().count(["cublas"]) == 5


@pytest.mark.parametrize(
    ("width", "rows"), [(24, 4), (260, 4), pytest.param(1024, 1024, marks=needs_gpu)]
)
def test_a_run_of_many_steps_is_those_steps(device, width, rows):
    """The run is long enough for graphs, which the wider models use. The widest uses cuBLAS."""
    if width > 1000 and device.type != "cuda":
        pytest.skip("too slow")
    model, x, y = on(device, *specimen("CVAE", width, (width,), 3, "bernoulli", [2], 19 * rows + 1))
    options = dict(epochs=2, batch_size=rows, seed=0, progress=False)
    expected = lv.fit(copy.deepcopy(model), x, y, fast=False, **options)
    autocast = torch.bfloat16 if width > 1000 else None
    found = lv.fit(model, x, y, autocast=autocast, **options)
    assert found.path.kind == "recorded"
    torch.testing.assert_close(found, expected, rtol=1e-2 if autocast else 1e-4, atol=0)


@given(
    kind=st.sampled_from(["VAE", "CVAE", "GuidedVAE"]),
    features=st.integers(1, 70) | st.integers(200, 300),
    hidden=st.lists(st.integers(1, 40) | st.integers(130, 270), min_size=1, max_size=3),
    spare=st.integers(1, 9),
    likelihood=st.sampled_from(["squared_error", "gaussian", "bernoulli", "negative_binomial"]),
    labels=st.lists(st.integers(2, 5), min_size=1, max_size=7),
    rows=st.integers(2, 70),
    masked=st.booleans(),
    free_bits=st.sampled_from([0.0, 0.02]),
    stored=st.sampled_from([torch.float32, torch.float64, torch.float16, torch.uint8]),
    frozen=st.integers(0, 30),
)
def test_random_models(
    gpu, kind, features, hidden, spare, likelihood, labels, rows, masked, free_bits, stored, frozen
):
    labels = [] if kind == "VAE" else labels
    latent = spare + (sum(labels) - len(labels) if kind == "GuidedVAE" else 0)
    model, x, y = specimen(kind, features, tuple(hidden), latent, likelihood, labels, rows)
    for parameter in list(model.parameters())[frozen : frozen + 2]:
        parameter.requires_grad_(False)
    options = {"mask": torch.rand(x.shape, device=gpu) < 0.8} if masked else {}
    x = (x.round() if stored is torch.uint8 else x).to(stored).T.contiguous().T
    assert_matches_autograd(*on(gpu, model, x, y, torch.float64), free_bits=free_bits, **options)


@pytest.mark.parametrize("activation", ["ReLU", "LeakyReLU", "Tanh", "Sigmoid"])
def test_every_activation(gpu, activation):
    model, x, y = specimen("VAE", 6, 9, 3, "bernoulli", [], 10)
    model.encoder[1], model.decoder[3] = getattr(torch.nn, activation)(), torch.nn.Tanh()
    model.encoder.append(getattr(torch.nn, activation)())
    model.decoder[0].bias = None
    assert_matches_autograd(*on(gpu, model, x, y, torch.float64))


def test_tf32_is_used_only_where_torch_allows_it(device, request):
    def error(**options):
        return errors_against_float64(*on(device, *specimen(*SHAPES["wide"])), **options)[1]

    has_tf32 = ON_SHIM or (device.type == "cuda" and torch.cuda.get_device_capability()[0] >= 8)
    assert error() < 1e-5
    if has_tf32:
        assert 1e-5 < error(autocast=torch.bfloat16) < 1e-2
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.backends.cuda.matmul.allow_tf32 = True
    assert 1e-5 < error() < 1e-2 if has_tf32 else error() < 1e-5


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_a_nan_in_a_wide_layer_reaches_the_loss(gpu, autocast):
    model, x, y = on(gpu, *specimen(*SHAPES["wide"]))
    # This is the NaN that a GPU's own arithmetic makes.
    model.encoder[0].weight.data.view(torch.int32)[3, 5] = 0x7FFFFFFF
    assert lv.TrainStep(model, autocast=autocast)(x, y)["loss"].isnan()


@pytest.mark.parametrize(
    ("kind", "labels"),
    [("CVAE", [0, 2]), ("CVAE", [0, 0.5]), ("GuidedVAE", [0, 2]), ("GuidedVAE", [0, -1])],
)
def test_a_bad_label_makes_the_loss_nan(gpu, kind, labels):
    model, x, y = on(gpu, *specimen(kind, 4, 8, 3, "bernoulli", [2], 2))
    step = lv.TrainStep(model)
    assert step(x, y.float())["loss"].isfinite()
    assert step(x, torch.tensor(labels, dtype=torch.float32, device=gpu)[:, None])["loss"].isnan()


def test_weights_that_are_changed_between_steps_are_used(gpu):
    model, x, y = on(gpu, *specimen("CVAE", 5, 9, 3, "bernoulli", [3], 8))
    step = lv.TrainStep(model, lr=0)
    step(x, y)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert step(x, y)["loss"].item() == pytest.approx(5 * torch.tensor(2.0).log().item())


def test_runs_repeat_bit_for_bit(gpu):
    model, x, y = on(gpu, *specimen(*SHAPES["images"]))
    torch.testing.assert_close(trained(model, x, y), trained(model, x, y), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "most_launches", "most_jobs"),
    [
        (("CVAE", 2, 128, 2, "squared_error", [2]), 3, 23),
        (("CVAE", 2, 128, 2, "gaussian", [2]), 3, 23),
        (("GuidedVAE", 64, 128, 16, "bernoulli", [2] * 3), 3, 30),
        (("GuidedVAE", 64, 128, 16, "gaussian", [2] * 3), 3, 30),
        (("GuidedVAE", 64, 128, 16, "gaussian", [2] * 10), 4, 30),
        (("CVAE", 784, 400, 20, "bernoulli", [10]), 18, 23),
    ],
)
def test_a_step_has_few_launches_and_jobs(gpu, programs, shape, most_launches, most_jobs):
    """`most_jobs` bounds each launch before the last, which has the gradients and their updates."""
    model, x, y = on(gpu, *specimen(*shape, 128))
    lv.fit(model, x, y, epochs=1, progress=False)
    launches = programs[0].describe()
    assert len(launches) <= most_launches and any("gradient" in job for job in launches[-1])
    assert max(map(len, launches[:-1])) <= most_jobs
