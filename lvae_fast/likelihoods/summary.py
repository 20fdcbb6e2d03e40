"""Statistics that are gathered a chunk of the data at a time."""

from collections.abc import Mapping
from typing import Any, Protocol


class Summary(Protocol):
    """What is kept of some rows. It can be pickled, and holds only tensors on the CPU."""

    def merged(self, other: Any) -> Any:
        """The summary of both sets of rows."""


def merge(first: Mapping[str, Summary], second: Mapping[str, Summary]) -> dict[str, Summary]:
    """Merges the summaries that have the same name, and keeps the others."""
    both = {name: first[name].merged(second[name]) for name in first if name in second}
    return {**first, **second, **both}
