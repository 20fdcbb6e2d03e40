"""Times a training step: `fit` against JAX and compiled PyTorch, and users' own loops and networks.

Each contender of each row is a process. All compile side by side, and then each is timed alone.
"""

import argparse
import fnmatch
import functools
import os
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
import trainers
from processes import Failure, measure_alone
from ratios import OURS
from recipes import COUNTS, GUIDED, LARGE, SMALL, Recipe
from trainers import FLOAT32, TF32, Result, Task, Trainer

SMALL_MODELS = {"small": SMALL, "guided3": GUIDED, "guided10": GUIDED._replace(labels=10)}
SMALL_MODELS |= {
    f"{name}-gaussian": recipe._replace(likelihood="gaussian")
    for name, recipe in SMALL_MODELS.items()
}
MODELS = SMALL_MODELS | {
    "large": LARGE,
    "large-4096": LARGE._replace(batch=4096),
    "counts": COUNTS,
    "odd-32": Recipe("VAE", 37, 97, 5, "gaussian", batch=32),
    "odd-500": Recipe("CVAE", 501, 277, 19, "bernoulli", 7, batch=500),
    "odd-1024": Recipe("GuidedVAE", 91, 173, 11, "bernoulli", 5, batch=1024),
}


class Row(NamedTuple):
    name: str  # for the command line
    work: str
    recipe: Recipe
    contenders: dict[str, Trainer]  # ours first


FIT = {OURS: trainers.fit, "PyTorch": trainers.compiled_pytorch, "JAX": trainers.scanned_jax}
FIT_ROWS = [Row(f"fit/{name}", r.label(), r, FIT) for name, r in MODELS.items()]
MAIN_FITS = ["fit/small", "fit/guided3", "fit/guided10", "fit/large", "fit/counts"]
STEP = {OURS: trainers.train_step, "eager": trainers.eager_pytorch}
OWN_ROWS = [
    *(Row(f"step/{name}", f"TrainStep {r.label()}", r, STEP) for name, r in SMALL_MODELS.items()),
    Row(
        "conv",
        "fit GuidedVAE 28x28 with convolutional networks, batch 128, against fast=False",
        Recipe("GuidedVAE", 28 * 28, 32, 16, "bernoulli", 3),
        {OURS: trainers.convolutional_fit, "eager": trainers.eager_convolutional_fit},
    ),
]
# By row's name and contender, the result at each precision.
Results = dict[tuple[str, str], dict[str, Result] | Failure]


def task_for(row: Row, device: torch.device, rounds: int) -> Task:
    """A GPU's epochs are long, so that what a contender does once in each counts for little."""
    if device.type == "cuda" and row in FIT_ROWS:
        steps = 256 if row.recipe.batch <= 1024 else 64
        return Task(row.recipe, device, (FLOAT32, TF32), rounds, steps)
    return Task(row.recipe, device, (FLOAT32,), rounds, max(8192 // row.recipe.batch, 4))


def table_line(work: str, precision: str, found: Sequence[Result | Failure | None]) -> str:
    """`found` starts with ours, and has None for a contender that was skipped."""
    ours, *peers = found
    cells = [
        f"{1e6 * r.step:,.1f}" if isinstance(r, Result) else "failed" if r else "" for r in found
    ]
    ratio = setup = path = ""
    if isinstance(ours, Result):
        # Without every peer's time, the fastest is not known.
        if all(isinstance(peer, Result) for peer in peers):
            ratio = f"{min(peer.step for peer in peers) / ours.step:.2f}x"
        setup, path = "" if ours.setup is None else f"{1e3 * ours.setup:.1f}", ours.path
    return f"| {' | '.join([work, precision, *cells, ratio, setup, path])} |"


def table(rows: Sequence[Row], tasks: dict[str, Task], results: Results) -> str:
    names = list(rows[0].contenders)
    lines = [
        f"| work | precision | {' | '.join(names)} | fastest peer over ours | set-up, ms | path |",
        f"| --- | --- |{' --: |' * (len(names) + 2)} --- |",
    ]
    for row in rows:
        for precision in tasks[row.name].precisions:
            found = [results.get((row.name, name)) for name in names]
            found = [r[precision] if isinstance(r, dict) else r for r in found]
            lines.append(table_line(row.work, precision, found))
    return "\n".join(lines)


def parse_options() -> argparse.Namespace:
    names = [row.name for row in FIT_ROWS + OWN_ROWS]
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"rows: {' '.join(names)}")
    add = parser.add_argument
    add("rows", nargs="*", help="patterns such as fit/small or 'step/*'; all rows by default")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--no-peers", action="store_true", help="time lvae_fast alone")
    add("--rounds", type=int, default=3, help="timings of which the median is taken")
    add("--jobs", type=int, default=os.cpu_count(), help="processes that compile at a time")
    add("--timeout", type=float, default=240, help="seconds for a process to compile")
    options = parser.parse_args()
    if min(options.rounds, options.jobs) < 1:
        parser.error("--rounds and --jobs must be at least 1")
    for pattern in options.rows:
        if not fnmatch.filter(names, pattern):
            parser.error(f"no row matches {pattern}; the rows are {' '.join(names)}")
    options.rows = {name for p in options.rows or ["*"] for name in fnmatch.filter(names, p)}
    return options


def set_environment(device: torch.device) -> None:
    """For the processes to come, which share the GPU's memory and the machine's cores."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    # JAX then fails if it lacks the GPU, where it would otherwise fall back to the CPU.
    os.environ["JAX_PLATFORMS"] = "cuda,cpu" if device.type == "cuda" else "cpu"
    if device.type == "cuda":
        os.environ["OMP_NUM_THREADS"] = "1"


def main() -> int:
    options, start = parse_options(), time.monotonic()
    device = torch.device(options.device)
    set_environment(device)
    groups = [[row for row in rows if row.name in options.rows] for rows in (FIT_ROWS, OWN_ROWS)]
    tasks = {row.name: task_for(row, device, options.rounds) for rows in groups for row in rows}
    work = {
        (row.name, name): functools.partial(trainers.prepare, trainer, tasks[row.name])
        for rows in groups
        for row in rows
        for name, trainer in row.contenders.items()
        if name == OURS or not options.no_peers
    }
    print(f"Preparing {len(work)} processes on {device}, torch {torch.__version__}", flush=True)
    results: Results = {}
    outcomes = measure_alone(list(work.values()), options.jobs, options.timeout)
    for key, outcome in zip(work, outcomes, strict=True):
        results[key] = outcome
        if isinstance(outcome, Failure):
            text = f"failed: {outcome.reason}"
        else:
            text = ", ".join(f"{p} {1e6 * result.step:.1f}" for p, result in outcome.items())
        print(f"{time.monotonic() - start:4.0f} s", *key, text, flush=True)
    for rows in filter(None, groups):
        print("\nMicroseconds per step", table(rows, tasks, results), sep="\n\n", flush=True)
    return int(any(isinstance(outcome, Failure) for outcome in results.values()))


if __name__ == "__main__":
    sys.exit(main())
