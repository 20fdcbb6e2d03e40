"""The layouts for which the GPU has kernels of their own, and their neighbours that it has not.

Every back end must agree with the reference on them. On the shim, the tests also see which kernel
each call took.
"""

import ctypes
import re

import pytest
import torch
from agreement import assert_agrees
from conftest import MODULE, ON_SHIM

import lvae_fast as lv
from lvae_fast.ops.checks import COUNT_LIKELIHOODS, LIKELIHOODS

SPREADS = {"gaussian": "logvar", "negative_binomial": "log_dispersion"}
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
on_shim = pytest.mark.skipif(not ON_SHIM, reason="needs the shim: see tests/native/run")


def dense(x):
    return x


def second_half(x):
    return torch.cat([x, x], 1).chunk(2, 1)[1]


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def transposed(x):
    return x.T.contiguous().T


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def reversed_axes(x):
    return x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)


# A shape, how the inputs lie in memory, and the layout of the GPU's kernel.
CASES = [
    ((37, 132), dense, "Packed"),
    ((37, 132), second_half, "Packed"),
    ((2, 4, 3, 12), second_half, "Packed"),
    ((261, 131), dense, "Strided"),
    ((33, 10), second_half, "Strided"),
    ((9, 132), misaligned, "Strided"),
    ((9, 132), transposed, "Strided"),
    ((3, 5, 8, 12), channels_last, "Strided"),
    ((3, 9, 4, 6), channels_last, "Strided"),
    ((3, 4, 6, 6), channels_last, "Strided"),
    ((3, 3, 7, 7), channels_last, "Strided"),
    ((2, 3, 4, 5), reversed_axes, "General"),
]
cases = pytest.mark.parametrize(
    ("shape", "lay_out", "layout"), CASES, ids=[f"{f.__name__}{s}" for s, f, _ in CASES]
)


def take_launches():
    """The blocks and the layout of each launch since the last call. Last sums have "Terms"."""
    take = ctypes.CDLL(MODULE).shim_take_launches
    take.restype = ctypes.c_char_p
    found = re.findall(r"^(\d+) .*?(Packed|Strided|General|Terms)", take().decode(), re.MULTILINE)
    return [(int(blocks), layout) for blocks, layout in found]


def assert_agrees_on(layout, call, inputs, ulps=8):
    if ON_SHIM:
        take_launches()
    assert_agrees(call, inputs, ulps=ulps)
    if ON_SHIM:
        assert [name for _, name in take_launches() if name != "Terms"] == [layout, layout]


def likelihood_call(likelihood, target, lay_out=dense, **options):
    def call(ops, output, spread):
        named = {SPREADS[likelihood]: spread} if likelihood in SPREADS else {}
        return ops.reconstruction_loss(
            lay_out(output), lay_out(target), likelihood, **named, **options
        )

    return call


def observations(likelihood, shape):
    """Bfloat16 holds them exactly."""
    counts = torch.poisson(3 * torch.rand(shape))
    return counts if likelihood in COUNT_LIKELIHOODS else counts.clamp(max=4) / 4


@cases
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_latent_op_agrees(device, shape, lay_out, layout, dtype):
    for options in ({}, {"reduction": "sample", "clamp": (-0.71, 0.93)}):
        assert_agrees_on(
            layout,
            lambda ops, *x, o=options: ops.reparameterize_kl(*map(lay_out, x), seed=5, **o),
            [torch.randn(shape).to(device, dtype) for _ in range(2)],
        )


@cases
@pytest.mark.parametrize("reduction", ["batchmean", "sample"])
def test_a_spread_for_each_feature_agrees(device, shape, lay_out, layout, reduction):
    call = likelihood_call(
        "gaussian", torch.randn(shape, device=device), lay_out, reduction=reduction
    )
    # A whole image of spreads has other strides than channels-last pixels, on the same axes.
    assert_agrees_on(layout, call, [torch.randn(s, device=device) for s in (shape, shape[1:])])


@pytest.mark.parametrize(("width", "layout"), [(132, "Packed"), (131, "Strided")])
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_each_likelihood_agrees_in_each_pair_of_dtypes(device, likelihood, width, layout):
    for dtype, data_dtype in [(d, d) for d in FLOATS] + [(d, torch.float32) for d in FLOATS[1:]]:
        target = observations(likelihood, (5, width)).to(device, data_dtype)
        inputs = [torch.randn(5, width).to(device, dtype), torch.randn(width).to(target)]
        ulps = 32 if likelihood in COUNT_LIKELIHOODS else 8
        assert_agrees_on(layout, likelihood_call(likelihood, target), inputs, ulps)


@pytest.mark.parametrize(
    ("output", "spread", "lay_out", "layout"),
    [
        ((300, 128), (128,), dense, "Packed"),  # more rows than parts of the spread's gradient
        ((700, 129), (129,), dense, "Strided"),
        ((259, 4, 4, 8), (4, 1, 1), channels_last, "Strided"),
        ((40, 16), (16,), dense, "Packed"),
        ((40, 16), (40, 16), dense, "Packed"),
        ((40, 16), (), dense, "Strided"),
    ],
)
def test_each_shape_of_spread_agrees(device, output, spread, lay_out, layout):
    call = likelihood_call("gaussian", torch.randn(output, device=device), lay_out)
    assert_agrees_on(layout, call, [torch.randn(s, device=device) for s in (output, spread)])


@pytest.mark.parametrize(("shape", "layout"), [((517, 1028), "Packed"), ((517, 1027), "Strided")])
def test_large_tensors_of_which_a_thread_takes_several_quads(device, shape, layout):
    inputs = [torch.randn(shape, device=device) for _ in range(2)]
    assert_agrees_on(layout, lambda ops, *x: ops.reparameterize_kl(*x, seed=1), inputs)
    call = likelihood_call("bernoulli", inputs[1].sigmoid(), reduction="sample")
    assert_agrees_on(layout, call, inputs)


@pytest.mark.parametrize("width", [129, 132])
def test_several_outputs_for_each_target_agree(device, width):
    """With an odd width, a thread's quads in later draws straddle the alignment of its first."""
    call = likelihood_call("gaussian", torch.randn(3, width, device=device))
    inputs = [torch.randn(shape, device=device) for shape in ((5, 3, width), (width,))]
    assert_agrees_on("Strided", call, inputs)


def test_rare_options_agree_on_the_general_kernel(device):
    inputs = [torch.randn(8, 16, device=device) for _ in range(2)]
    bits = inputs[1] > 0
    for call in (
        lambda ops, *x: ops.reparameterize_kl(*x, x[0].flip(0), seed=1),
        lambda ops, *x: ops.reparameterize_kl(*x, seed=1, samples=2),
        lambda ops, mu, logvar: ops.reparameterize_kl(mu, logvar.double(), seed=1),
        likelihood_call("bernoulli", bits.float(), mask=bits.flip(0)),
        likelihood_call("bernoulli", bits),
    ):
        assert_agrees_on("General", call, inputs)


@on_shim
@pytest.mark.parametrize(
    ("shape", "forward", "backward"),
    [
        ((128, 32), [(1, "Packed")], (4, "Packed")),
        ((128, 784), [(98, "Packed"), (1, "Terms")], (98, "Packed")),
    ],
)
def test_small_calls_take_few_launches_and_a_thread_for_each_quad(device, shape, forward, backward):
    output = torch.zeros(shape, requires_grad=True)
    take_launches()
    loss = lv.reconstruction_loss(output, torch.zeros(shape), "bernoulli")
    assert take_launches() == forward
    loss.backward()
    assert take_launches() == [backward]
