"""What only a GPU can show. The other tests' `cuda` parameters cover the results themselves.

Each test also runs on stand-ins, so that a fault in the test itself shows without a GPU.
"""

import contextlib
import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cases import CASES, assert_close, both_ways
from stand_ins import GPUS, Graph, pretend_gpu, pretend_streams
from zoo import assert_paths_agree, make

import lvae_fast as lv
from lvae_fast.training import runner

every_case = pytest.mark.parametrize("name", CASES)
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def device_named(name, monkeypatch):
    if name != "stand-in":
        return torch.device(name)
    pretend_streams(monkeypatch)
    # It has one generator for seeds and dropout, so all paths must take turns alike.
    monkeypatch.setattr(runner, "_MOST_OTHERS", 1)
    return pretend_gpu(monkeypatch)


@pytest.fixture(params=GPUS)
def gpu(request, monkeypatch):
    return device_named(request.param, monkeypatch)


@every_case
def test_a_side_stream_is_used_and_never_waited_for(gpu, name):
    case, side = CASES[name]().to(gpu), torch.cuda.Stream()
    inputs = case.inputs(300)
    expected = copy.deepcopy([[t.detach() for t in each] for each in both_ways(case, inputs)])
    values = inputs[0].detach().clone()
    inputs[0].data.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)  # a kernel on another stream would read the zeros
        inputs[0].data.copy_(values)
        found = both_ways(case, inputs)
        assert not side.query()
    side.synchronize()
    assert_close([list(each) for each in found], expected)


@every_case
def test_graph_capture(gpu, name):
    case, graph, side = CASES[name]().to(gpu), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    inputs = case.inputs(300)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        both_ways(case, inputs)
    with torch.cuda.graph(graph, stream=side):
        found = both_ways(case, inputs)
    inputs[0].data.normal_()
    graph.replay()
    assert_close(found, both_ways(case.twin(), inputs))


def test_each_replay_draws_fresh_noise(gpu):
    x, graph = torch.zeros(9, 4, device=gpu), torch.cuda.CUDAGraph()
    lv.reparameterize_kl(x, x)
    with torch.cuda.graph(graph):
        z = lv.reparameterize_kl(x, x)[0]
    graph.replay()
    first = z.clone()
    graph.replay()
    assert not torch.equal(first, z)


@pytest.mark.parametrize("name", ["GuidedVAE", "convolutional GuidedVAE"])
@pytest.mark.parametrize("place", ["cpu", "pinned", "gpu"])
def test_a_train_step_never_waits_and_may_have_its_batch_overwritten(gpu, name, place):
    def run(is_busy):
        model, x, y, _ = make(name)
        model.to(gpu).set_statistics(x)
        x, y = x.repeat(8, 1, 1, 1), y.repeat(8, 1)  # x is over 64 KB, and y is under
        x, y = (
            t.pin_memory() if place == "pinned" else t.to(gpu if place == "gpu" else place)
            for t in (x, y)
        )
        step = lv.TrainStep(model)
        step(x, y), x.mul_(1)
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9 * is_busy)
        losses = []
        for beta in (0.5, 1.0, 2.0):
            losses.append(step(x, y, beta)["loss"])
            x.mul_(0.5)
            if not is_busy:
                torch.cuda.synchronize()
        assert not (is_busy and torch.cuda.current_stream().query())
        assert step.path.kind != "eager", step.path
        return losses

    # Getting new pinned memory from CUDA may wait, so torch's cache of it is filled first.
    cached = [torch.empty(2**n, dtype=torch.uint8).pin_memory() for n in [*range(8, 19)] * 8]
    del cached
    expected = run(False)
    torch.testing.assert_close(run(True), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["GuidedVAE", "convolutional GuidedVAE"])
def test_repeated_fits_hold_no_more_memory_than_one(gpu, name):
    specimen, held = make(name), []
    specimen.model.to(gpu)
    for _ in range(8):
        specimen.fit()
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert held[-1][0] <= held[0][0] and held[-1][1] <= max(held[0][1], held[1][1]), held


def test_a_graph_outlives_another_of_the_same_stream(gpu):
    """They must not share cuBLAS's workspace where torch frees it with a graph."""

    def run(is_disturbed):
        model, x, *_ = make("convolutional VAE")
        model.to(gpu).set_statistics(x)
        step = lv.TrainStep(model)
        step(x)
        if is_disturbed:
            other = make("convolutional VAE")
            other.model.to(gpu)
            other.fit()
            torch.cuda.empty_cache()
        torch.manual_seed(0)
        return step(x), step(x)

    torch.testing.assert_close(run(True), run(False), rtol=1e-3, atol=1e-3)


class Waits(torch.nn.Module):
    def forward(self, x):
        torch.cuda.current_stream().synchronize()
        return x


def fit_after_a_refused_capture(device_name):
    def prepare(model):
        model.to(gpu).double().decoder.net.append(Waits())

    gpu = device_named(device_name, pytest.MonkeyPatch())
    assert_paths_agree("convolutional VAE", "eager", prepare, 1e-7, capture=True)
    assert torch.randn(9, device=gpu).isfinite().all() and torch.ones(9).pin_memory().to(gpu).all()
    torch.cuda.empty_cache()
    assert_paths_agree("convolutional VAE", "captured", lambda model: model.to(gpu).double(), 1e-7)


@pytest.mark.parametrize("device_name", GPUS)
def test_torch_and_fit_work_after_cuda_has_refused_a_capture(device_name, tmp_path):
    """In a process of its own, because a failure would spoil every later test."""
    folders = [str(folder) for folder in Path(__file__).parents[:2]]
    script = f"import sys; sys.path[:0] = {folders}; import test_cuda; "
    script += f"test_cuda.fit_after_a_refused_capture({device_name!r})"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_a_bad_label_is_nan_and_no_crash(gpu):
    x = torch.zeros(2, 3, device=gpu)
    y = torch.tensor([[0], [10**9]], device=gpu)
    models = lv.CVAE(3, 2, 2).to(gpu), lv.GuidedVAE(3, 2, 1).to(gpu)
    # The CPU would look at the labels and raise, unless it is being traced.
    with Graph() if gpu.type == "cpu" else contextlib.nullcontext():
        assert all(model(x, y).loss.isnan() for model in models)


@pytest.mark.parametrize(
    "gpu", ["stand-in", pytest.param("cuda:1", marks=needs_two_gpus)], indirect=True
)
@every_case
def test_a_device_that_is_not_the_current_one(gpu, name):
    case = CASES[name]().to(gpu)
    inputs = case.inputs()
    assert_close(both_ways(case, inputs), both_ways(case.twin(), inputs))
    assert torch.cuda.current_device() == 0
