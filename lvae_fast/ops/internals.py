"""Every private name of torch's that lvae_fast uses.

Each has a substitute that gives the same results more slowly, so a torch that has renamed one
still works. A substitute that cannot find something out assumes the case that needs the most care:
that a module has hooks, say, so that it is called as usual and not fused.
"""

import contextlib
import pkgutil
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from ..reference.noise import draw_seed

Function = TypeVar("Function", bound=Callable[..., Any])

_MISSING: list[str] = []


def _private(name: str, substitute: Any) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        _MISSING.append(name)
        return substitute


def _has_attributes(owner: Any, names: Sequence[str]) -> bool:
    _MISSING.extend(missing := [name for name in names if not hasattr(owner, name)])
    return not missing


# Tracing and transforms.


def constant_when_traced(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds it takes to import dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


class _RefusedByTransforms(torch.autograd.Function):
    """`torch.func` refuses a Function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        pass


@constant_when_traced
def _probe_for_transform() -> bool:
    try:
        _RefusedByTransforms.apply()
    except RuntimeError:
        return True
    return False


# Whether the call is under `torch.func`.
in_transform = _private("torch._C:_are_functorch_transforms_active", _probe_for_transform)
_KNOWS_FORWARD_AD = _has_attributes(forward_ad, ["_current_level"])


def in_forward_ad() -> bool:
    return not _KNOWS_FORWARD_AD or forward_ad._current_level >= 0


@constant_when_traced
def compiler_saves_memory() -> bool:
    """Whether the code being compiled has an activation memory budget, or the like."""
    try:
        from torch._functorch import config
        from torch.fx.traceback import get_current_meta

        region = get_current_meta().get("custom", {})
        budget = region.get("_region_activation_memory_budget", config.activation_memory_budget)
        return budget < 1 or config.aggressive_recomputation
    except (AttributeError, ImportError):
        return True


# Dispatch modes. While one is active, or may be, no step is recorded or captured.

_DispatchMode: Any = _private("torch.utils._python_dispatch:TorchDispatchMode", object)
dispatch_modes = _private("torch._C:_len_torch_dispatch_stack", None)
if dispatch_modes is None or _DispatchMode is object:

    def dispatch_modes() -> int:
        return 1


outside_modes = _private("torch._C:_DisableTorchDispatch", contextlib.nullcontext)


class DispatchMode(_DispatchMode):
    """A `TorchDispatchMode` that does not import dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


# Modules and their hooks.

_MEMBERS = ("_modules", "_parameters", "_buffers")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_KNOWS_MODULES = _has_attributes(nn.Module(), (*_MEMBERS, *_MODULE_HOOKS, "_compiled_call_impl"))
TENSOR_HOOKS = _TENSOR_HOOKS if _has_attributes(Tensor, _TENSOR_HOOKS) else ()

any_global_hook = _private("torch.nn.modules.module:_has_any_global_hook", lambda: True)


def is_customised(module: nn.Module) -> bool:
    """Whether calling the module may do more than its class's `forward`."""
    own = module.__dict__
    return bool(
        not _KNOWS_MODULES
        or own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
    )


def is_compiled(module: nn.Module) -> bool:
    """Whether `module.compile()` may have been called."""
    return not _KNOWS_MODULES or module._compiled_call_impl is not None


def has_other_hooks(module: nn.Module) -> bool:
    """Whether there may be hooks on the module's parameters, or on all modules."""
    if any_global_hook() or not TENSOR_HOOKS:
        return True
    return any(getattr(p, hooks) for p in module.parameters() for hooks in TENSOR_HOOKS)


def is_registered(module: nn.Module, name: str) -> bool:
    """Whether the name is known to be that of a submodule, a parameter or a buffer."""
    return _KNOWS_MODULES and any(name in module.__dict__[table] for table in _MEMBERS)


def tables_of(module: nn.Module) -> list[dict[Any, Any]]:
    """The dictionaries that hold a module's attributes, members and hooks."""
    own = module.__dict__
    if not _KNOWS_MODULES:
        return [own, *(value for value in own.values() if isinstance(value, dict))]
    return [own, *(own[table] for table in _MEMBERS + _MODULE_HOOKS)]


def _member(module: nn.Module, name: str) -> Any:
    own = module.__dict__
    if name in own["_modules"]:
        return own["_modules"][name]
    if name in own["_parameters"]:
        return own["_parameters"][name]
    return own["_buffers"][name] if name in own["_buffers"] else getattr(module, name)


# `getattr` for a parameter, a buffer or a submodule, at a fifth of the cost.
member: Callable[[nn.Module, str], Any] = _member if _KNOWS_MODULES else getattr


def submodules(module: nn.Module) -> Iterable[Any]:
    """As `children`, but quicker. It may repeat a module, or give None for an empty place."""
    return module.__dict__["_modules"].values() if _KNOWS_MODULES else module.children()


def named_layers(module: nn.Module) -> list[tuple[str, Any]]:
    """Unlike `named_children`, this keeps a module that appears twice."""
    if _KNOWS_MODULES:
        return list(module._modules.items())
    descendants = module.named_modules(remove_duplicate=False)
    return [(name, child) for name, child in descendants if name and "." not in name]


# Tensors.


def _gamma_from_numpy(concentration: Tensor, generator: torch.Generator | None) -> Tensor:
    random = np.random.default_rng(int(draw_seed(torch.device("cpu"), generator)))
    return concentration.new_tensor(random.standard_gamma(concentration.numpy(force=True)))


def _copy_in_turn(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


# Unlike `distributions.Gamma`, it takes a generator.
standard_gamma = _private("torch:_standard_gamma", _gamma_from_numpy)
copy_each = _private("torch:_foreach_copy_", _copy_in_turn)
_READS_COO = _has_attributes(Tensor, ["_indices", "_values"])


def coo_entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A COO tensor's indices and values. The public methods need a sorted copy of them first."""
    if _READS_COO:
        return tensor._indices(), tensor._values()
    tensor = tensor.coalesce()
    return tensor.indices(), tensor.values()


def abandon_pool(device: torch.device, pool: Any) -> None:
    """Frees the memory of a capture that CUDA refused, unless torch has closed its pool already."""
    with contextlib.suppress(AttributeError, RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


if _MISSING:
    warnings.warn(
        f"torch {torch.__version__} lacks {', '.join(_MISSING)}. lvae_fast gives the same results "
        "without, but may be much slower: upgrade lvae_fast, or use an older torch",
        stacklevel=1,
    )
