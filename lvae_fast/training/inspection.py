"""Finds out whether a model's Python does the same at every call, so that a graph may replace it.

torch.nn's plain layers do. A user's `forward` does if its bytecode only computes with its
arguments, with constants, and with the module's tensors and submodules, through torch's ops.
Whatever is not known to be harmless counts against it.
"""

import builtins
import dis
import inspect
import math
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import layers
from ..likelihoods import LIKELIHOODS
from ..likelihoods.library_size import LibrarySize
from ..likelihoods.scaling import Scaling
from ..models.condition import Classes, ClassesAndValues, Condition, Values
from ..models.convolutional import ConvolutionalDecoder, ConvolutionalEncoder
from ..models.loading import MODELS
from ..models.mixture import Mixture
from ..ops.internals import is_registered

OUR_MODULES: set[Any] = {
    *MODELS.values(),
    *(getattr(layers, name) for name in layers.__all__),
    *LIKELIHOODS.values(),
    *(LibrarySize, Mixture, Scaling, Condition, Classes, Values, ClassesAndValues),
    *(ConvolutionalEncoder, ConvolutionalDecoder),
}
_TORCH_LAYERS = {
    f"torch.nn.modules.{name}"
    for name in (
        *("activation", "batchnorm", "channelshuffle", "container", "conv", "dropout", "flatten"),
        *("fold", "instancenorm", "linear", "module", "normalization", "padding", "pixelshuffle"),
        *("pooling", "sparse", "upsampling"),
    )
}
# What a subclass may replace. Only `forward` runs in a step, and it is inspected.
_REPLACEABLE = {"__init__", "__repr__", "extra_repr", "reset_parameters", "forward"}
_REPLACEABLE |= {"__annotate_func__"}  # Python makes it from a class's annotations
_NAMESPACES = (math, torch, torch.nn, torch.nn.functional, torch.special)
_BUILTINS = (
    abs,
    bool,
    enumerate,
    float,
    int,
    len,
    list,
    max,
    min,
    range,
    reversed,
    sum,
    tuple,
    zip,
)
# Attributes of tensors that are not named after an op. Lists, with `append`, can only be local.
_TENSOR_ATTRIBUTES = {"T", "append", "bool", "double", "float", "half", "int", "long", "mT", "ndim"}
_TENSOR_ATTRIBUTES |= {"device", "dtype", "shape"}
_NO_EFFECT = ("EXTENDED_ARG", "NOP", "PUSH_NULL", "RESUME")
# The beginnings of the names of instructions that read and write nothing but the function's locals.
_LOCAL = (
    *("BINARY_", "BUILD_", "CALL", "COMPARE_OP", "CONTAINS_OP", "COPY", "DUP_", "END_FOR"),
    *("FOR_ITER", "GET_ITER", "INPLACE_", "IS_OP", "JUMP", "KW_NAMES", "LIST_", "LOAD_CONST"),
    *("LOAD_FAST", "LOAD_SMALL_INT", "NOT_TAKEN", "POP_", "PRECALL", "RETURN_CONST"),
    *("RETURN_VALUE", "ROT_", "STORE_FAST", "SWAP", "TO_BOOL", "UNARY_", "UNPACK_"),
    *("LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT", "RAISE_VARARGS"),
)
_UNKNOWN = object()


class _Doubt(Exception):
    pass


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, bool | int | float | str | torch.dtype | torch.device | None)


def _has(module: nn.Module, name: str) -> bool:
    """`hasattr`, without running a property."""
    return is_registered(module, name) or name in vars(module) or hasattr(type(module), name)


def _is_op(value: Any) -> bool:
    """Whether it is a function of torch's on tensors, or a pure one of Python's."""
    home, name = str(getattr(value, "__module__", "")), getattr(value, "__name__", "_")
    if home in ("torch", "torch.functional") or home.startswith("torch._C."):
        return hasattr(torch.ops.aten, name)
    return home in ("math", "torch.nn.functional") or any(value is known for known in _BUILTINS)


class Inspection:
    """`doubt` is why the model may not do the same at every call, or None.

    `names` are the global and class variables that its Python reads, each in its namespace.
    """

    def __init__(self, model: nn.Module) -> None:
        self.doubt: str | None = None
        self.names: list[tuple[Mapping[str, Any], str]] = []
        self._modules, self._seen = list(model.modules()), set[tuple[int, int]]()
        try:
            for module in self._modules:
                self._module(module)
        except _Doubt as doubt:
            self.doubt = str(doubt)

    def _module(self, module: nn.Module) -> None:
        classes: tuple[Any, ...] = type(module).__mro__
        base = next(c for c in classes if c in OUR_MODULES or c.__module__.startswith("torch."))
        if base not in OUR_MODULES and base.__module__ not in _TORCH_LAYERS:
            raise _Doubt(f"{base.__name__} is not one of torch's plain layers")
        for kind in classes[: classes.index(base)]:
            for name, value in vars(kind).items():
                is_code = inspect.isroutine(value) or isinstance(value, property)
                is_implicit = hasattr(base, name) or name.startswith("__")
                if is_code and is_implicit and name not in _REPLACEABLE:
                    raise _Doubt(f"{kind.__name__} replaces {name}")
        if type(module).forward is not base.forward:
            self._function(type(module).forward, module, f"{type(module).__name__}.forward")

    def _function(self, function: Any, owner: nn.Module | None, title: str) -> None:
        """Follows each chain such as `self.a.b` or `torch.exp`, and checks where it ends."""
        if (id(function), id(owner)) in self._seen:
            return
        self._seen.add((id(function), id(owner)))
        if not isinstance(function, types.FunctionType):
            raise _Doubt(f"{title} is not a plain function")
        code, keywords = function.__code__, function.__kwdefaults__ or {}
        if not _is_constant((function.__defaults__, *keywords.values())):
            raise _Doubt(f"{title} has a default that can change")
        own = code.co_varnames[0] if owner is not None and code.co_argcount else None
        value, name = _UNKNOWN, ""
        for instruction in dis.get_instructions(code):
            op, argument = instruction.opname, instruction.argval
            is_attribute = op in ("LOAD_ATTR", "LOAD_METHOD")
            if instruction.is_jump_target or not (is_attribute or op in _NO_EFFECT):
                self._use(value, name, title)
                value = _UNKNOWN
            # Some instructions store or load two locals, and the last is left on top.
            locals_ = argument if isinstance(argument, tuple) else (argument,)
            if is_attribute:
                value, name = self._attribute(value, name, argument, title), argument
            elif op == "LOAD_GLOBAL":
                self.names.append((function.__globals__, name := argument))
                value = function.__globals__.get(name, getattr(builtins, name, None))
            elif op.startswith("STORE_FAST") and own in locals_[: op.count("STORE_FAST")]:
                raise _Doubt(f"{title} assigns to {own}")
            elif "LOAD_FAST" in op and locals_[-1] == own:
                value = owner
            elif op.startswith("STORE_") and not op.startswith(_LOCAL):
                raise _Doubt(f"{title} assigns to {argument or 'an element'}")
            elif not op.startswith(_LOCAL + _NO_EFFECT):
                raise _Doubt(f"{title} has code that is too general to inspect ({op})")

    def _attribute(self, holder: Any, last: str, name: str, title: str) -> Any:
        """`last` is the name of `holder` in the code."""
        if isinstance(holder, nn.Module):
            if is_registered(holder, name):  # a submodule is inspected in its own turn
                return (
                    member if isinstance(member := getattr(holder, name), nn.Module) else _UNKNOWN
                )
            space = next((vars(x) for x in (holder, *type(holder).__mro__) if name in vars(x)), {})
            if name in space:
                self.names.append((space, name))
                is_method = space is not vars(holder) and inspect.isfunction(space[name])
                return getattr(holder, name) if is_method else space[name]
        elif any(holder is namespace for namespace in _NAMESPACES):
            return getattr(holder, name, None)
        elif holder is _UNKNOWN or _is_constant(holder):
            # A local holds a tensor, a container or one of the model's modules.
            is_special = name == "append" or hasattr(nn.Module, name)
            others = [] if is_special else [m for m in self._modules if type(m) not in OUR_MODULES]
            owners = [module for module in others if _has(module, name)]
            for module in owners:
                self._use(self._attribute(module, last, name, title), name, title)
            is_op = hasattr(Tensor, name) and hasattr(torch.ops.aten, name)
            if (owners or is_op or name in _TENSOR_ATTRIBUTES) and not name.startswith("__"):
                return _UNKNOWN
        known = holder is _UNKNOWN or isinstance(holder, nn.Module)
        raise _Doubt(f"{title} uses {name if known else f'{last}.{name}'}")

    def _use(self, value: Any, name: str, title: str) -> None:
        if value is _UNKNOWN or _is_constant(value) or _is_op(value):
            return
        if any(value is module for module in self._modules):
            return
        owner = getattr(value, "__self__", None)
        if inspect.ismethod(value) and any(owner is module for module in self._modules):
            return self._function(value.__func__, owner, value.__qualname__)
        if inspect.isfunction(value):
            return self._function(value, None, value.__qualname__)
        raise _Doubt(f"{title} uses {name}")
