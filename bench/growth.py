"""How the time and the memory of each public call grow at ten times the rows, columns or classes.

python bench/growth.py, or with patterns such as 'frame/*' to choose rows.
"""

import fnmatch
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas
import torch
from memory import peak_of
from scipy import sparse

import lvae_fast as lv

BATCH = 100  # of TrainStep
IMPUTED_SHARE = 20  # one row in so many is imputed, because each takes 256 samples


class Size(NamedTuple):
    rows: int
    columns: int
    classes: int  # of y and of each categorical column; for a GuidedVAE, its attributes


def signal(size: Size, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Correlated standard scores, and each row's class."""
    labels = random.integers(size.classes, size=size.rows)
    factors = random.normal(size=(size.rows, 3)) + random.normal(size=(size.classes, 3))[labels]
    scores = factors @ random.normal(size=(3, size.columns)) / 3
    return scores + random.normal(size=scores.shape) / 2, labels


def array(size: Size, random: np.random.Generator) -> tuple[Any, Any]:
    return signal(size, random)


def frame(size: Size, random: np.random.Generator) -> tuple[Any, Any]:
    """Half prices and half strings, with 3% of the cells missing."""
    scores, labels = signal(size, random)
    names = np.array([f"kind {k}" for k in range(size.classes)], object)
    ranks = scores.argsort(0).argsort(0) * size.classes // size.rows
    columns = {
        f"column {i}": names[ranks[:, i]] if i % 2 else np.exp(scores[:, i]).round(2)
        for i in range(size.columns)
    }
    return pandas.DataFrame(columns).mask(random.random(scores.shape) < 0.03), names[labels]


def counts(size: Size, random: np.random.Generator) -> tuple[Any, Any]:
    scores, labels = signal(size, random)
    return sparse.csr_array(random.poisson(np.exp(scores - 2.5)).astype(np.int32)), labels


def attributes(size: Size, random: np.random.Generator) -> tuple[Any, Any]:
    y = random.random((size.rows, size.classes)) < 0.4
    effects = y @ random.normal(size=(size.classes, size.columns)) / size.classes**0.5
    return signal(size, random)[0] + effects, y


DATA: dict[str, tuple[Callable[..., tuple[Any, Any]], Size]] = {
    "array": (array, Size(17_000, 23, 7)),
    "frame": (frame, Size(9_000, 14, 6)),
    "sparse": (counts, Size(2_300, 900, 9)),
    "guided": (attributes, Size(5_000, 60, 4)),
}


def calls_on(data: str, x: Any, y: Any) -> dict[str, Callable[[], Any]]:
    kind = lv.GuidedVAE if data == "guided" else lv.CVAE
    model, rows = kind.for_data(x, y), x.shape[0]
    lv.fit(model, x, y, epochs=1, progress=False)
    step, few = lv.TrainStep(model), rows // IMPUTED_SHARE
    batches = [
        (x[first : first + BATCH], y[first : first + BATCH]) for first in range(0, few, BATCH)
    ]
    calls = {
        "for_data": lambda: kind.for_data(x, y),
        "fit": lambda: lv.fit(model, x, y, epochs=1, progress=False),
        "evaluate": lambda: lv.evaluate(model, x, y),
    }
    if data == "guided":
        return calls | {"residual": lambda: model.residual(x), "edit": lambda: model.edit(x, 0, 1)}
    mask = np.random.default_rng(0).random((few, x.shape[1])) > 0.1
    return calls | {
        "encode": lambda: model.encode(x, y),
        "sample": lambda: model.sample(y),
        "impute": lambda: model.impute(x[:few], y[:few], mask=mask),
        "TrainStep": lambda: [step(*batch) for batch in batches],
    }


def measured(call: Callable[[], Any]) -> tuple[float, float]:
    """Its peak in megabytes, and its seconds, which for a short call are the best of three."""
    start = time.perf_counter()
    peak = peak_of(call)
    times = [time.perf_counter() - start]
    while len(times) < 3 and times[-1] < 1:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return peak, min(times)


def main(patterns: list[str]) -> None:
    print(f"| {lv.build_info()['cpu_isa']} | as given | 10x rows | 10x columns | 10x classes |")
    print("| --- | --: | --: | --: | --: |")
    for data, (make, base) in DATA.items():
        if not any(fnmatch.fnmatch(data, pattern.split("/")[0]) for pattern in patterns):
            continue
        found: dict[str, list[tuple[float, float]]] = {}
        for size in [
            base,
            *(base._replace(**{axis: 10 * n}) for axis, n in base._asdict().items()),
        ]:
            torch.manual_seed(0)
            for name, call in calls_on(data, *make(size, np.random.default_rng(0))).items():
                if any(fnmatch.fnmatch(f"{data}/{name}", pattern) for pattern in patterns):
                    if size == base:
                        call()  # imports and first touches are left out
                    found.setdefault(name, []).append(measured(call))
        for name, ((peak, seconds), *larger) in found.items():
            cells = [f"{1e3 * seconds:,.0f} ms, {peak:.0f} MB"]
            cells += [f"{later / seconds:.1f}x, {more:.0f} MB" for more, later in larger]
            print(f"| {data}: `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["*"])
