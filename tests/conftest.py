"""Back ends as fixtures: `device` runs a test on every one that this machine has."""

import functools
import importlib.util
import os

import pytest
import torch
from cases import CASES
from hypothesis import HealthCheck, settings

from lvae_fast.ops import graphs, native

mlp, guidance = (importlib.import_module(f"lvae_fast.ops.{op}") for op in ("mlp", "guidance_loss"))

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    max_examples=int(os.environ.get("LVAE_FAST_TEST_EXAMPLES", 25)),
)
settings.load_profile("quick")

ISAS = ["portable", "avx2", "avx512"]
ISAS = ISAS[: ISAS.index(native.ISA) + 1]
# A module from tests/native, to be tested in place of the installed ones.
MODULE = os.environ.get("LVAE_FAST_TEST_MODULE")
SHIM_DEVICES = {"H100": 0, "T4": 1, "old driver": 2, "A100": 3}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@functools.cache
def built_for_tests():
    spec = importlib.util.spec_from_file_location("kernels", MODULE)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


ON_SHIM = bool(MODULE and built_for_tests().architectures())


def unwritten_memory(size):
    """Bytes that are NaN in every dtype, so that a kernel that reads them first is found out."""
    return torch.full((size,), 255, dtype=torch.uint8)


def use_shim(monkeypatch, index, stream=0):
    """Takes every tensor to be on one of the shim's GPUs, where a graph is a plain call."""
    module = built_for_tests()

    def call(_, function, *arguments):
        return function(module, (index, stream, unwritten_memory, native.allows_tf32()), *arguments)

    monkeypatch.setattr(native, "call", call)
    monkeypatch.setattr(native, "is_gpu", lambda tensor: True)
    monkeypatch.setattr(mlp, "_cached_most_rows", lambda *a: module.most_rows(*a[:-1], index))
    for op in (mlp._MLP, mlp._HEADS, guidance._OP):  # whose plans depend on the device
        monkeypatch.setattr(op, "plans", {})
    monkeypatch.setattr(graphs, "capture", lambda work, *_, **__: work)
    return module


def use(backend, monkeypatch):
    if backend == "cuda":
        return torch.device("cuda")
    if ON_SHIM:
        use_shim(monkeypatch, SHIM_DEVICES["H100"])
    else:
        monkeypatch.setattr(native, "cpu", built_for_tests() if MODULE else native.load(backend))
    return torch.device("cpu")


@pytest.fixture(params=["module"] if MODULE else [*ISAS, pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    return use(request.param, monkeypatch)


@pytest.fixture(params=["module"] if MODULE else ISAS)
def cpu(request, monkeypatch):
    """For kernels that exist on the CPU alone."""
    if ON_SHIM:
        pytest.skip("a CPU kernel")
    return use(request.param, monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def home(request):
    """Each kind of device, for tests that do not depend on the instruction set."""
    return torch.device(request.param)


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=CASES)
def case(request, home, seeded):
    case = CASES[request.param]().to(home)
    case.name = request.param
    return case
