"""What `for_data` chooses for each kind of data."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from ..data import Attributes, Form, Labels, Numbers, Schema
from ..data.names import own_names
from ..data.reading import labels_of
from ..ops import checks
from .core import Autoencoder
from .count_defaults import are_counts, count_defaults
from .image_defaults import are_images, image_defaults
from .table_defaults import is_table, table_defaults
from .training_defaults import TrainingDefaults

Model = TypeVar("Model", bound=Autoencoder)


class Defaults(NamedTuple):
    form: Form
    arguments: dict[str, Any]
    """For the constructor: `data_dim`, `latent_dim`, `hidden` and `likelihood`, at least."""
    training: TrainingDefaults = TrainingDefaults()


def build_for_data(
    kind: Callable[..., Model],
    x: Any,
    labels: Form | None,
    label_arguments: Mapping[str, Any],
    given: Mapping[str, Any],
) -> Model:
    """A model for `x`. `given` are the user's arguments, which win over all others."""
    defaults = defaults_for(x, given, is_guided="n_attributes" in label_arguments)
    arguments = {**defaults.arguments, **label_arguments, **given}
    chosen = defaults.arguments["likelihood"]
    if isinstance(chosen, dict) and chosen["name"] == given.get("likelihood"):
        arguments["likelihood"] = chosen  # the name alone leaves out what the data decides
    if "n_attributes" in arguments and "latent_dim" not in given:
        arguments["latent_dim"] += _guided_coordinates(arguments["n_attributes"])
    model = kind(**arguments)
    model.training_defaults, model.schema = defaults.training, Schema(defaults.form, labels)
    return model


def defaults_for(x: Any, given: Mapping[str, Any], is_guided: bool = False) -> Defaults:
    """Each kind of data has a branch here."""
    if are_counts(x, given):
        return Defaults(*count_defaults(x, given))
    if is_table(x, given):
        return Defaults(*table_defaults(x, is_guided))
    if are_images(x, given):
        return Defaults(*image_defaults(x, is_guided and "likelihood" not in given))
    form = Numbers.of(x)
    features = math.prod(form.shape)
    chunks = (chunk.data.x for chunk in Schema(form).open(x).chunks())
    likelihood = "bernoulli" if all(((x == 0) | (x == 1)).all() for x in chunks) else "gaussian"
    sizes = {"latent_dim": min(features, 16), "hidden": 128 if features <= 256 else 256}
    return Defaults(form, {"data_dim": form.shape, "likelihood": likelihood, **sizes})


def conditions_of(x: Any, y: Any, given: Mapping[str, Any]) -> tuple[Form, dict[str, Any]]:
    """The form of a CVAE's y, and the constructor's arguments for it."""
    y = labels_of(x, y)
    is_real = len(y.shape) > 2 or ("condition_dim" in given and "n_classes" not in given)
    labels = None if is_real else Labels.of(y)
    if labels is None or not labels.counts:
        shape = checks.counts("condition_dim", given.get("condition_dim", y.shape[1:] or 1))
        return Numbers(shape, own_names(y)), {"condition_dim": shape}
    if "n_classes" in given:
        labels = labels.with_counts("n_classes", checks.counts("n_classes", given["n_classes"]))
    return labels, labels.arguments()


def attributes_of(x: Any, y: Any, given: Mapping[str, Any]) -> tuple[Form, dict[str, Any]]:
    """As `conditions_of`, for a GuidedVAE."""
    labels = Attributes.of(labels_of(x, y))
    if "n_attributes" in given:
        counts = checks.counts("n_attributes", given["n_attributes"])
        counts = counts if hasattr(given["n_attributes"], "__len__") else (2,) * counts[0]
        labels = labels.with_counts("n_attributes", counts)
    return labels, labels.arguments()


def _guided_coordinates(n_attributes: Any) -> int:
    counts = checks.counts("n_attributes", n_attributes)
    return sum(counts) - len(counts) if hasattr(n_attributes, "__len__") else counts[0]
