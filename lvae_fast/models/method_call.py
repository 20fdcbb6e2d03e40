"""A method's way through `data/`: its arguments as checked chunks, and their results joined."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data import Data, Inputs, Numbers, Schema, Stream, are_tensors
from ..data.forms import shaped
from ..data.inputs import Chunk
from ..data.results import joined, regrouped
from ..ops import checks
from ..ops.router import can_read
from .core import Autoencoder
from .modes import inference

_ELEMENTS, _GPU_ELEMENTS = 2**20, 2**24  # of the data, at a time
_LEAST_ROWS = 64  # fewer would not repay reading the weights
_MOST_ROWS_OF_OTHER_NETWORKS = 512  # whose activations may be far larger than the data
_HOST = torch.empty(0, device="cpu")


def rows_at_once(model: Autoencoder) -> int:
    elements = _GPU_ELEMENTS if model.anchor.is_cuda else _ELEMENTS
    width = max(model.data_dim, model.observation.output_width, *model.hidden)
    rows = max(elements // width, _LEAST_ROWS)
    return rows if model.has_only_mlps else min(rows, _MOST_ROWS_OF_OTHER_NETWORKS)


class MethodCall(NamedTuple):
    """The rows of one call. Tensors keep their graph, and all else runs as in `inference`.

    `source` is None where the arguments are tensors that the model takes as they are. They then
    make one chunk, which torch can trace.
    """

    model: Autoencoder
    chunks: Iterable[Chunk]
    source: Inputs | Stream | None = None
    keeps_graph: bool = True

    @staticmethod
    def on_data(
        model: Autoencoder, x: Any, y: Any, mask: Any, size_factor: Any, y_name: str = "c"
    ) -> "MethodCall":
        """For a method that reads x, and y only if it is a condition. It checks as `fit` does."""
        schema = model.conditional_schema()
        is_whole = _is_dense(x) and (
            _needs_whole_batch(model) or not _may_read_values(x) or x.numel() <= _ELEMENTS
        )
        if is_whole and schema.is_plain and are_tensors(y, mask, size_factor):
            x = checks.rows("x", checks.data("x", x), model.data_shape)
            y = None if schema.y is None else _condition_for_each_row(model, y_name, y, x.shape[0])
            data = Data(x, y, None if mask is None else checks.mask(mask, x), _per_row(size_factor))
            if _may_read_values(x):
                with _conditions_named(y_name):
                    model.check_values(*data)
            return MethodCall(model, [Chunk(data, 0)])
        source = schema.open(x, y, mask, size_factor, names={"y": y_name}, one_y_for_all=True)
        return _in_chunks(
            model, source, lambda data: model.check_values(*data), _is_dense(x), is_whole
        )

    @staticmethod
    def on_latents(model: Autoencoder, z: Any, c: Any, size_factor: Any) -> "MethodCall":
        """z takes the place of x."""
        schema = model.conditional_schema()
        is_whole = _is_dense(z) and (_needs_whole_batch(model) or _decodes_in_little_memory(model))
        if is_whole and (schema.y is None or schema.y.is_plain) and are_tensors(c, size_factor):
            rows = z.shape[0] if z.ndim else 0
            c = None if schema.y is None else _condition_for_each_row(model, "c", c, rows)
            return _in_one_chunk(model, Data(z, c, None, _per_row(size_factor)))
        source = Schema(Numbers((model.latent_dim,)), schema.y).open(
            z, c, None, size_factor, names={"x": "z", "y": "c"}, one_y_for_all=True
        )
        return _in_chunks(
            model, source, functools.partial(_check_conditions, model), _is_dense(z), is_whole
        )

    @staticmethod
    def on_conditions(model: Autoencoder, n: int | None, c: Any, size_factor: Any) -> "MethodCall":
        """For `n` rows, or one for each of `c`. A chunk's x has no columns."""
        schema = model.conditional_schema()
        is_plain = schema.y is None or (
            schema.y.is_plain and (n is not None or _has_rows(model, c))
        )
        if is_plain and _decodes_in_little_memory(model) and are_tensors(c, size_factor):
            c = None if schema.y is None else _condition_for_each_row(model, "c", c, n)
            no_columns = _HOST.new_empty(c.shape[0] if n is None else n, 0)
            return _in_one_chunk(model, Data(no_columns, c, None, _per_row(size_factor)))
        source = schema.open_conditions(n, c, size_factor)
        return _in_chunks(model, source, functools.partial(_check_conditions, model), False, False)

    def only_chunk(self) -> Chunk:
        """Of a call with no `source`."""
        (chunk,) = self.chunks
        return chunk

    def other_conditions(self, name: str, c: Any) -> Callable[[Chunk], Tensor]:
        """A second condition for each row, or one for all. Returns the way to a chunk's own."""
        model, source = self.model, self.source
        if source is None and are_tensors(c):
            rows = self.only_chunk().data.x.shape[0]
            whole = _condition_for_each_row(model, name, c, rows)
            if _may_read_values(whole):
                with _conditions_named(name):
                    model.check_labels(whole)
            return lambda chunk: whole
        if isinstance(source, Stream):
            inputs = model.schema.open_conditions(1, c, name=name)
        else:
            rows = self.only_chunk().data.x.shape[0] if source is None else source.rows
            inputs = model.schema.open_conditions(rows, c, name=name, beside=source)
        chunks = inputs.chunks(max(inputs.rows, 1), functools.partial(_check_conditions, model))
        found: Any = next(chunks, Chunk(inputs.read(slice(0, 0)), 0)).data.y
        if isinstance(source, Stream):
            return lambda chunk: found.expand(len(chunk.data.x), *found.shape[1:])
        return lambda chunk: found[chunk.first_row :][: len(chunk.data.x)]

    def tensor(self, function: Callable[[Chunk], Tensor]) -> Tensor:
        """The function's results for all rows."""
        if self.source is None:
            return function(self.only_chunk())
        return self._joined(map(function, self.chunks), self.source.rows)

    def rows(
        self,
        function: Callable[[Chunk], Tensor],
        is_draw: bool = False,
        generator: torch.Generator | None = None,
    ) -> Any:
        """As `tensor`, for rows of data. They come in the form of the model's x."""
        form = self.model.schema.x
        if self.source is None:
            return form.finished(form.decode(function(self.only_chunk()), is_draw, generator), None)
        codes = regrouped(map(function, self.chunks), form.least_rows)
        parts = (form.decode(each, is_draw, generator) for each in codes)
        return form.finished(self._joined(parts, self.source.rows), self.source.labels)

    def _joined(self, results: Iterator[Any], rows: int | None) -> Any:
        """The results are computed only now, as they are joined."""
        return (_join if self.keeps_graph else _join_in_inference)(self.model, results, rows)


def _join(model: Autoencoder, results: Iterator[Any], rows: int | None) -> Any:
    return joined(results, rows)


_join_in_inference = inference(_join)


def _in_chunks(
    model: Autoencoder,
    source: Inputs | Stream,
    check: Callable[[Data], None],
    keeps_graph: bool,
    is_whole: bool,
) -> MethodCall:
    def chunks() -> Iterator[Chunk]:
        is_empty = True
        for chunk in source.chunks(source.rows if is_whole else rows_at_once(model), check):
            is_empty = False
            yield chunk
        if is_empty and isinstance(source, Stream):
            raise ValueError(f"{source.name} has no rows")
        if is_empty and isinstance(source, Inputs):  # the result still has a shape and a form
            yield Chunk(source.read(slice(0, 0)), 0)

    return MethodCall(model, chunks(), source, keeps_graph)


def _in_one_chunk(model: Autoencoder, data: Data) -> MethodCall:
    # Classes are checked as the networks take them, and reading a GPU's values would mean a wait.
    if (data.size_factor is not None or model.condition.has_statistics) and all(
        map(can_read, data.columns())
    ):
        _check_conditions(model, data)
    return MethodCall(model, [Chunk(data, 0)])


def _check_conditions(model: Autoencoder, data: Data) -> None:
    """Of all but x."""
    if data.y is not None:
        model.check_labels(data.y)
    if data.size_factor is not None:
        model.check_size_factors(data.size_factor)


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided


def _needs_whole_batch(model: Autoencoder) -> bool:
    """Whether a tensor must go through at once: for its gradient, or for batch statistics."""
    return torch.is_grad_enabled() or model.training


def _decodes_in_little_memory(model: Autoencoder) -> bool:
    """Whether decoding any number of rows takes little more memory than its result."""
    form = model.schema.x
    is_mlp = "decoder" not in model.user_networks and not model.convolutions
    return form.is_plain and form.result_type is None and is_mlp


def _may_read_values(x: Tensor) -> bool:
    """Whether Python may read the values, even if it has to wait for a GPU."""
    if not x.is_cuda:
        return can_read(x)
    return can_read(_HOST) and type(x) is Tensor and not torch.cuda.is_current_stream_capturing()


def _per_row(size_factor: Any) -> Tensor | None:
    if size_factor is None:
        return None
    return shaped("size_factor", checks.data("size_factor", size_factor), ())


def _has_rows(model: Autoencoder, c: Any) -> bool:
    shape = model.condition.shape
    return isinstance(c, Tensor) and c.ndim > 0 and (c.shape != shape or shape == (1,))


def _condition_for_each_row(model: Autoencoder, name: str, c: Any, rows: int | None) -> Any:
    """A tensor or a number as a condition for each row: a single one stands for them all."""
    if isinstance(c, int):
        c = torch.tensor(c, device="cpu")
    c = checks.data(name, c)
    c = shaped(name, c if _has_rows(model, c) else c[None], model.condition.shape)
    if rows is None or c.shape[0] == rows:
        return c
    if c.shape[0] != 1:
        raise ValueError(
            f"{name} must have one condition for each of the {rows} rows, not {len(c)}"
        )
    return c.expand(rows, *c.shape[1:])


@contextlib.contextmanager
def _conditions_named(name: str) -> Iterator[None]:
    try:
        yield
    except checks.BadValue as error:
        raise error.reworded(name=name if error.name == "c" else error.name) from None
