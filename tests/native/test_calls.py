"""Single calls of the networks on the CUDA engine: every kind of plan, and the plans' cache."""

import ctypes
import itertools
import sys

import pytest
import torch
from agreement import assert_agrees, guidance_inputs, halves, heads, laid_out, results
from conftest import MODULE, ON_SHIM, SHIM_DEVICES, needs_gpu, use_shim

import lvae_fast as lv
from lvae_fast.ops import program

needs_shim = pytest.mark.skipif(not ON_SHIM, reason="needs the shim: see tests/native/run")


@pytest.fixture(
    params=[
        *(pytest.param(name, id=f"module-{name}", marks=needs_shim) for name in ("H100", "T4")),
        pytest.param("cuda", marks=needs_gpu),
    ]
)
def gpu(request, monkeypatch):
    """New tensors start as NaN, so that a kernel that reads what it never wrote is found out."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    if request.param == "cuda":
        return torch.device("cuda")
    use_shim(monkeypatch, SHIM_DEVICES[request.param])
    return torch.device("cpu")


def network(rows, widths, counts=(), device="cpu"):
    """A call for `assert_agrees`, and its inputs."""
    parameters = [p[0] for p in heads(1, [widths[0] + sum(counts), *widths[1:]], device=device)]
    classes = None
    if counts:
        classes = torch.stack([torch.randint(k, (rows,), device=device) for k in counts], 1)
    activations = ["silu"] * (len(widths) - 2) + ["identity"]

    def call(ops, x, *p):
        return ops.mlp(x, *halves(p), activations, classes=classes, counts=counts)

    return call, [torch.randn(rows, widths[0], device=device), *parameters]


def classifier_heads(rows, groups, widths, masked=True, device="cpu"):
    mask = torch.rand(groups, widths[0], device=device) < 0.8 if masked else None
    inputs = [torch.randn(rows, widths[0], device=device), *heads(groups, widths, device=device)]
    return lambda ops, z, *p: ops.head_logits(z, *halves(p), mask=mask, activation="tanh"), inputs


def guidance(rows, latent, counts, hidden, device="cpu"):
    y, inputs = guidance_inputs(rows, latent, counts, hidden, device=device)

    def call(ops, z, slope, bias, *p):
        return ops.guidance_loss(z, y, slope, bias, *halves(p), n_classes=counts, activation="silu")

    return call, inputs


PLANS = {
    "narrow": (network, 37, [2, 32, 30, 3], [5]),
    "wide": (network, 19, [301, 270, 6]),
    "wide and aligned": (network, 8, [260, 264, 8]),
    "tall": (network, 1100, [5, 18, 2]),
    "staged": (network, 1100, [6, 259]),
    "deep": (network, 5, [3] * 14),
    "split heads": (classifier_heads, 21, 7, [50, 70, 3]),
    "split heads with no mask": (classifier_heads, 21, 7, [50, 70, 4], False),
    "split heads on tensor cores": (classifier_heads, 70, 31, [18, 41, 1]),
    "large heads": (classifier_heads, 100, 6, [129, 130, 1]),
    "split guidance": (guidance, 30, 12, [2, 3, 2, 2, 4, 2], [64, 50]),
    "guidance on tensor cores": (guidance, 75, 33, [2] * 30, [18]),
}


def node_name(call, inputs):
    out = call(lv.ops, *[x.detach().requires_grad_() for x in inputs])
    return (out[0] if isinstance(out, tuple) else out).grad_fn.name()


@pytest.mark.parametrize("name", PLANS)
def test_each_kind_of_plan_agrees_with_the_reference(gpu, name):
    make, *arguments = PLANS[name]
    call, inputs = make(*arguments, device=gpu)
    assert node_name(call, inputs) in [
        f"{op}FunctionBackward" for op in ("Mlp", "HeadLogits", "GuidanceLoss")
    ]
    assert_agrees(call, inputs, ulps=16)


@pytest.mark.parametrize("layout", ["transposed", "offset"])
def test_backward_may_get_its_tensors_in_another_layout(gpu, layout):
    call, inputs = network(9, [8, 12, 4], device=gpu)
    expected = results(lambda *x: call(lv.ops, *x), inputs)

    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: laid_out(t, layout)):
        found = results(lambda *x: call(lv.ops, *x), inputs)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_one_plan_serves_calls_whose_backward_passes_are_still_to_come(gpu):
    call, inputs = network(6, [5, 7, 5], device=gpu)
    assert_agrees(lambda ops, x, *p: call(ops, call(ops, x, *p), *p), inputs, ulps=16)


def test_products_use_tf32_only_where_torch_allows_it(gpu, request):
    call, inputs = network(8, [260, 264], device=gpu)
    exact = call(lv.reference, *[x.double() for x in inputs])
    assert (call(lv.ops, *inputs) - exact).abs().max() < 1e-5
    has_tf32 = torch.cuda.is_tf32_supported() if gpu.type == "cuda" else "H100" in request.node.name
    with program._tf32(True):
        error = (call(lv.ops, *inputs) - exact).abs().max()
    assert error < 1e-2 and (error > 1e-4) == has_tf32


@pytest.mark.parametrize(
    ("rows", "shapes"),
    [
        (10**6, [(128, 128)]),
        (1, [(4096, 4096)]),
        (4096, [(40, 64, 64), (40, 1, 64)]),
        (2, [(3, 3)] * 30),
    ],
)
def test_large_and_very_deep_networks_are_left_to_cublas(gpu, rows, shapes):
    weights = [torch.zeros((), device=gpu).expand(shape) for shape in shapes]
    x = torch.zeros((), device=gpu).expand(rows, shapes[0][-1])
    assert not sys.modules["lvae_fast.ops.mlp"].suits_kernels(x, weights)


@needs_shim
@pytest.mark.parametrize(
    ("work", "most_launches"),
    [
        ((network, 128, [2, 128, 128, 4], [2]), 4),
        ((network, 128, [64, 128, 128, 32]), 4),
        ((classifier_heads, 128, 10, [16, 256, 1]), 4),
        ((guidance, 128, 16, [2] * 3, [64, 64]), 4),
        ((guidance, 32, 64, [2] * 40, [16, 16]), 5),
    ],
)
def test_launches_forward_and_backward(device, work, most_launches):
    call, inputs = work[0](*work[1:])
    take = ctypes.CDLL(MODULE).shim_take_launches
    take.restype = ctypes.c_char_p
    take()
    results(lambda *x: call(lv.ops, *x), inputs)
    assert 0 < len(take().splitlines()) <= most_launches


@needs_shim
def test_plans_are_reused_and_dropped_but_a_captured_one_is_kept(device, monkeypatch):
    allocations = ctypes.c_int.in_dll(ctypes.CDLL(MODULE), "shim_allocations")

    def new_plans(slope, stream=0):
        use_shim(monkeypatch, SHIM_DEVICES["H100"], stream)
        before, x = allocations.value, -torch.ones(4, 4)
        assert lv.ops.mlp(x, [torch.eye(4)], [None], ["leaky_relu"], slope=slope).eq(-slope).all()
        return allocations.value - before

    slopes = map(float, itertools.count(2))
    while new_plans(next(slopes)) == 1:  # until the cache is full, and is emptied
        assert allocations.value < 5000
    assert [new_plans(0.25), new_plans(0.25), new_plans(0.25, stream=1)] == [1, 0, 0]
    assert new_plans(0.75) == 1
    while new_plans(next(slopes)) == 1:
        pass
    assert [new_plans(0.25), new_plans(0.75)] == [0, 1]
