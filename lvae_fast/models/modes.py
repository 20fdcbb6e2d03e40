"""Running a model in `train()` or `eval()` mode for a while."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import nn

from ..ops.internals import named_layers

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


def _any_training(model: nn.Module) -> bool:
    """Whether any part is in `train()` mode, in less time than `modules()` takes."""
    pending: list[Any] = [model]
    for module in pending:
        if module.training:
            return True
        pending += [child for _, child in named_layers(module) if child is not None]
    return False


def inference(method: Method) -> Method:
    """Runs a model's method with no graph and in `eval()` mode, so that it changes no buffer."""

    @functools.wraps(method)
    def wrapped(model: nn.Module, *arguments: Any, **options: Any) -> Any:
        with torch.set_grad_enabled(False):
            if not _any_training(model):
                return method(model, *arguments, **options)
            with mode(model, training=False):
                return method(model, *arguments, **options)

    return cast(Method, wrapped)
