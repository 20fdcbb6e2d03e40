"""A step of `fit` in several processes, beside its cost model and plain DistributedDataParallel.

torchrun --nproc-per-node=2 bench/several_processes.py
"""

import argparse
import statistics
import time
from collections.abc import Callable

import plain_models
import torch
import torch.distributed as dist
from recipes import GUIDED, LARGE, SMALL, Recipe
from torch.nn.parallel import DistributedDataParallel

import lvae_fast as lv

RECIPES = [SMALL, GUIDED, LARGE, LARGE._replace(batch=1024)]
Timer = Callable[[], float]  # of one step, in seconds


def timer(epoch: Callable[[], object], steps: int) -> Timer:
    def seconds() -> float:
        start = time.perf_counter()
        epoch()
        return (time.perf_counter() - start) / steps

    epoch()
    return seconds


def fit_timer(recipe: Recipe, steps: int, processes: int) -> Timer:
    """The second epoch's time, so that the set-up is left out."""
    model, (x, y) = recipe.ours(), recipe.rows(steps * processes, torch.device("cpu"))

    def seconds() -> float:
        ends: list[float] = []
        options = {"epochs": 2, "batch_size": recipe.batch, "progress": False}
        lv.fit(model, x, y, callback=lambda *_: ends.append(time.perf_counter()), **options)
        return (ends[1] - ends[0]) / steps

    return seconds


def timers(recipe: Recipe, steps: int) -> dict[str, Timer]:
    """Every process has `recipe.batch` rows of each step."""
    model, (x, y) = recipe.ours(), recipe.rows(steps, torch.device("cpu"))
    model.set_statistics(x, y)
    step, batches = (
        lv.TrainStep(model),
        list(zip(x.split(recipe.batch), y.split(recipe.batch), strict=True)),
    )
    gradients = torch.zeros(sum(p.numel() for p in model.parameters()))
    plain = DistributedDataParallel(plain_models.Model(recipe))
    return {
        "alone": timer(lambda: [step(*batch) for batch in batches], steps),
        "all-reduce": timer(lambda: [dist.all_reduce(gradients) for _ in range(steps)], steps),
        "fit": fit_timer(recipe, steps, dist.get_world_size()),
        "DDP": timer(plain_models.own_loop(plain, plain, x, y, recipe.batch), steps),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    lines = [
        "| model | step alone | all-reduce | `fit` | over their sum | plain DDP | over `fit` |",
        "| --- | --: | --: | --: | --: | --: | --: |",
    ]
    for recipe in RECIPES:
        each = timers(recipe, steps=min(max(int(1e10 / recipe.flops()), 4), 200))
        times = zip(*([seconds() for seconds in each.values()] for _ in range(rounds)), strict=True)
        alone, reduce, fit, ddp = (1e6 * statistics.median(column) for column in times)
        lines.append(
            f"| {recipe.label()} | {alone:,.0f} | {reduce:,.0f} | {fit:,.0f} "
            f"| {fit / (alone + reduce):.2f}x | {ddp:,.0f} | {ddp / fit:.2f}x |"
        )
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
