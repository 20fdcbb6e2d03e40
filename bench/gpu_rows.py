"""The ops' and layers' rows on a GPU: the time of an eager call, and the GPU's own time.

A row has one process for us and PyTorch, and one for JAX. The GPU's own time comes from replaying
several calls as a CUDA graph, or in JAX as a `lax.scan`, which leaves the host out.
"""

import functools
import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import plain_models
import torch
import work
from processes import Failure
from ratios import JAX, OURS
from recipes import GUIDED, SMALL, Recipe
from timing import Burst, Timed, captured
from trainers import FLOAT32, TF32, at_precision, jax_precision

HUGE = (65536, 1024)
CALL, GPU = "call", "GPU"
EAGER, COMPILED = "eager", "compiled"
Times = dict[tuple[str, str, str], float]  # seconds, by precision, measure and contender


class Row(NamedTuple):
    name: str
    op: str  # a function of work.py and of jax_ops.py, or "loop"
    arguments: tuple[Any, ...]
    target: str
    options: dict[str, Any] = {}  # noqa: RUF012
    traffic: int = 0  # the bytes that an elementwise op must move

    @property
    def precisions(self) -> tuple[str, ...]:
        """TF32 changes only products, which elementwise ops lack."""
        return (FLOAT32,) if self.traffic else (FLOAT32, TF32)

    @property
    def is_huge(self) -> bool:
        return self.traffic > 2**28

    @property
    def repeats(self) -> int:
        """Calls in one graph: enough that its own launch counts for little."""
        return 1 if self.is_huge else 16


def _latent(shape: tuple[int, int], target: str, note: str = "", **options: Any) -> Row:
    traffic = 8 * math.prod(shape) * options.get("dtype", torch.float32).itemsize
    name = f"reparameterize_kl {shape[0]}x{shape[1]} {note}".strip()
    return Row(name, "reparameterize_kl", (shape,), target, options, traffic)


def _likelihood(likelihood: str, shape: tuple[int, int], target: str) -> Row:
    name, traffic = f"{likelihood} {shape[0]}x{shape[1]}", 20 * math.prod(shape)
    return Row(name, "reconstruction_loss", (likelihood, shape), target, traffic=traffic)


_AT_THE_LIMIT = "2,800 GB/s, and 1.35x compiled"
ROWS = [
    _latent(HUGE, _AT_THE_LIMIT),
    _latent(HUGE, _AT_THE_LIMIT, "with a pitch", strided=True),
    _latent(HUGE, "1.3x compiled", "bfloat16", dtype=torch.bfloat16),
    *(_latent(shape, "1.3x compiled") for shape in [(128, 32), (512, 128), (4096, 256)]),
    _likelihood("bernoulli", HUGE, _AT_THE_LIMIT),
    _likelihood("bernoulli", (128, 784), ""),
    _likelihood("gaussian", HUGE, _AT_THE_LIMIT),
    *(_likelihood("negative_binomial", shape, "2x compiled") for shape in [HUGE, (128, 2000)]),
    _likelihood("poisson", HUGE, "1.1x compiled"),
    Row("Guidance 128x16, 3 attributes", "guidance", (128, 16, 3), "2.5x compiled"),
    Row("Guidance 128x64, 40 attributes", "guidance", (128, 64, 40), "1.2x compiled"),
    Row("Guidance 4096x64, 40 attributes", "guidance", (4096, 64, 40), "1.2x compiled"),
    Row("head_logits 128x16, 10 of 256", "head_logits", (128, 16, 10, [256]), "1.5x eager"),
    Row("head_logits 4096x64, 40 of 64", "head_logits", (4096, 64, 40, [64]), "1x eager"),
    Row("MLP 128x4-128-128-4", "mlp", (128, [4, 128, 128, 4]), "1.5x eager"),
    Row("MLP 128x784-400-400-40", "mlp", (128, [784, 400, 400, 40]), "1.5x eager"),
    Row("MLP 4096x100-300-300-20", "mlp", (4096, [100, 300, 300, 20]), "1x eager"),
    Row("own loop, CVAE 2-128-128", "loop", (SMALL,), "2.5x eager"),
    Row("own loop, GuidedVAE 64-128-128", "loop", (GUIDED,), "2.5x eager"),
]


def _loop_step(contender: str, recipe: Recipe, device: torch.device) -> Callable[[], None]:
    """Forward, backward and fused Adam on a batch that is ready."""
    model = (recipe.ours() if contender == OURS else plain_models.Model(recipe)).to(device)
    loss: Any = (lambda *batch: model(*batch).loss) if contender == OURS else model
    loss = torch.compile(loss, dynamic=False) if contender == COMPILED else loss
    return functools.partial(plain_models.adam_step(model, loss), *recipe.rows(1, device))


def _torch_call(row: Row, contender: str, device: torch.device) -> Callable[[], Any]:
    if row.op == "loop":
        return _loop_step(contender, *row.arguments, device)
    made = getattr(work, row.op)(contender, *row.arguments, device=device, **row.options)
    return made.as_run_by(contender).with_backward()


def _median(timed: Timed, device: torch.device, rounds: int) -> float:
    burst = Burst(timed, device)
    return statistics.median(burst.seconds() for _ in range(rounds))


def prepare_torch(row: Row, device: torch.device, rounds: int) -> Callable[[], Times]:
    """Every row's process waits on the one GPU, so each holds only its inputs until its turn."""
    torch.manual_seed(0)
    calls = {}
    for precision in row.precisions:
        for contender in (OURS, EAGER, COMPILED):
            with at_precision(precision):
                calls[precision, contender] = _torch_call(row, contender, device)
                calls[precision, contender]()
    torch.cuda.empty_cache()

    def gpu_seconds(call: Callable[[], Any]) -> float:
        def calls_in_a_row() -> None:
            for _ in range(row.repeats):
                call()

        return _median(Timed(captured(calls_in_a_row, device), row.repeats), device, rounds)

    def measure() -> Times:
        times = {}
        for (precision, contender), call in calls.items():
            with at_precision(precision):
                times[precision, CALL, contender] = _median(Timed(call), device, rounds)
                if row.op != "loop":  # training.py times captured steps
                    times[precision, GPU, contender] = gpu_seconds(call)
        calls.clear()
        torch.cuda.empty_cache()
        return times

    return measure


def prepare_jax(row: Row, device: torch.device, rounds: int) -> Callable[[], Times]:
    import jax_ops

    timed = {}
    for precision in row.precisions:
        made = getattr(jax_ops, row.op)(*row.arguments, **row.options)
        with jax_precision(precision):
            timed[precision, CALL, JAX] = jax_ops.eager_calls(made)
            timed[precision, GPU, JAX] = jax_ops.scanned_calls(made, row.repeats)
    # JAX waits for its own device, so torch stays off the GPU.
    return lambda: {key: _median(each, torch.device("cpu"), rounds) for key, each in timed.items()}


def table(results: list[tuple[Row, list[Times | Failure]]]) -> str:
    """Microseconds. A peer has its time over ours in brackets."""
    peers = (EAGER, COMPILED, JAX)
    lines = [
        f"| work | precision | time of | ours | GB/s | {' | '.join(peers)} | target |",
        "| --- | --- | --- | --: | --: | --: | --: | --: | --- |",
    ]
    for row, outcomes in results:
        times = {key: t for each in outcomes if isinstance(each, dict) for key, t in each.items()}
        absent = "failed" if any(isinstance(each, Failure) for each in outcomes) else ""
        for precision in row.precisions:
            for measure in (CALL,) if row.op == "loop" else (GPU, CALL):
                ours = times.get((precision, measure, OURS))
                cells = [f"{1e6 * ours:,.1f}" if ours else absent]
                cells.append(f"{row.traffic / ours / 1e9:,.0f}" if ours and row.traffic else "")
                for peer in peers:
                    time = times.get((precision, measure, peer))
                    ratio = f" ({time / ours:.2f}x)" if time and ours else ""
                    cells.append(f"{1e6 * time:,.1f}{ratio}" if time else absent)
                lines.append(
                    f"| {' | '.join([row.name, precision, measure, *cells, row.target])} |"
                )
    return "\n".join(lines)
