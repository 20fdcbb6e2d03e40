"""What a model checks in a data set and learns from it, besides its weights."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..data import Schema
from ..likelihoods import Likelihood
from ..likelihoods.feature_summary import FeatureSummary
from ..likelihoods.summary import Summary, merge
from ..ops import checks
from ..ops.internals import member
from .condition import Condition


class DataStatistics(nn.Module):
    """The part of a model that `fit` uses before the first step and after the last.

    Its methods take dense chunks of the data, in any dtype and on any device. `first_row` is the
    number of a chunk's first row in the whole.
    """

    anchor: Tensor  # follows `to`, and so holds the model's device and dtype
    data_shape: tuple[int, ...]
    observation: Likelihood
    condition: Condition
    schema: Schema

    def conditional_schema(self) -> Schema:
        """The schema without a y that only guides the training."""
        return self.schema if self.condition.width else Schema(self.schema.x)

    def data_dtypes(self) -> dict[str, torch.dtype]:
        """For "x" and "y", the narrowest floating dtype that they may be converted to."""
        dtype = self.anchor.dtype
        return {"x": self.observation.data_dtype(dtype), "y": self.condition.data_dtype(dtype)}

    def labels(self, y: Any, like: Tensor) -> Tensor | None:
        """`y` as a tensor of the right shape, or None if the model has no use for it."""
        return self.condition.tensor(y, like)

    def check_labels(self, y: Tensor, first_row: int = 0) -> None:
        self.condition.check_values(y, first_row)

    def check_batch_labels(self, y: Tensor) -> None:
        """What `forward` checks of labels on the CPU. It is quick enough for every step."""
        self.condition.check_batch(y)

    def check_values(
        self,
        x: Tensor,
        y: Tensor | None = None,
        mask: Tensor | None = None,
        size_factor: Tensor | None = None,
        name: str = "x",
        first_row: int = 0,
    ) -> None:
        """Names the first value that the model cannot score."""
        self.observation.check_values(x, mask, self.anchor.dtype, name, first_row)
        if y is not None:
            self.check_labels(y, first_row)
        self.observation.check_size_factor(size_factor is not None)
        if size_factor is not None:
            self.check_size_factors(size_factor, first_row)

    def check_rows(self, x: Tensor, mask: Tensor | None, size_factor: Tensor | None) -> None:
        """As `check_values`, for a batch on the CPU. It is quick enough for every step."""
        self.observation.check_values(x, mask, member(self, "anchor").dtype, "x", 0)
        if size_factor is not None and size_factor.is_cpu:
            self.check_size_factors(size_factor)

    def check_size_factors(self, size_factor: Tensor, first_row: int = 0) -> None:
        rule = "must be positive"
        checks.within("size_factor", size_factor, rule, math.ulp(0), first_row=first_row)

    def unset_statistics(self) -> list[str]:
        """Which of "x" and "y" the model needs statistics of, and has none for."""
        owners: dict[str, Likelihood | Condition] = {"x": self.observation, "y": self.condition}
        return [part for part, owner in owners.items() if owner.lacks_statistics()]

    def summarize(
        self,
        x: Tensor,
        y: Tensor | None = None,
        mask: Tensor | None = None,
        size_factor: Tensor | None = None,
        first_row: int = 0,
        parts: Collection[str] = ("x", "y"),
    ) -> dict[str, Summary]:
        """Summaries of checked rows, to `merge` with those of the other rows.

        A model may add its own to the `parts`, whose merging checks that the chunks agree.
        """
        dtype, found = self.anchor.dtype, {}
        if "x" in parts:
            found["x"] = self.observation.summarize(x, mask, size_factor, dtype, first_row)
        if "y" in parts and y is not None:
            found["y"] = self.condition.summarize(y, dtype, first_row)
        if size_factor is not None:
            found["size_factor"] = FeatureSummary.of(size_factor.cpu().double().log())
        return {part: summary for part, summary in found.items() if summary is not None}

    def apply_statistics(self, summaries: Mapping[str, Any]) -> None:
        """Takes the merged summaries of all the training rows."""
        if "x" in summaries:
            self.observation.set_statistics(summaries["x"])
        if "size_factor" in summaries:
            self.observation.set_size_units(summaries["size_factor"])
        if "y" in summaries:
            self.condition.set_statistics(summaries["y"])

    def set_statistics(
        self, x: Any, y: Any = None, *, mask: Any = None, size_factor: Any = None
    ) -> None:
        """Sets, or replaces, the scale of Gaussian data, of counts and of real-valued conditions.

        The first `fit` does this. Call it before training in a loop of your own.
        """
        schema = self.schema if self.condition.has_statistics else Schema(self.schema.x)
        source = schema.open(x, y, mask, size_factor)
        found: dict[str, Summary] = {}
        first_row = None
        for data, first_row in source.chunks(check=lambda data: self.check_values(*data)):
            found = merge(found, self.summarize(*data, first_row=first_row))
        if first_row is None:
            raise ValueError("x has no rows")
        self.apply_statistics(found)
        self.schema = self.schema.named(source.names())

    def finish_training(
        self,
        batches: Callable[[], Iterable[tuple[Any, ...]]],
        total: Callable[[Tensor], Tensor],
    ) -> None:
        """Sets whatever depends on the final weights. It runs in `eval()` mode, with no graph.

        Args:
            batches: starts a pass over this process's `(x, y, mask, size_factor)`, on the model's
                device.
            total: sums a tensor on the CPU over all processes.
        """
