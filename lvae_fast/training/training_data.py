"""A run's data, from `fit`'s arguments to sources whose every value has been checked."""

import numbers
from typing import Any

import torch

from ..data import Data, Inputs, Stream
from ..models.core import Autoencoder
from ..ops import native
from .scan import DataScan
from .sources import LoaderBatches, ShuffledRows, Source
from .world import World

# How much of a GPU's free memory the data may take. The user's networks may need much of it.
_ROOM, _ROOM_BESIDE_USER_NETWORKS = 0.5, 0.1


class TrainingData:
    """The checked `training` and `held_out` sources, and the training data's `scan`.

    Making it also gives the model the names of the data's columns, if the model has none.

    Args:
        given: x, y, mask and size_factor.
        move: whether the data may go to the model's GPU.
        fingerprinted: whether a checkpoint will need `settings`.
    """

    def __init__(
        self,
        model: Autoencoder,
        given: tuple[Any, Any, Any, Any],
        validation: Any,
        batch_size: int,
        world: World,
        move: bool,
        fingerprinted: bool,
    ) -> None:
        self._model, self._batch_size, self._world = model, batch_size, world
        opened = model.schema.open(*given, batch_size=batch_size)
        inputs = cached(model, opened, move)
        held_out: Inputs | Stream | None = None
        if isinstance(validation, numbers.Number):
            inputs, held_out = _split(inputs, validation)
        self.training = self._source(inputs, trains=True)
        self.scan = DataScan(model, self.training, "x", fingerprinted)
        model.schema = model.schema.named(opened.names())

        if held_out is None and validation is not None:
            held_out = cached(
                model, model.schema.open_whole("validation", validation, batch_size), move
            )
        self.held_out = None if held_out is None else self._source(held_out, trains=False)
        self._held_out_digests = None
        if self.held_out is not None:
            digests = DataScan(model, self.held_out, "validation", fingerprinted).digests
            _check_size_factors(self.training, self.held_out)
            self._held_out_digests = " ".join(f"{role} {each}" for role, each in digests.items())

    def settings(self) -> dict[str, Any]:
        """What a checkpoint keeps of the data."""
        scan, source = self.scan, self.training
        return {
            "number of rows": scan.rows,
            "data checksum": self._world.first(scan.checksum),
            "number of batches": scan.steps,
            "batch_size": source.batch_size,
            "use of validation data": self.held_out is not None,
            **{f"data in {role}": scan.digests.get(role) for role in Data._fields},
            "data in validation": self._held_out_digests,
        }

    def _source(self, inputs: Inputs | Stream, trains: bool) -> Source:
        if isinstance(inputs, Stream):
            return LoaderBatches(inputs, self._world, trains)
        # The user's networks may have batch norm, which refuses one row.
        return ShuffledRows(inputs, self._batch_size, self._world, not self._model.user_networks)


def _check_size_factors(training: Source, held_out: Source) -> None:
    """The model cannot tell yet, because it learns of its size factors with its statistics."""
    in_training, in_held_out = ("size_factor" in s.inputs.names() for s in (training, held_out))
    if in_training and not in_held_out:
        raise ValueError(
            "validation needs a size_factor, as the training data has one: give it as "
            "(x, y, mask, size_factor), with None for the parts that it lacks"
        )
    if in_held_out and not in_training:
        raise ValueError("validation has a size_factor, but the training data has none")


def _split(inputs: Inputs | Stream, share: Any) -> tuple[Inputs, Inputs]:
    if not 0 < share < 1:
        raise ValueError(f"validation must be data, or a share between 0 and 1, not {share}")
    if isinstance(inputs, Stream):
        raise ValueError(
            "validation cannot be a share of a DataLoader or an IterableDataset, whose rows have "
            "no numbers: pass a Dataset as x, or held-out data as validation"
        )
    return inputs.split(float(share))


def cached(model: Autoencoder, inputs: Inputs | Stream, move: bool) -> Inputs | Stream:
    """Ready for many epochs: with `move`, on the model's GPU if there is room to spare."""
    if isinstance(inputs, Stream):
        return inputs
    return inputs.cached(model.anchor.device if move and _has_room(model, inputs) else None)


def _has_room(model: Autoencoder, inputs: Inputs) -> bool:
    """Whether the model's GPU can spare the memory for the part of the data that it lacks."""
    device = model.anchor.device
    if not native.is_gpu(model.anchor) or inputs.may_vary:
        return False
    row = sum(t.nbytes for t in inputs.read(slice(0, 1)).columns() if t.device != device)
    room = _ROOM if model.has_only_mlps else _ROOM_BESIDE_USER_NETWORKS
    return not row or row * inputs.rows < room * torch.cuda.mem_get_info(device)[0]
