"""Runs the training code's GPU branches on the CPU."""

import contextlib
import functools
import types

import pytest
import torch
from conftest import needs_gpu
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from lvae_fast import training
from lvae_fast.ops import graphs, native
from lvae_fast.ops.internals import DispatchMode
from lvae_fast.training import step


class Graph(DispatchMode):
    """Like a CUDA graph, it repeats the captured ops on the same memory, without the Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.calls.append((func, args, kwargs or {}, tree_leaves(out)))
        return out

    @torch.no_grad()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, outputs in self.calls:
                for old, new in zip(outputs, tree_leaves(func(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old is not new:
                        old.data.copy_(new)


def capture(work, device, rehearse=None, *, allocates=False):
    if not allocates:  # a program's launches, which are no torch ops
        return work
    rehearse()
    with Graph() as graph, pytest.MonkeyPatch.context() as patch:
        adam = step.adam
        patch.setattr(step, "adam", lambda *args: graph.calls.append((adam, args, {}, [None])))
        work()
    return graph.replay


def pretend_gpu(monkeypatch):
    """The training package takes every tensor to be on a GPU. The kernels stay the CPU's."""
    pretence = types.SimpleNamespace(**{**vars(native), "is_gpu": lambda tensor: True})
    for module in vars(training).values():
        if getattr(module, "native", None) is native:
            monkeypatch.setattr(module, "native", pretence)
    monkeypatch.setattr(graphs, "capture", capture)
    return torch.device("cpu")


class Stream:
    """Work runs at once, but after `_sleep` the stream counts as busy until it is waited for."""

    def __init__(self, streams):
        self.is_busy = False
        streams.append(self)

    def query(self):
        return not self.is_busy

    def synchronize(self):
        if isinstance(_get_current_dispatch_mode(), Graph):
            raise RuntimeError("operation not permitted when stream is capturing")
        self.is_busy = False

    def wait_stream(self, other):
        self.is_busy |= other.is_busy


def pretend_streams(monkeypatch):
    """torch.cuda's streams and graphs, for tests and benchmarks that call those themselves."""
    streams = []
    current = [Stream(streams)]

    @contextlib.contextmanager
    def using(stream):
        current.append(stream)
        yield
        current.pop()

    stand_ins = {
        "Stream": lambda: Stream(streams),
        "stream": using,
        "current_stream": lambda: current[-1],
        "_sleep": lambda cycles: setattr(current[-1], "is_busy", cycles > 0),
        "synchronize": lambda device=None: [stream.synchronize() for stream in streams],
        "CUDAGraph": Graph,
        "graph": lambda graph, stream=None: graph,
        "current_device": lambda: 0,
        "memory_allocated": lambda: 0,
        "memory_reserved": lambda: 0,
    }
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)


def _device(request, monkeypatch):
    if request.param == "stand-in":
        return pretend_gpu(monkeypatch)
    # cuDNN's own choices would hide a difference between two runs.
    cudnn = torch.backends.cudnn
    request.addfinalizer(functools.partial(setattr, cudnn, "deterministic", cudnn.deterministic))
    cudnn.deterministic = True
    return torch.device(request.param)


GPUS = ["stand-in", pytest.param("cuda", marks=needs_gpu)]


@pytest.fixture(params=GPUS)
def gpu(request, monkeypatch):
    return _device(request, monkeypatch)


@pytest.fixture(params=["cpu", *GPUS])
def anywhere(request, monkeypatch):
    return _device(request, monkeypatch)
