"""A recorded training step, which the CPU's or the GPU's back end plans once and then repeats."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import graphs, native
from .adam import Update, adam_launch
from .native import allows_tf32
from .op import Launch

# Steps in one CUDA graph. Launches overlap within a graph, but not from one graph to the next.
_STEPS_IN_GRAPH = 16
# A step of so few launches keeps a GPU busy without a graph, which would take time to capture.
_FEW_LAUNCHES = 4


class Unrecordable(Exception):
    """The step cannot become a program. The message says why."""


class Link(NamedTuple):
    """A contiguous table with one row for each step, and the tensor that stands for that row."""

    table: Tensor
    slot: Tensor


@contextlib.contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    matmul, wanted = torch.backends.cuda.matmul, "tf32" if allowed else "ieee"
    before = matmul.fp32_precision
    with contextlib.ExitStack() as stack:
        if allowed != allows_tf32():
            matmul.fp32_precision = wanted
            stack.callback(setattr, matmul, "fp32_precision", before)
        yield


class Program:
    """The launches and then Adam, for each row of the tables.

    Args:
        like: a tensor of the step's device and dtype.
        schedule: the tensor that Adam reads its rates from; see `ops.adam.adam`.
        inputs: before each step, the next row of each table becomes its slot's value.
        outputs: after each step, each slot's value goes to the next row of its table.
        state: what else the step writes that outlives it. On a GPU, any other tensor of the
            launches, a slot too, may never be written.
        shared_gradients: a buffer, and the function that sums it over several processes. That is
            called in each step, after the launches and before the update.
        reduced_precision: lets products use TF32 on a GPU, whatever torch's own setting is.

    Raises:
        Unrecordable: the back end cannot run this step.
    """

    def __init__(
        self,
        like: Tensor,
        launches: Sequence[Launch],
        updates: Sequence[Update],
        schedule: Tensor,
        *,
        inputs: Sequence[Link] = (),
        outputs: Sequence[Link] = (),
        state: Sequence[Tensor] = (),
        shared_gradients: tuple[Tensor, Callable[[], None]] | None = None,
        reduced_precision: bool = False,
    ) -> None:
        launches = [*launches, adam_launch(updates, schedule)]
        self._like, self._allow_tf32 = like.detach(), reduced_precision or allows_tf32()
        shared, all_reduce = shared_gradients or (None, None)
        self._all_reduce: Callable[[], None] | None = all_reduce
        self._kept = launches, inputs, outputs, state, shared  # the back end holds only addresses

        def compiled(kernels: Any, place: Any) -> Any:
            step = kernels.Step()
            for launch in launches:
                launch(kernels, step)
            try:
                return kernels.Program(
                    place, step, inputs, outputs, state, shared, self._allow_tf32
                )
            except kernels.Unsupported as error:
                raise Unrecordable(str(error)) from None

        self._native = native.call(like, compiled)
        self._products = [[*map(torch.from_dlpack, each)] for each in self._native.products()]
        many = len(self.describe()) > _FEW_LAUNCHES or bool(self._products)
        # Not every library for several processes can be captured.
        self._uses_graphs, self._has_run = many and native.is_gpu(like) and shared is None, False
        self._graphs: dict[tuple[bool, int], Callable[[], None]] = {}

    def run(self, steps: int) -> None:
        """Runs the steps of the tables' first rows. On a GPU it does not wait for them."""
        if not 0 < steps <= self._native.rows:
            raise ValueError(f"steps must be from 1 to {self._native.rows}, not {steps}")
        if self._uses_graphs and steps == 1 and self._has_run:
            return self._graph(begin=True, steps=1)()
        graphed = steps // _STEPS_IN_GRAPH if self._uses_graphs else 0
        self._launch(begin=True, steps=steps - graphed * _STEPS_IN_GRAPH)
        for _ in range(graphed):
            self._graph(begin=False, steps=_STEPS_IN_GRAPH)()
        self._has_run = True

    def describe(self) -> list[list[str]]:
        """The names of the jobs in each launch of a step."""
        return self._native.describe()

    def _launch(self, begin: bool, steps: int) -> None:
        def launch(kernels: Any, place: Any) -> None:
            if begin:
                self._native.begin(place)
            self._native.run(place, steps, self._multiply, self._all_reduce)

        native.call(self._like, launch)

    def _graph(self, begin: bool, steps: int) -> Callable[[], None]:
        if (begin, steps) not in self._graphs:
            rehearse = self._rehearse if self._products else None
            self._graphs[begin, steps] = graphs.capture(
                lambda: self._launch(begin, steps), self._like.device, rehearse
            )
        return self._graphs[begin, steps]

    def _rehearse(self) -> None:
        """Sets cuBLAS up. The products write only to the program's own working memory."""
        for product in range(len(self._products)):
            self._multiply(product)

    def _multiply(self, product: int) -> None:
        left, right, out = self._products[product]
        with _tf32(self._allow_tf32), torch.autocast(out.device.type, enabled=False):
            torch.mm(left, right, out=out)
