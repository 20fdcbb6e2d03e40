"""The small ops that the models use around the public ones."""

import math

import pytest
import torch
from agreement import LAYOUTS, assert_agrees, laid_out

import lvae_fast as lv
from lvae_fast.ops.confine import confine
from lvae_fast.ops.soft_floor import soft_floor
from lvae_fast.ops.standardize import standardize

FLOATS = [torch.float32, torch.float64]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("rows", "features"), [(1, 1), (7, 5), (3, 32), (2, 1300)])
def test_standardize_agrees_with_its_twin(device, dtype, masked, rows, features):
    x = (torch.randn(rows, features) * 3).sinh().to(device, dtype)
    shift, scale, reach = (torch.rand(3, features) * 3 + 0.1).to(x)
    mask = torch.rand(x.shape, device=device) < 0.7 if masked else None
    x = x if mask is None else x.where(mask, torch.nan)
    expected = lv.reference.standardize(*(t.double() for t in (x, shift, scale, reach)), mask)
    for layout in LAYOUTS:
        found = standardize(laid_out(x, layout), shift, scale, reach, mask)
        torch.testing.assert_close(list(found), [t.to(dtype) for t in expected])


def test_standardize_has_the_jacobian_that_it_reports(device):
    x = torch.tensor([[-1e6, -9, 1, 7, 7.5, 1e30]], dtype=torch.float64, device=device).T
    arguments = [x.new_tensor([value]) for value in (1, 2, 3)]
    out, log_jacobian = standardize(x, *arguments)
    assert out[1:4, 0].tolist() == pytest.approx([-3 - math.log(3), 0, 3])
    (slope,) = torch.autograd.grad(standardize(x.requires_grad_(), *arguments)[0].sum(), x)
    torch.testing.assert_close(log_jacobian, -slope[:, 0].log())


def test_standardize_keeps_an_overflow_finite_and_a_nan_nan(device):
    x = torch.tensor([[3e38], [-3e38], [math.nan]], device=device)
    out, log_jacobian = standardize(x, *(x.new_tensor([value]) for value in (0, 1e-5, 8)))
    assert out[0] == -out[1] and 8 < out[0] < 100 and out[2].isnan()
    assert log_jacobian[:2].isfinite().all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("size", [1, 9, 1100])
def test_soft_floor_agrees_with_torch(device, dtype, size):
    x, floor = (torch.randn(2, size) * 40).to(device, dtype)

    def call(ops, x):
        return (soft_floor if ops is lv.ops else torch.logaddexp)(x, floor.to(x))

    assert_agrees(call, [x])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("beta", [1.0, 0.3])
@pytest.mark.parametrize(("rows", "latent", "free"), [(1, 2, 1), (70, 9, 6), (3, 1100, 1099)])
def test_confine_agrees_with_its_twin(device, dtype, beta, rows, latent, free):
    z = (torch.randn(rows, latent) * 4).to(device, dtype)
    logvar = (torch.randn(rows, latent) * 5).to(z)[:, latent - free :]

    def call(ops, z):
        own = ops is lv.ops
        factor = beta if own else z.new_tensor(beta)
        return (confine if own else ops.confine)(z, logvar.to(z), factor, 4.0, 0.025, 30.0)

    assert_agrees(lambda ops, z: call(ops, z)[:2], [z], "chunk")
    torch.testing.assert_close(call(lv.ops, z)[2], call(lv.reference, z)[2])
