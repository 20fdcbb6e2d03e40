import sys

import pytest
import torch
from agreement import (
    DTYPES,
    LAYOUTS,
    assert_agrees,
    guidance_inputs,
    halves,
    heads,
    laid_out,
    results,
)
from conftest import ON_SHIM
from hypothesis import given
from hypothesis import strategies as st

import lvae_fast as lv
from lvae_fast.ops import native
from lvae_fast.ops.mlp import ACTIVATIONS

MLP_MODULE = sys.modules["lvae_fast.ops.mlp"]
ROWS = [0, 1, 2, 5, 17, 64, 65, 151, 300]
WIDTHS = st.lists(st.sampled_from([1, 2, 7, 16, 33, 45]), min_size=2, max_size=4)


def test_the_reference_is_a_loop_over_heads():
    z, (w0, w1, b0, b1) = torch.randn(6, 5), heads(3, [5, 4, 2])
    mask = ~torch.eye(3, 5, dtype=torch.bool)
    hidden = [
        torch.nn.functional.leaky_relu(z[:, mask[t]] @ w0[t][:, mask[t]].T + b0[t], 0.2)
        for t in range(3)
    ]
    expected = torch.stack([hidden[t] @ w1[t].T + b1[t] for t in range(3)], 1)
    torch.testing.assert_close(lv.reference.head_logits(z, [w0, w1], [b0, b1], mask=mask), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@given(
    rows=st.sampled_from(ROWS),
    groups=st.sampled_from([1, 2, 3, 9]),
    widths=WIDTHS,
    activation=st.sampled_from(ACTIVATIONS[1:]),
    masked=st.booleans(),
    layout=st.sampled_from(LAYOUTS),
)
def test_heads_agree_with_the_reference(
    device, dtype, rows, groups, widths, activation, masked, layout
):
    torch.manual_seed(0)
    mask = laid_out(torch.rand(groups, widths[0], device=device) < 0.7, layout) if masked else None
    if len(widths) == 2:
        widths = [widths[0], min(widths[1], 7)]  # they become one wide layer
    assert_agrees(
        lambda ops, z, *p: ops.head_logits(z, *halves(p), mask=mask, activation=activation),
        [torch.randn(rows, widths[0]).to(device, dtype), *heads(groups, widths, dtype, device)],
        layout,
        ulps=16,
    )


def test_many_heads_on_many_rows(device):
    inputs = [torch.randn(1500, 3, device=device), *heads(23, [3, 4, 1], device=device)]
    assert_agrees(
        lambda ops, z, *p: ops.head_logits(z, *halves(p), activation="tanh"), inputs, ulps=16
    )


@pytest.mark.parametrize("count", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("rows", [257, 600, 2100, 8200])
def test_batches_that_are_summed_in_segments(cpu, threads, rows, count):
    threads(count)
    z = torch.randn(rows, 5)
    w0, w1, b0, b1 = (p[0] for p in heads(1, [5, 70, 3]))
    y, inputs = guidance_inputs(rows, 5, [2, 3, 2], [20])
    classes = torch.randint(70, (rows, 2))
    wide = [p[0] for p in heads(1, [145, 9])]
    for call, tensors in [
        (
            lambda ops, z, w, b: ops.mlp(z, [w], [b], ["tanh"], classes=classes, counts=(70, 70)),
            [z, *wide],
        ),
        (lambda ops, z, *p: ops.mlp(z, *halves(p), ["silu", "identity"]), [z, w0, w1, b0, b1]),
        (lambda ops, w, b: ops.mlp(z.to(w), [w, w1], [None, b], ["tanh"] * 2), [w0, b1]),
        (
            lambda ops, z, *p: ops.head_logits(z, *halves(p), activation="tanh"),
            [z, *heads(3, [5, 20, 2])],
        ),
        (
            lambda ops, z, slope, bias, *p: ops.guidance_loss(
                z, y, slope, bias, *halves(p), n_classes=[2, 3, 2], activation="silu"
            ),
            inputs,
        ),
    ]:
        assert_agrees(call, tensors, ulps=16)


@pytest.mark.parametrize("dtype", DTYPES)
@given(
    rows=st.sampled_from(ROWS),
    layout=st.sampled_from(LAYOUTS),
    count=st.sampled_from([1, 2, 5]),
    widths=st.lists(st.sampled_from([1, 3, 20, 67, 200, 333, 1100]), min_size=2, max_size=3),
    activations=st.lists(st.sampled_from(ACTIVATIONS), min_size=2, max_size=2),
    counts=st.sampled_from([(), (3,), (2, 40), (2, 70), (200,)]),
    biased=st.booleans(),
)
def test_one_network_agrees_with_the_reference(
    device, threads, dtype, rows, layout, count, widths, activations, counts, biased
):
    torch.manual_seed(0)
    threads(count if rows > 60 and dtype is torch.float32 else 1)
    if ON_SHIM:  # which is slow on large products; test_shim.py has those
        rows, widths = min(rows, 65), [min(width, 67) for width in widths]
    parameters = [p[0] for p in heads(1, [widths[0] + sum(counts), *widths[1:]], dtype, device)]
    classes = None
    if counts:
        classes = torch.stack([torch.randint(k, (rows,)) for k in counts], 1).to(device)

    def call(ops, x, *p):
        weights, biases = halves(p)
        biases = biases if biased else [None] * len(weights)
        return ops.mlp(
            x,
            weights,
            biases,
            activations[: len(weights)],
            slope=0.1,
            classes=classes,
            counts=counts,
        )

    x = torch.randn(rows, widths[0]).to(device, dtype)
    assert_agrees(call, [x, *parameters], layout, ulps=16)


@pytest.mark.parametrize(("rows", "width", "count"), [(2700, 200, 2), (70, 4200, 3)])
def test_large_activations_are_computed_again_from_their_inputs(cpu, threads, rows, width, count):
    threads(count)
    activations = ["silu", "tanh", "identity", "silu"]
    inputs = [torch.randn(rows, 3), *(p[0] for p in heads(1, [3, width, 5, 4, 7]))]
    both_arrays = -(-rows // 64) * 64 * (2 * width + 5 + 4 + 2 * 7)
    assert native.cpu.mlp_saved(rows, 1, [width, 5, 4, 7], activations) < both_arrays
    assert_agrees(lambda ops, x, *p: ops.mlp(x, *halves(p), activations), inputs, ulps=16)
    inputs = [inputs[0], *heads(3, [3, width // 2, 2])]
    assert_agrees(
        lambda ops, z, *p: ops.head_logits(z, *halves(p), activation="silu"), inputs, ulps=16
    )


@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_gradcheck(device, activation):
    inputs = [
        torch.randn(3, 2, dtype=torch.float64, device=device),
        *heads(2, [2, 3, 1], torch.float64, device),
    ]
    mask = torch.tensor([[True, False], [True, True]], device=device)
    assert torch.autograd.gradcheck(
        lambda z, *p: lv.head_logits(z, *halves(p), mask=mask, activation=activation),
        [x.requires_grad_() for x in inputs],
    )


@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_activations_at_extreme_values(device, activation):
    x = torch.tensor([0, 1e-30, 1e-5, 0.4, 0.6, 9, 30, 100, 1e30], device=device)
    x = torch.cat([x, -x])[:, None]
    ours, exact = (
        results(
            lambda x, ops=ops: ops.mlp(x, [x.new_ones(1, 1)], [None], [activation]),
            [x.to(dtype)],
            "dense",
            [x.dtype],
        )
        for ops, dtype in ((lv.ops, torch.float32), (lv.reference, torch.float64))
    )
    torch.testing.assert_close(ours[0], exact[0], rtol=1e-6, atol=1e-37, check_dtype=False)
    torch.testing.assert_close(ours[1], exact[1], rtol=1e-5, atol=1e-6, check_dtype=False)


def test_a_head_never_sees_a_masked_coordinate(device):
    z = torch.randn(5, 3, device=device)
    z[:, 1] = torch.nan
    mask = torch.tensor([[True, False, True], [True, True, True]], device=device)
    logits = lv.head_logits(z, *halves(heads(2, [3, 4, 1], device=device)), mask=mask)
    assert logits[:, 0].isfinite().all() and logits[:, 1].isnan().all()


def test_heads_that_are_left_to_cublas(home, monkeypatch):
    monkeypatch.setattr(native, "is_gpu", lambda tensor: True)
    monkeypatch.setattr(MLP_MODULE, "_cached_most_rows", lambda *_: 0)
    monkeypatch.setattr(MLP_MODULE._HEADS, "plans", {})
    mask = torch.rand(4, 6, device=home) < 0.6
    inputs = [torch.randn(9, 6, device=home), *heads(4, [6, 5, 2], device=home)]
    assert_agrees(lambda ops, z, *p: ops.head_logits(z, *halves(p), mask=mask), inputs)
    test_a_head_never_sees_a_masked_coordinate(home)


@pytest.mark.parametrize("count", [3, 100])
def test_a_label_that_is_no_class_makes_its_row_nan(device, count):
    classes = torch.tensor([0.0, count, -1, 0.5, 2], device=device)
    x, weight = classes.new_ones(5, 1), classes.new_ones(2, 1 + count)
    for ops in (lv.ops, lv.reference):
        out = ops.mlp(x, [weight], [None], ["relu"], classes=classes, counts=[count])
        assert out[:, 0].isnan().tolist() == [False, True, True, True, False]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"z": torch.zeros(4, 2)},
            ValueError,
            r"weights\[0\] must have shape \(heads, outputs, 2\)",
        ),
        ({"z": torch.zeros(3)}, ValueError, "z must have shape"),
        ({"biases": []}, ValueError, "one tensor for each layer"),
        ({"biases": [torch.zeros(2, 2)]}, ValueError, r"biases\[0\] must have shape \(2, 1\)"),
        ({"weights": [torch.zeros(2, 1, 3).long()]}, TypeError, "weights must be float32"),
        ({"mask": torch.ones(2, 3)}, TypeError, "mask must be bool"),
        ({"mask": torch.ones(3, 2).bool()}, ValueError, "mask must have shape"),
        ({"activation": "gelu"}, ValueError, "activation must be one of"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {
        "z": torch.zeros(4, 3),
        "weights": [torch.zeros(2, 1, 3)],
        "biases": [torch.zeros(2, 1)],
    }
    with pytest.raises(error, match=message):
        lv.head_logits(**{**good, **change})
