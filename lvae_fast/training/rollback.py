"""Takes back what a `fit` that failed early had set in the model."""

import contextlib
from collections.abc import Iterator

import torch

from ..models.core import Autoencoder


@contextlib.contextmanager
def undone_unless_trained(model: Autoencoder) -> Iterator[None]:
    """After an error that left the weights as they were, all else in the model is as it was too.

    Weights that did learn keep their statistics, without which they would mean nothing.
    """
    schema = model.schema
    state = {name: t.clone() for name, t in model.state_dict().items() if torch.is_tensor(t)}
    try:
        yield
    except BaseException:
        weights = dict(model.named_parameters())
        if all(name in state and _same(state[name], p) for name, p in weights.items()):
            model.load_state_dict(state, strict=False)
            model.schema = schema
        raise


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (a.device, a.dtype) == (b.device, b.dtype) and torch.equal(a, b)
