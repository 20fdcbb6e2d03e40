"""What `for_data` chooses for each kind of data."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from ..ops import checks
from .core import Autoencoder
from .training_defaults import TrainingDefaults

Model = TypeVar("Model", bound=Autoencoder)


class Defaults(NamedTuple):
    arguments: dict[str, Any]
    """For the constructor: `data_dim`, `latent_dim`, `hidden` and `likelihood`, at least."""
    training: TrainingDefaults = TrainingDefaults()


def build_for_data(
    kind: type[Model], x: Any, label_arguments: Mapping[str, Any], given: Mapping[str, Any]
) -> Model:
    """A model for `x`. `given` are the user's arguments, which win over all others."""
    defaults = defaults_for(x, given)
    arguments = {**defaults.arguments, **label_arguments, **given}
    if "n_attributes" in arguments and "latent_dim" not in given:
        arguments["latent_dim"] += _guided_coordinates(arguments["n_attributes"])
    model = kind(**arguments)
    model.training_defaults = defaults.training
    return model


def defaults_for(x: Any, given: Mapping[str, Any]) -> Defaults:
    """Each kind of data has a branch here."""
    x = checks.data("x", x)
    shape = tuple(x.shape[1:]) or (1,)
    features = x.shape[1:].numel()
    likelihood = "bernoulli" if ((x == 0) | (x == 1)).all() else "gaussian"
    sizes = {"latent_dim": min(features, 16), "hidden": 128 if features <= 256 else 256}
    return Defaults({"data_dim": shape, "likelihood": likelihood, **sizes})


def condition_arguments(y: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Whole numbers are classes, and anything else is a real-valued condition."""
    if given.keys() & {"n_classes", "condition_dim"}:
        return {}
    y = checks.data("y", y)
    if y.is_floating_point():
        return {"condition_dim": tuple(y.shape[1:]) or 1}
    return {"n_classes": (y.long().amax(0) + 1).tolist()}


def attribute_arguments(y: Any) -> dict[str, Any]:
    y = checks.data("y", y)
    largest = torch.nan_to_num(y.reshape(len(y), -1).double()).amax(0)
    return {"n_attributes": (largest.long() + 1).clamp(min=2).tolist()}


def _guided_coordinates(n_attributes: Any) -> int:
    counts = checks.counts("n_attributes", n_attributes)
    return sum(counts) - len(counts) if hasattr(n_attributes, "__len__") else counts[0]
