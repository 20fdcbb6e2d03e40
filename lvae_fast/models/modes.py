"""Running a model in `train()` or `eval()` mode for a while."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import nn

from ..ops.internals import submodules

Method = TypeVar("Method", bound=Callable[..., Any])


@contextmanager
def mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Sets `train()` or `eval()`, and then gives every submodule its own mode back.

    A model that is already training is left as it is, with any parts that the user froze.
    """
    before = [(module, module.training) for module in model.modules()]
    if not (training and model.training):
        model.train(training)
    try:
        yield
    finally:
        for module, was_training in before:
            if module.training != was_training:  # a module's `__setattr__` is slow
                module.training = was_training


def _training_modules(model: nn.Module) -> list[nn.Module]:
    """The parts that are in `train()` mode, in less time than `modules()` takes."""
    modules = [model]
    for module in modules:
        if module is not None:
            modules.extend(submodules(module))
    return [module for module in modules if module is not None and module.training]


@functools.lru_cache(maxsize=256)
def _only_sets_a_flag(kind: type[nn.Module]) -> bool:
    return kind.train is nn.Module.train and kind.__setattr__ is nn.Module.__setattr__


def inference(method: Method) -> Method:
    """Runs a model's method with no graph and in `eval()` mode, so that it changes no buffer."""

    @functools.wraps(method)
    def wrapped(model: nn.Module, *arguments: Any, **options: Any) -> Any:
        with torch.set_grad_enabled(False):
            training = _training_modules(model)
            if not all(map(_only_sets_a_flag, map(type, training))):
                with mode(model, training=False):
                    return method(model, *arguments, **options)
            # `eval` and `train` would take twice as long as the rest of a small call.
            attributes = list(map(vars, training))
            try:
                for each in attributes:
                    each["training"] = False
                return method(model, *arguments, **options)
            finally:
                for each in attributes:
                    each["training"] = True

    return cast(Method, wrapped)
