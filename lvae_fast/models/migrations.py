"""What turns a file of each older format into one of the next. `files.read` applies it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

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


# By the version that each starts from.
MIGRATIONS = {
    1: Migration(
        renamed={},
        steps=[],
    ),
}
