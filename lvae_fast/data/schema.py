"""What a model knows of its data's form, and the way from a call's arguments to their rows."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .batch import Data
from .containers import container, dataset_columns, unpack
from .fields import Field
from .forms import Form, Numbers
from .images import Images
from .inputs import Inputs
from .labels import Attributes, Labels
from .loaders import Stream
from .names import Names
from .reading import labels_of
from .table import Table

FORMS: dict[str, type[Form]] = {
    form.kind: form for form in (Numbers, Images, Labels, Attributes, Table)
}
_PER_ROW = Numbers(())


class Schema(NamedTuple):
    """The forms of x and of y, which is None for a model that ignores y."""

    x: Form
    y: Form | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the user's tensors are the model's own, with nothing to encode."""
        return self.x.is_plain and (self.y is None or self.y.is_plain)

    def open(
        self,
        x: Any,
        y: Any = None,
        mask: Any = None,
        size_factor: Any = None,
        *,
        names: Mapping[str, str] | None = None,
        one_y_for_all: bool = False,
        batch_size: int = 128,
    ) -> Inputs | Stream:
        """A call's arguments, whose shapes and values are checked as their rows are read.

        Args:
            names: what errors call the arguments, where that is not as in `Data`.
            one_y_for_all: whether a single y may stand for every row.
            batch_size: for an IterableDataset.
        """
        called = {role: role for role in Data._fields} | dict(names or {})
        given = (x, y, mask, size_factor)
        if isinstance(x, IterableDataset):
            x = DataLoader(x, batch_size)
        if isinstance(x, DataLoader):
            if mask is not None or size_factor is not None or not (y is None or one_y_for_all):
                raise ValueError(
                    "with a DataLoader, y, mask and size_factor must come in its batches"
                )
            if y is not None and self.y is not None and self.y.one_row(called["y"], y) is None:
                raise ValueError(
                    f"with a DataLoader, {called['y']} must be one for all rows or None"
                )
            return Stream(called["x"], x, self._opener(called, y))
        if isinstance(x, Dataset):
            x, *own = dataset_columns(called["x"], x)
            given = x, *(b if a is None else a for a, b in zip(given[1:], own, strict=True))
        return self._inputs(called, one_y_for_all, *given)

    def open_whole(self, name: str, given: Any, batch_size: int = 128) -> Inputs | Stream:
        """From one argument: whatever x may be, or x, y, mask and size_factor together."""
        names = {role: f"{name}'s {role}" for role in Data._fields} | {"x": name}
        # A dict may also hold the columns of x.
        is_x = self._is_list_of_rows(given) or (type(given) is dict and "x" not in given)
        parts = (given,) if is_x else unpack(name, given)
        return self.open(*parts, names=names, batch_size=batch_size)

    def open_conditions(
        self,
        rows: int | None,
        c: Any,
        size_factor: Any = None,
        name: str = "c",
        beside: Inputs | None = None,
    ) -> Inputs:
        """What goes with rows that are yet to be made, so x has no columns.

        Args:
            rows: their number, or None for one for each of `c`.
            beside: inputs whose index the conditions must follow.
        """
        one_for_all = rows is not None
        if isinstance(c, DataLoader | Dataset):
            c = labels_of(c, None)
        if rows is None:
            if self.y is None or self.y.one_row(name, c) is not None:
                raise ValueError(f"{name} is one condition, so n must say how many rows to draw")
            rows = container(name, c).shape[0]
        index = None if beside is None else beside.labels
        nothing = np.empty((rows, 0), np.float32) if index is None else index.to_frame().iloc[:, :0]
        called = {"x": "x" if beside else "the result", "y": name, "size_factor": "size_factor"}
        schema = Schema(Numbers((0,)), self.y)
        return schema._inputs(called, one_for_all, nothing, c, None, size_factor)

    def open_batch(
        self, x: Any, y: Any = None, mask: Any = None, size_factor: Any = None
    ) -> Inputs:
        """As `open`, for rows that are to be read all at once."""
        inputs = self.open(x, y, mask, size_factor)
        if isinstance(inputs, Stream):
            raise TypeError("x must be one batch, not a DataLoader or an IterableDataset")
        return inputs

    def named(self, names: Mapping[str, Names | None]) -> "Schema":
        """With the column names of `Inputs.names`, where it has none yet."""
        return Schema(self.x.named(names.get("x")), self.y and self.y.named(names.get("y")))

    def describe(self) -> dict[str, Any]:
        return {
            role: {"kind": form.kind, **form.describe()}
            for role, form in self._asdict().items()
            if form is not None
        }

    @staticmethod
    def from_description(description: Mapping[str, Any]) -> "Schema":
        forms = {r: FORMS[each["kind"]].from_description(each) for r, each in description.items()}
        return Schema(**forms)

    def _field_of_y(self, name: str, y: Any, x: Field, one_for_all: bool) -> Field:
        assert self.y is not None
        one = self.y.one_row(name, y) if one_for_all else None
        field = Field.of(name, y if one is None else one, self.y)
        return field.repeated(x.rows) if one_for_all and field.rows == 1 else field

    def _opener(self, called: dict[str, str], one_y: Any) -> Callable[..., Inputs]:
        """For a loader's batches, whose columns must match the first one's."""
        schema = self

        def opened(x: Any, y: Any, mask: Any, size_factor: Any) -> Inputs:
            nonlocal schema
            y = y if one_y is None else one_y
            inputs = schema._inputs(called, one_y is not None, x, y, mask, size_factor)
            schema = self.named(inputs.names()) if schema is self else schema
            return inputs

        return opened

    def _inputs(
        self, called: dict[str, str], one_y: bool, x: Any, y: Any, mask: Any, size_factor: Any
    ) -> Inputs:
        fields = {"x": Field.of(called["x"], x, self.x)}
        if self.y is not None:
            fields["y"] = self._field_of_y(called["y"], y, fields["x"], one_y)
        if mask is not None:
            fields["mask"] = Field.of_mask(called["mask"], mask, fields["x"])
        if size_factor is not None:
            fields["size_factor"] = Field.of(called["size_factor"], size_factor, _PER_ROW)
        # Frames and series follow x's index. If x has none, they must agree among themselves.
        indexed = []
        for role in list(fields)[1:]:
            fields[role] = fields[role].aligned(fields["x"])
            indexed += [fields[role]] if fields[role].labels is not None else []
        for field in indexed[1:] if fields["x"].labels is None else ():
            if field.aligned(indexed[0]).order is not None:
                raise ValueError(
                    f"{field.name} and {indexed[0].name} have different indexes, and {called['x']} "
                    "has none to say which order its rows are in"
                )
        return Inputs(fields)

    def _is_list_of_rows(self, given: Any) -> bool:
        """Whether a sequence is x itself, and not x followed by what goes with it."""
        if (
            not isinstance(given, list | tuple)
            or not given
            or isinstance(given[0], Dataset | DataLoader)
        ):
            return False
        if len(given) > len(Data._fields):
            return True
        first = given[0] if hasattr(given[0], "shape") else container("x", given[0])
        if (shape := tuple(np.shape(first))) == self.x.shape:
            return True
        is_batch_of_one = len(shape) > 1 and shape[0] == 1
        return math.prod(shape) == math.prod(self.x.shape) and not is_batch_of_one
