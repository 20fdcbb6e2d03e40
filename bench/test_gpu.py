"""What `--device cuda` runs: ops, layers and training steps, each in processes of its own.

All the chosen rows compile side by side, and then each is timed alone. One that fails, even by
spoiling its CUDA context, fails only its own test.
"""

import functools
import os

import gpu_rows
import pytest
import trainers
import training
from processes import Failure, measure_alone
from ratios import JAX

FITS = [row for row in training.FIT_ROWS if row.name in training.MAIN_FITS]


def preparations(row, device, config):
    """The row's processes, by name."""
    rounds, without = config.getoption("--rounds"), config.getoption("--without")
    if isinstance(row, training.Row):
        task = training.task_for(row, device, rounds)
        found = {
            name: functools.partial(trainers.prepare, trainer, task)
            for name, trainer in row.contenders.items()
        }
    elif row.is_huge and device.type == "cpu":
        found = {}
    else:
        found = {"torch": functools.partial(gpu_rows.prepare_torch, row, device, rounds)}
        if row.op != "loop":
            found[JAX] = functools.partial(gpu_rows.prepare_jax, row, device, rounds)
    return {name: each for name, each in found.items() if name.lower() not in without}


@pytest.fixture(scope="module")
def outcomes(request, device, sections):
    """Each chosen row's results or failures, by its name and its processes' names."""
    chosen = [item for item in request.session.items if item.module is request.module]
    rows = [item.callspec.params["row"] for item in chosen]
    work = {
        (row.name, name): prepare
        for row in rows
        for name, prepare in preparations(row, device, request.config).items()
    }
    training.set_environment(device)
    found, seconds = {}, request.config.getoption("--patience")
    try:
        results = measure_alone(list(work.values()), os.cpu_count(), seconds)
        for key, outcome in zip(work, results, strict=True):
            found[key] = outcome
    finally:  # an interrupted run still shows the rows that it has
        ops = [(row, of_row(found, row)) for row in rows if isinstance(row, gpu_rows.Row)]
        if ops := [(row, results) for row, results in ops if results]:
            sections["microseconds, forward plus backward"] = gpu_rows.table(ops)
        if fits := [row for row in rows if isinstance(row, training.Row)]:
            tasks = {row.name: training.task_for(row, device, 1) for row in fits}
            sections["microseconds per step of fit"] = training.table(fits, tasks, found)
    return found


def of_row(outcomes, row):
    return [outcome for (name, _), outcome in outcomes.items() if name == row.name]


def assert_measured(outcomes, row):
    if not of_row(outcomes, row):
        pytest.skip("a size for GPUs")
    if reasons := [each.reason for each in of_row(outcomes, row) if isinstance(each, Failure)]:
        pytest.fail("\n\n".join(reasons), pytrace=False)


@pytest.mark.parametrize("row", gpu_rows.ROWS, ids=lambda row: row.name)
def test_layer(outcomes, row):
    assert_measured(outcomes, row)


@pytest.mark.parametrize("row", FITS, ids=lambda row: row.name)
def test_training(outcomes, row):
    assert_measured(outcomes, row)
