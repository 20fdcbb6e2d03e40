"""A model's side of its file. `files.py` has the format, and `loading.py` reads it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..data import Schema
from . import files
from .edits import find_edits
from .migrations import MIGRATIONS
from .training_defaults import TrainingDefaults


class Saveable(nn.Module):
    """The part of a model that describes it and writes it to a file."""

    user_networks: list[str]
    training_defaults: TrainingDefaults
    schema: Schema
    _version = files.FORMAT_VERSION  # which torch notes in each `state_dict`

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(_migrate_state_dict)

    def config(self) -> dict[str, Any]:
        """The constructor's arguments, but for the networks."""
        raise NotImplementedError

    def save(self, path: files.PathLike) -> None:
        """Writes the model to one safetensors file, which `lvae_fast.load` reads."""
        derived = files.prefixed(self.derived_tensors(), files.DERIVED)
        files.write(path, {**self.state_dict(), **derived}, self.description())

    def derived_tensors(self) -> dict[str, Tensor]:
        """What `save` writes besides the `state_dict`, for `load` to give to `restore_derived`."""
        return {}

    def restore_derived(self, tensors: Mapping[str, Tensor]) -> None:
        pass

    def description(self) -> dict[str, Any]:
        """The JSON from which `load` builds the model again."""
        kind = next(k for k in type(self).__mro__ if k.__module__.startswith(__package__))
        return {
            "model": kind.__name__,
            "config": self.config(),
            "own_networks": self.user_networks,
            "edits": find_edits(self, kind),
            "training_defaults": self.training_defaults._asdict(),
            "schema": self.schema.describe(),
        }

    def restore(self, description: Mapping[str, Any]) -> None:
        """Takes the parts of a `description` that the constructor does not."""
        self.training_defaults = TrainingDefaults(**description.get("training_defaults", {}))
        if "schema" in description:
            self.schema = Schema.from_description(description["schema"])


def _migrate_state_dict(
    model: Saveable, state: dict[str, Tensor], prefix: str, metadata: Mapping[str, Any], *_: Any
) -> None:
    """Completes a `state_dict` of format 1, such as `torch.save` or Lightning has kept."""
    own = files.group(state, prefix)
    if metadata.get("version") == 1 and "anchor" in own and "observation.ending_code" not in own:
        for step in MIGRATIONS[1].steps:
            step(own, {"config": model.config()})
        state.update(files.prefixed(own, prefix))
