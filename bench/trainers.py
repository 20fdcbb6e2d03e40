"""Each contender's way to train, for training.py.

A trainer compiles and warms up, and returns the function that takes its times.
"""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import plain_models
import torch
from recipes import Recipe
from timing import Burst, Timed, epoch_and_setup, has_graphs, wait_for
from torch import Tensor, nn

import lvae_fast as lv

FLOAT32, TF32 = "float32", "TF32"
UNROLLS = (1, 4)  # JAX's time is the best of scans with so many steps in their body


class Result(NamedTuple):
    step: float  # seconds
    setup: float | None = None  # seconds, of one call of `fit`
    path: str = ""  # how our steps ran


class Task(NamedTuple):
    recipe: Recipe
    device: torch.device
    precisions: tuple[str, ...]
    rounds: int
    steps: int  # in an epoch

    def data(self) -> tuple[Tensor, Tensor]:
        return self.recipe.rows(self.steps, self.device)


Measure = Callable[[], Result]
Trainer = Callable[[Task, str], Measure]  # for one precision


@contextlib.contextmanager
def at_precision(precision: str) -> Iterator[None]:
    """That of torch's products, and of ours."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if precision == TF32 else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def jax_precision(precision: str) -> Any:
    """A context manager, or a decorator."""
    import jax

    return jax.default_matmul_precision("tensorfloat32" if precision == TF32 else "highest")


def prepare(trainer: Trainer, task: Task) -> Callable[[], dict[str, Result]]:
    """The trainer at each of the task's precisions."""

    def at(precision: str, function: Callable[..., Any], *arguments: Any) -> Any:
        with at_precision(precision):
            return function(*arguments)

    torch.manual_seed(0)
    measures = {p: at(p, trainer, task, p) for p in task.precisions}
    return lambda: {p: at(p, measure) for p, measure in measures.items()}


def _epochs(task: Task, epoch: Callable[[], Any]) -> Measure:
    def measure() -> Result:
        burst = Burst(Timed(epoch, task.steps), task.device)
        return Result(statistics.median(burst.seconds() for _ in range(task.rounds)))

    epoch()
    wait_for(task.device)
    return measure


def _fastest(measures: list[Measure]) -> Measure:
    return lambda: min((measure() for measure in measures), key=lambda result: result.step)


def _fits(task: Task, model: nn.Module, x: Tensor, y: Tensor, **options: Any) -> Measure:
    def train(epochs: int) -> Any:
        batch = task.recipe.batch
        return lv.fit(model, x, y, epochs=epochs, batch_size=batch, progress=False, **options)

    def measure() -> Result:
        epoch, setup = epoch_and_setup(train, task.device, task.rounds)
        return Result(epoch / task.steps, setup, path)

    path = train(1).path.kind
    return measure


def fit(task: Task, precision: str) -> Measure:
    return _fits(task, task.recipe.ours().to(task.device), *task.data())


def compiled_pytorch(task: Task, precision: str) -> Measure:
    """On a GPU the compiled steps, with fused Adam, are captured whole. On the CPU the time is the
    better of those with fused Adam and with Adam compiled into the step."""
    model, graphed = plain_models.Model(task.recipe).to(task.device), has_graphs(task.device)
    x, y = task.data()
    loops = [plain_models.own_loop(model, model, x, y, task.recipe.batch, True, graphed)]
    if not graphed:
        loops.append(plain_models.compiled_steps(model, x, y, task.recipe.batch))
    return _fastest([_epochs(task, loop) for loop in loops])


def scanned_jax(task: Task, precision: str) -> Measure:
    import jax_models

    # JAX chooses its own device and waits for it, so torch stays off the GPU.
    task = task._replace(device=torch.device("cpu"))
    x, y = (t.numpy() for t in task.data())
    exactly = jax_precision(precision)
    measures = [
        _epochs(task, exactly(jax_models.trainer(task.recipe, x, y, unroll))) for unroll in UNROLLS
    ]
    return _fastest(measures)


def _own_steps(task: Task, step: Callable[..., Any], x: Tensor, y: Tensor) -> Measure:
    """A loop of one's own over batches that are ready, so that the step alone is timed."""
    batches = list(zip(x.split(task.recipe.batch), y.split(task.recipe.batch), strict=True))

    def epoch() -> None:
        for batch in batches:
            step(*batch)

    return _epochs(task, epoch)


def train_step(task: Task, precision: str) -> Measure:
    model, (x, y) = task.recipe.ours().to(task.device), task.data()
    model.set_statistics(x, y)
    step = lv.TrainStep(model)
    measure = _own_steps(task, step, x, y)
    return lambda: measure()._replace(path=step.path.kind)


def eager_pytorch(task: Task, precision: str) -> Measure:
    model = plain_models.Model(task.recipe).to(task.device)
    return _own_steps(task, plain_models.adam_step(model, model), *task.data())


class _Halves(nn.Module):
    def forward(self, h: Tensor) -> tuple[Tensor, ...]:
        return h.chunk(2, 1)


def _convolutional_fit(task: Task, precision: str, fast: bool) -> Measure:
    """For images of 28 by 28. The recipe's `hidden` is the first layer's number of channels."""
    recipe, (x, y) = task.recipe, task.data()
    few, many = recipe.hidden, 2 * recipe.hidden

    def block(kind: type[nn.Module], inputs: int, outputs: int) -> list[nn.Module]:
        return [kind(inputs, outputs, 4, 2, 1), nn.BatchNorm2d(outputs), nn.SiLU()]

    encoder = nn.Sequential(
        *block(nn.Conv2d, 1, few),
        *block(nn.Conv2d, few, many),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(many * 7 * 7, 2 * recipe.latent),
        _Halves(),
    )
    decoder = nn.Sequential(
        nn.Linear(recipe.latent, many * 7 * 7),
        nn.SiLU(),
        nn.Unflatten(1, (many, 7, 7)),
        *block(nn.ConvTranspose2d, many, few),
        nn.ConvTranspose2d(few, 1, 4, 2, 1),
    )
    options = {"likelihood": recipe.likelihood, "encoder": encoder, "decoder": decoder}
    model = lv.GuidedVAE((1, 28, 28), recipe.latent, recipe.labels, **options).to(task.device)
    return _fits(task, model, x.view(-1, 1, 28, 28), y, fast=fast)


convolutional_fit = functools.partial(_convolutional_fit, fast=True)
eager_convolutional_fit = functools.partial(_convolutional_fit, fast=False)
