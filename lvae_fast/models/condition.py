"""The kinds of condition: none, classes, real values, and both."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..likelihoods.scaling import Scaling
from ..likelihoods.summary import Summary
from ..ops import checks
from ..ops.router import can_read


class Condition(nn.Module):
    """No condition, and the interface of the others."""

    width = 0  # the inputs that it adds to a network
    shape: tuple[int, ...] = ()  # of one row's condition
    counts: tuple[int, ...] = ()  # of each categorical column's classes
    has_statistics = False

    def config(self) -> dict[str, Any]:
        """The CVAE's arguments for it."""
        return {}

    def tensor(self, c: Any, like: Tensor) -> Tensor | None:
        """`c` as a tensor of the right shape."""
        return None

    def check_values(self, c: Tensor, first_row: int = 0) -> None:
        pass

    def check_batch(self, c: Tensor) -> None:
        """The part of `check_values` that is quick enough for every step."""

    def data_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """This and the next three methods are as for a `Likelihood`."""
        return dtype

    def lacks_statistics(self) -> bool:
        return False

    def summarize(self, c: Tensor, dtype: torch.dtype, first_row: int) -> Summary | None:
        return None

    def set_statistics(self, summary: Any) -> None:
        pass

    def accept(self, c: Any, like: Tensor) -> Tensor | None:
        """`c` as the networks take it, checked as far as that is free."""
        return None

    def feed(self, network: Callable[..., Tensor], x: Tensor, c: Any) -> Tensor:
        return network(x)

    def for_user(self, c: Any) -> tuple[Tensor, ...]:
        """What the user's own networks get after their first argument."""
        return ()


class Classes(Condition):
    """One categorical column `[B]`, or several `[B, C]`."""

    def __init__(self, counts: Sequence[int], is_column: bool) -> None:
        super().__init__()
        self.counts, self.width = tuple(counts), sum(counts)
        self.shape = () if is_column else (len(counts),)

    def config(self) -> dict[str, Any]:
        return {"n_classes": self.counts if self.shape else self.counts[0]}

    def tensor(self, c: Any, like: Tensor) -> Tensor:
        c = checks.data("c", c, like.device)
        if c.shape[1:] == self.shape and c.ndim:
            return c
        if len(self.counts) == 1 and c.ndim and c.shape[1:] in ((), (1,)):
            return c.reshape(-1, *self.shape)
        expected = "(rows,)" if not self.shape else f"(rows, {len(self.counts)})"
        raise ValueError(f"c must be class indices of shape {expected}, not {tuple(c.shape)}")

    def check_values(self, c: Tensor, first_row: int = 0) -> None:
        checks.class_labels("c", c, self.counts, first_row)

    def check_batch(self, c: Tensor) -> None:
        self.check_values(c)

    def accept(self, c: Any, like: Tensor) -> Tensor:
        c = self.tensor(c, like)
        if can_read(c):
            self.check_values(c)
        return c

    def feed(self, network: Callable[..., Tensor], x: Tensor, c: Any) -> Tensor:
        return network(x, c, self.counts)

    def for_user(self, c: Any) -> tuple[Tensor, ...]:
        return (c.long(),)

    def extra_repr(self) -> str:
        return str(self.counts)


class Values(Condition):
    """A real vector or an image. The built-in networks read it standardised."""

    has_statistics = True

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape, self.width = tuple(shape), math.prod(shape)
        self.scaling = Scaling(shape)

    def config(self) -> dict[str, Any]:
        return {"condition_dim": self.shape}

    def tensor(self, c: Any, like: Tensor) -> Tensor:
        return checks.rows("c", checks.data("c", c, like.device), self.shape)

    def check_values(self, c: Tensor, first_row: int = 0) -> None:
        checks.within("c", c, "must be finite", first_row=first_row)

    def check_batch(self, c: Tensor) -> None:
        self.check_values(c)

    def data_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return self.scaling.data_dtype(dtype)

    def lacks_statistics(self) -> bool:
        return not self.scaling.is_set

    def summarize(self, c: Tensor, dtype: torch.dtype, first_row: int) -> Summary:
        return self.scaling.summarize(c, None, dtype, first_row)

    def set_statistics(self, summary: Any) -> None:
        self.scaling.set(summary)

    def accept(self, c: Any, like: Tensor) -> Tensor:
        return self.tensor(c, like)

    def feed(self, network: Callable[..., Tensor], x: Tensor, c: Any) -> Tensor:
        return network(torch.cat([x, self.scaling(c.flatten(1))], 1))

    def for_user(self, c: Any) -> tuple[Tensor, ...]:
        c = c.to(self.scaling.scale.dtype)
        return (c if len(self.shape) == 1 else c.reshape(-1, *self.shape),)


class ClassesAndValues(Condition):
    """`[B, C + R]`: categorical columns, and then real ones."""

    has_statistics = True

    def __init__(self, counts: Sequence[int], reals: int) -> None:
        super().__init__()
        self.classes, self.values = Classes(counts, is_column=False), Values((reals,))
        self.counts, self.width = tuple(counts), sum(counts) + reals
        self.shape = (len(counts) + reals,)

    def config(self) -> dict[str, Any]:
        return {"n_classes": self.counts, "condition_dim": self.values.width}

    def tensor(self, c: Any, like: Tensor) -> Tensor:
        return checks.rows("c", checks.data("c", c, like.device), self.shape).flatten(1)

    def check_values(self, c: Tensor, first_row: int = 0) -> None:
        checks.within("c", c, "must be finite", first_row=first_row)
        try:
            self.classes.check_values(self._parts(c)[0], first_row)
        except checks.BadValue as error:
            raise error.reworded(column=error.column or 0) from None

    def check_batch(self, c: Tensor) -> None:
        self.classes.check_batch(self._parts(c)[0])

    def data_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return self.values.data_dtype(dtype)

    def lacks_statistics(self) -> bool:
        return self.values.lacks_statistics()

    def summarize(self, c: Tensor, dtype: torch.dtype, first_row: int) -> Summary | None:
        return self.values.summarize(self._parts(c)[1], dtype, first_row)

    def set_statistics(self, summary: Any) -> None:
        self.values.set_statistics(summary)

    def accept(self, c: Any, like: Tensor) -> Tensor:
        c = self.tensor(c, like)
        if can_read(c):
            self.check_batch(c)
        return c

    def feed(self, network: Callable[..., Tensor], x: Tensor, c: Any) -> Tensor:
        classes, values = self._parts(c)
        return self.values.feed(
            lambda inputs: self.classes.feed(network, inputs, classes.detach()),
            x,
            self.values.accept(values, x),
        )

    def for_user(self, c: Any) -> tuple[Tensor, ...]:
        classes, values = self._parts(c)
        values = self.values.accept(values, self.values.scaling.scale)
        return *self.classes.for_user(classes), *self.values.for_user(values)

    def _parts(self, c: Tensor) -> tuple[Tensor, Tensor]:
        return c[:, : len(self.counts)], c[:, len(self.counts) :]
