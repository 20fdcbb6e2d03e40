"""The compiled back ends: one module for each instruction set, and one for CUDA."""

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch  # first, so that the kernels share its OpenMP threads

FOLDER = Path(__file__).parent.parent / "_native"


def load(backend: str) -> Any:
    try:
        return importlib.import_module(f"lvae_fast._native.{backend}.kernels")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{FOLDER.parent} has no compiled kernels for this Python. If that is a source "
            "checkout, start Python in another folder to use the installed package, or build in "
            "place with `pip install -e .`"
        ) from error


ISA = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "portable")
cpu = load(ISA)
IS_ROCM = torch.version.hip is not None  # whose GPUs torch calls "cuda" too
# The names of each kernel's fields, from csrc/kernels.h.
FIELDS: dict[str, tuple[str, ...]] = cpu.fields
# See csrc/bindings/tensors.h and plan.h.
signature: Callable[[tuple[Any, ...]], bytes | None] = cpu.signature
plan: Callable[..., Callable[..., Any]] = cpu.plan


def is_plain(*tensors: torch.Tensor) -> bool:
    """Whether the tensors are on one device, and a kernel may read their memory."""
    return signature(tensors) is not None


def is_gpu(tensor: torch.Tensor) -> bool:
    """Whether the CUDA back end takes the tensor. Tests give it CPU tensors, on a host shim."""
    return tensor.is_cuda and not IS_ROCM


@functools.cache
def cuda() -> Any:
    if not (FOLDER / "cuda").is_dir():
        raise RuntimeError(
            f"lvae_fast was {_cuda_build()}. Reinstall it with CUDA_HOME set to a CUDA toolkit; "
            "LVAE_FAST_CUDA=ON makes the build insist on CUDA"
        )
    return load("cuda")


def _cuda_build() -> str:
    """What the build made for GPUs, or why it made nothing."""
    return (FOLDER / "cuda_build.txt").read_text()


def allows_tf32() -> bool:
    """Whether torch's own float32 products on CUDA may round their factors to TF32."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def any_autocast() -> bool:
    """Whether autocast is on for a device that has kernels."""
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


def call(like: torch.Tensor, function: Any, *arguments: Any) -> Any:
    """Calls `function(kernels, place, *arguments)` for the device of `like`."""
    if like.is_cpu:
        return function(cpu, torch.get_num_threads(), *arguments)
    allocate = functools.partial(like.new_empty, dtype=torch.uint8)
    with torch.cuda.device(index := like.get_device()):
        stream = torch.cuda.current_stream(index).cuda_stream
        return function(cuda(), (index, stream, allocate, allows_tf32()), *arguments)


def build_info() -> dict[str, Any]:
    """What was built, and what this process uses."""
    from importlib.metadata import version

    built = sorted(folder.name for folder in FOLDER.iterdir() if folder.is_dir())
    return {
        "version": version("lvae_fast"),
        "cpu_isa": ISA,
        "cpu_isas": [name for name in built if name != "cuda"],
        "threads": torch.get_num_threads(),
        "cuda_archs": cuda().architectures().split(",") if "cuda" in built else [],
        "cuda_build": _cuda_build(),
        "cuda_available": torch.cuda.is_available(),
        "torch": str(torch.__version__),
    }
