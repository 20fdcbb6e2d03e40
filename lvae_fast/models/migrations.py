"""What turns a file of each older format into one of the next. `files.read` applies it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..likelihoods.gaussian import LEAST_LOGVAR
from ..likelihoods.scaling import NO_REACH

State = dict[str, Tensor]
Description = dict[str, Any]


class Migration(NamedTuple):
    """The changes from one format to the next. A migrated model must compute what it did.

    Args:
        renamed: each old beginning of tensors' names, with the new one. Adam's moments follow.
        steps: functions that change a model's renamed `state_dict` and its description in place.
            A checkpoint's best weights go through them too.
    """

    renamed: Mapping[str, str]
    steps: Sequence[Callable[[State, Description], None]]


def _add_robust_scaling(state: State, description: Description) -> None:
    """Format 1 squeezes nothing, has no origin, and gives all features one least variance."""
    for owner in ("observation", "condition"):
        if (scale := state.get(f"{owner}.scaling.scale")) is not None:
            state[f"{owner}.scaling.origin"] = torch.zeros_like(scale, dtype=torch.int64)
            state[f"{owner}.scaling.reach"] = torch.ones_like(scale) * NO_REACH
            state[f"{owner}.scaling.tail"] = torch.zeros_like(scale)
    if (logvar := state.get("observation.excess_logvar")) is not None:
        state["observation.least_logvar"] = torch.full_like(logvar, LEAST_LOGVAR)


def _add_count_statistics(state: State, description: Description) -> None:
    """In format 1 the decoder gives the whole log mean, and size factors count as they are."""
    config = description["config"]
    if config["likelihood"] not in ("poisson", "negative_binomial"):
        return
    like, shape = state["anchor"], config.get("data_dim") or config["image_shape"]
    # A view, so that a size that the file only claims takes no memory before it is checked.
    state["observation.log_mean"] = like.new_zeros(()).expand(math.prod(shape))
    state["observation.typical_size"] = like.new_ones(())
    for flag, value in (("is_set", True), ("has_fixed_units", True), ("needs_size_factor", False)):
        state[f"observation.{flag}"] = like.new_tensor(value, dtype=torch.bool)


def _add_ending(state: State, description: Description) -> None:
    """Format 1 takes a decoder's result for the likelihood's output, whatever it ends in."""
    state["observation.ending_code"] = state["anchor"].new_zeros((), dtype=torch.int64)


# By the version that each starts from.
MIGRATIONS = {
    1: Migration(
        renamed={},
        steps=[_add_robust_scaling, _add_count_statistics, _add_ending],
    ),
}
