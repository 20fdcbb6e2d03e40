"""Times a few ops and small models beside plain PyTorch, both ways, with both sides compiled.

python bench/compiled.py, or with patterns such as 'model*' to choose rows.
"""

import fnmatch
import statistics
import sys
from collections.abc import Callable
from functools import partial

import plain_models
import torch
import work
from ratios import OURS
from recipes import GUIDED, SMALL, Recipe
from timing import Burst, Timed

import lvae_fast as lv

CPU = torch.device("cpu")
ROUNDS = 9
PEER = "batched looped"  # for the ops that have several plain forms


def model(contender: str, recipe: Recipe) -> work.Work:
    x, y = recipe.rows(1, CPU)
    if contender != OURS:
        plain = plain_models.Model(recipe)
        return work.Work(lambda: plain(x, y), list(plain.parameters()))
    ours = recipe.ours()
    ours.set_statistics(x, y)
    return work.Work(lambda: ours(x, y).loss, list(ours.parameters()))


def loss(likelihood: str, *shape: int) -> Callable[[str], work.Work]:
    return partial(work.reconstruction_loss, likelihood=likelihood, shape=shape)


ROWS: dict[str, Callable[[str], work.Work]] = {
    "squared_error 128x64": loss("squared_error", 128, 64),
    "gaussian 128x784": loss("gaussian", 128, 784),
    "bernoulli 128x64": loss("bernoulli", 128, 64),
    "bernoulli 128x784": loss("bernoulli", 128, 784),
    "categorical 128x(3+7)": partial(work.categorical_loss, rows=128, classes=[3, 7]),
    "reparameterize_kl 128x16": partial(work.reparameterize_kl, shape=(128, 16)),
    "MLP 64x16-64-16": partial(work.mlp, rows=64, widths=[16, 64, 16]),
    "model CVAE 2-128-128": partial(model, recipe=SMALL),
    "model GuidedVAE 64-128-128": partial(model, recipe=GUIDED),
}


def main(patterns: list[str]) -> None:
    print(
        f"| µs, {lv.build_info()['cpu_isa']} | ours | PyTorch | ratio |\n| --- | --: | --: | --: |"
    )
    for name, make in ROWS.items():
        if not any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            continue
        torch.compiler.reset()
        jobs = [make(who).as_run_by("compiled") for who in (OURS, PEER)]
        bursts = [Burst(Timed(job.with_backward()), CPU) for job in jobs]
        turns = [[1e6 * burst.seconds() for burst in bursts] for _ in range(ROUNDS)]
        ours, theirs = map(statistics.median, zip(*turns, strict=True))
        print(f"| {name} | {ours:,.0f} | {theirs:,.0f} | {theirs / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["*"])
