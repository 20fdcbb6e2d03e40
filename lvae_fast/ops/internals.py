"""Every private torch name that we use, so that a new torch has one file to break."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

Function = TypeVar("Function", bound=Callable[..., Any])

in_transform = torch._C._are_functorch_transforms_active
dispatch_modes = torch._C._len_torch_dispatch_stack
current_dispatch_mode = _get_current_dispatch_mode
outside_modes = torch._C._DisableTorchDispatch
is_jit_tracing = torch._C._is_tracing
any_autocast = torch._C._is_any_autocast_enabled
any_global_hook = nn.modules.module._has_any_global_hook
standard_gamma = torch._standard_gamma  # unlike distributions.Gamma, it takes a generator
copy_each = torch._foreach_copy_
# A COO tensor's entries as they are stored. The public methods need a sorted copy of them first.
stored_indices, stored_values = torch.Tensor._indices, torch.Tensor._values

TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_MEMBERS = ("_modules", "_parameters", "_buffers")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def autograd_function(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any]
) -> Callable[..., Any]:
    """A Function's `apply`, without torch's Python layers, which look for transforms."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    function._backward_cls.apply = backward
    return super(torch.autograd.Function, function).apply


def constant_when_traced(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds it takes to import dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_traced
def compiler_saves_memory() -> bool:
    """Whether the code being compiled has an activation memory budget, or the like."""
    from torch._functorch import config
    from torch.fx.traceback import get_current_meta

    budget = config.activation_memory_budget
    budget = get_current_meta().get("custom", {}).get("_region_activation_memory_budget", budget)
    return budget < 1 or config.aggressive_recomputation


def is_customised(module: nn.Module) -> bool:
    """Whether calling the module would do more than its class's `forward`."""
    own = module.__dict__
    return bool(
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
    )


def is_compiled(module: nn.Module) -> bool:
    """Whether `module.compile()` was called."""
    return module._compiled_call_impl is not None


def is_registered(module: nn.Module, name: str) -> bool:
    """Whether the name is that of a submodule, a parameter or a buffer."""
    return any(name in module.__dict__[table] for table in _MEMBERS)


def tables_of(module: nn.Module) -> list[dict[Any, Any]]:
    """The dictionaries that hold a module's attributes, members and hooks."""
    return [module.__dict__, *(module.__dict__[table] for table in _MEMBERS + _MODULE_HOOKS)]


def convolution_settings() -> tuple[Any, ...]:
    """What decides cuDNN's precision and algorithms, at a tenth of the cost of `torch.backends`."""
    return torch._C._get_fp32_precision_getter("cuda", "conv"), torch._C._get_cudnn_deterministic()


def abandon_pool(device: torch.device, pool: Any) -> None:
    """Frees the memory of a capture that CUDA refused, unless torch has closed its pool already."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


def has_other_hooks(module: nn.Module) -> bool:
    """Whether there are hooks on the module's parameters, or on all modules."""
    return any_global_hook() or any(
        p._backward_hooks or p._post_accumulate_grad_hooks for p in module.parameters()
    )


class WatchingMode(TorchDispatchMode):
    """A dispatch mode that does not import dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def member(module: nn.Module, name: str) -> Any:
    """`getattr` for a parameter, a buffer or a submodule, at a fifth of the cost."""
    own = module.__dict__
    if name in own["_modules"]:
        return own["_modules"][name]
    if name in own["_parameters"]:
        return own["_parameters"][name]
    return own["_buffers"][name] if name in own["_buffers"] else getattr(module, name)


def named_layers(sequential: nn.Sequential) -> list[tuple[str, Any]]:
    """Unlike `named_children`, this keeps a module that appears twice."""
    return list(sequential._modules.items())
