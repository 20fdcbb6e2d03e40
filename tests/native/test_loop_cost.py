"""In a loop of one's own on a GPU, a step's time is its number of launches and autograd nodes."""

import ctypes

import pytest
import torch
from conftest import MODULE, ON_SHIM

import lvae_fast as lv

# Besides views, these are the ops that launch nothing.
FREE = ("empty", "new_empty", "empty_like", "empty_strided", "detach", "lift_fresh", "_unsafe_view")
MOST = {"CVAE": (12, 25), "GuidedVAE": (16, 35)}  # nodes, launches


@pytest.fixture(params=["gaussian", "bernoulli", "squared_error"])
def likelihood(request):
    return request.param


@pytest.fixture(params=MOST)
def step(request, likelihood):
    """A model and a batch."""
    if request.param == "CVAE":
        model, y = lv.CVAE(2, 2, 2, likelihood=likelihood), torch.randint(2, (128,))
    else:
        model, y = lv.GuidedVAE(64, 16, 3, likelihood=likelihood), torch.rand(128, 3) < 0.5
    x = torch.rand(128, model.data_dim)
    model.set_statistics(x)
    return model, x, y


def test_few_autograd_nodes(step):
    model, x, y = step
    nodes = [model(x, y, beta=0.5).loss.grad_fn]
    for node in nodes:
        nodes += {each for each, _ in node.next_functions if each and each not in nodes}
    others = [node for node in nodes if not hasattr(node, "variable")]
    assert len(others) <= MOST[type(model).__name__][0], others


@pytest.mark.skipif(not ON_SHIM, reason="counts the CUDA kernels' launches on the shim")
@pytest.mark.parametrize("beta", [1.0, 0.5])
def test_few_launches(device, step, beta):
    """Under a dispatch mode the ops take another route, but make the same launches."""

    class Counting(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "aten" and not func.is_view and func._opname not in FREE:
                launches.append(func._opname)
            return func(*args, **kwargs or {})

    (model, x, y), launches = step, []
    take = ctypes.CDLL(MODULE).shim_take_launches
    take.restype = ctypes.c_char_p
    take()
    with Counting():
        model(x, y, beta=beta).loss.backward()
    ours = take().splitlines()
    assert len(ours) > 10
    # One launch makes a tensor of any other beta than 1, so that a new value needs no new plan.
    most = MOST[type(model).__name__][1] + (beta != 1 and isinstance(model, lv.GuidedVAE))
    assert len(ours) + len(launches) <= most, (len(ours), launches)


def test_z_and_mu_take_hooks_and_further_losses(device, step):
    model, x, y = (each.to(device) for each in step)
    out, seen = model(x, y), []
    expected = torch.autograd.grad(out.loss, [out.z, out.mu], retain_graph=True)
    out.z.register_hook(seen.append), out.mu.retain_grad()
    (out.loss + out.z.sum() + 2 * out.mu.sum()).backward()
    torch.testing.assert_close((seen[0], out.mu.grad), (expected[0] + 1, expected[1] + 3))
    assert expected[0].abs().sum() > 0
