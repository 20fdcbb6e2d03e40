import numpy as np
import pytest
import torch
from agreement import DTYPES, LAYOUTS, assert_agrees, laid_out, results
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import lvae_fast as lv
from lvae_fast.ops.checks import REDUCTIONS

CLASSES = [[1], [2], [3, 1, 17, 2, 64], [5] * 15, [300, 4]]


def labels(rows, classes, device="cpu"):
    return torch.stack([torch.randint(count, rows, device=device) for count in classes], -1)


def loss(output, target, classes, **options):
    return lv.reconstruction_loss(output, target, "categorical", classes=classes, **options)


def test_equals_cross_entropy(device):
    classes = [3, 1, 17, 2, 64]
    output = 3 * torch.randn(21, sum(classes), dtype=torch.float64, device=device)
    target = labels((21,), classes, device)

    def plain(output):
        return sum(map(functional.cross_entropy, output.split(classes, 1), target.T))

    torch.testing.assert_close(
        results(lambda o: loss(o, target, classes), [output]), results(plain, [output])
    )
    twin = lv.reference.reconstruction_loss(output, target, "categorical", classes=classes)
    torch.testing.assert_close(twin, plain(output))


def test_an_ordinal_column_with_flat_logits_is_a_discretised_gaussian(device):
    scores = torch.linspace(-6, 6, 121, dtype=torch.float64, device=device)
    normal = torch.distributions.Normal(0.3, 0.5)
    output = functional.pad(scores.new_tensor([[0.3, -np.log(0.25 - 0.001)]]), (121, 0)).expand(
        121, -1
    )
    target = torch.arange(121, device=device)[:, None]
    nll = lv.ops.categorical_loss(
        output, target, [121], ordinal=1, scores=scores, reduction="sample"
    )
    torch.testing.assert_close(nll, -normal.log_prob(scores) - np.log(0.1), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=settings().max_examples * 3 // 5)
@given(
    classes=st.sampled_from(CLASSES),
    rows=st.sampled_from([(1,), (7,), (37,), (2, 3, 4), (0,)]),
    layout=st.sampled_from(LAYOUTS),
    reduction=st.sampled_from(REDUCTIONS),
    samples=st.sampled_from([(), (1,), (3,)]),
    mask_axes=st.integers(0, 3),
    ordinal=st.integers(0, 3),
    stored=st.sampled_from([torch.int64, torch.int16, torch.float32]),
)
def test_agrees_with_the_reference(
    device, dtype, classes, rows, layout, reduction, samples, mask_axes, ordinal, stored
):
    torch.manual_seed(0)
    ordinal = min(ordinal, len(classes))
    target = laid_out(labels(rows, classes, device).to(stored), layout)
    options = {"reduction": reduction, "ordinal": ordinal}
    if mask_axes:
        options["mask"] = laid_out(torch.rand(target.shape[-mask_axes:]).to(device) < 0.7, layout)
    if ordinal:
        options["scores"] = torch.randn(sum(classes[:ordinal]), device=device)
        options["scores"][1::5] = torch.nan
    output = torch.randn(*samples, *rows, sum(classes) + 2 * ordinal).to(device, dtype)
    assert_agrees(
        lambda ops, o: ops.categorical_loss(o, target, classes, **options),
        [output],
        layout,
        ulps=32 if ordinal else 8,
    )


@pytest.mark.parametrize("classes", [[40_000], [2, 3] * 300], ids=["classes", "columns"])
def test_very_many(device, classes):
    target = labels((2,), classes, device)
    output = torch.randn(2, sum(classes), device=device)
    assert_agrees(
        lambda ops, o: ops.categorical_loss(o, target, classes, reduction="sample"), [output]
    )


@pytest.mark.parametrize("ops", [lv.ops, lv.reference], ids=["kernel", "twin"])
def test_extreme_logits_and_bad_labels_stay_in_their_cell(device, ops):
    inf, nan = torch.inf, torch.nan
    cases = [  # logits, label, loss, gradient
        ([1e30, -1e30, 0], 0, 0, [0, 0, 0]),
        ([1e30, -1e30, 0], 1, 2e30, [1, -1, 0]),
        ([-inf, 5e4, 5e4], 1, np.log(2), [0, -0.5, 0.5]),
        ([-inf, 0, 0], 0, inf, [-1, 0.5, 0.5]),
        ([nan, 0, 0], 1, nan, [nan] * 3),
        ([inf, 0, 0], 1, nan, [nan] * 3),
        *[([0, 0, 0], label, nan, [nan] * 3) for label in (-1, 3, 0.5, nan)],
    ]
    logits, label, nll, grad = (
        torch.tensor(t).to(device).float() for t in zip(*cases, strict=True)
    )
    output = functional.pad(logits, (0, 2)).requires_grad_()
    target = functional.pad(label[:, None], (0, 1))
    found = ops.categorical_loss(output, target, [3, 2], reduction="none")
    found.sum().backward()
    torch.testing.assert_close(found[:, 0], nll, equal_nan=True)
    torch.testing.assert_close(output.grad[:, :3], grad, equal_nan=True)
    assert found[:, 1].isfinite().all() and output.grad[:, 3:].isfinite().all()
    rows = ops.categorical_loss(output, target, [3, 2], reduction="sample")
    torch.testing.assert_close(rows, found.sum(1), equal_nan=True)

    output.grad = None
    masked = ops.categorical_loss(
        output, target, [3, 2], mask=torch.tensor([False, True]).to(device)
    )
    masked.backward()
    assert masked.item() == pytest.approx(np.log(2)) and not output.grad[:, :3].any()


def test_results_do_not_depend_on_the_threads(cpu, threads):
    classes = [9] * 15
    output, target = torch.randn(1001, 135), labels((1001,), classes)
    found = []
    for count in (1, 3):
        threads(count)
        found.append(results(lambda o: loss(o, target, classes), [output]))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_classes_and_targets_may_be_arrays():
    output, target = torch.randn(4, 5), labels((4,), [2, 3])
    for classes in (np.array([2, 3]), torch.tensor([2, 3]), range(2, 4)):
        assert loss(output, target.numpy(), classes) == loss(output, target, [2, 3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": None}, "needs classes"),
        ({"classes": []}, "at least one class"),
        ({"classes": [5, 0]}, "at least one class"),
        ({"classes": [2.0, 3.0]}, "classes must be an integer"),
        ({"classes": [2, 4]}, r"output must have shape \(4, 6\)"),
        ({"classes": [5]}, r"target must have shape \(rows, \.\.\., 1\)"),
        ({"likelihood": "bernoulli"}, "classes belongs to the 'categorical'"),
        ({"logvar": 0.0}, "takes no logvar"),
        ({"mask": torch.ones(4, 5)}, "mask, of shape"),
    ],
)
def test_errors_name_the_cause(options, message):
    options = {"likelihood": "categorical", "classes": [2, 3]} | options
    with pytest.raises((ValueError, TypeError), match=message):
        lv.reconstruction_loss(torch.randn(4, 5), labels((4,), [2, 3]), **options)
