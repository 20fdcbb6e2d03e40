"""The benchmarks' processes, which must give every result that they can, and the GPU's rows."""

import importlib.util
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import gpu_rows
import pytest
import timing
import torch
import trainers
from processes import Failure, measure_alone
from recipes import SMALL
from stand_ins import pretend_streams

CPU = torch.device("cpu")
SMALL_ARGUMENTS = {
    "reparameterize_kl": lambda shape: ((8, 4),),
    "reconstruction_loss": lambda likelihood, shape: (likelihood, (8, 4)),
    "guidance": lambda *_: (8, 4, 2),
    "head_logits": lambda *_: (8, 4, 2, [5]),
    "mlp": lambda *_: (8, [3, 5, 2]),
    "loop": lambda recipe: (recipe._replace(hidden=8, batch=8),),
}
# One of each kind, with small tensors.
ROWS = {
    str((row.op, arguments, row.options)): row._replace(arguments=arguments)
    for row in gpu_rows.ROWS
    for arguments in [SMALL_ARGUMENTS[row.op](*row.arguments)]
}.values()
JAX_ROWS = """
import gpu_rows, jax, jax_ops, torch, work

for row in (row for row in rows if row.op != "loop"):
    run, inputs = jax_ops._both_ways(getattr(jax_ops, row.op)(*row.arguments, **row.options))
    theirs = jax.tree.leaves(jax.eval_shape(run, inputs)[1])
    ours = getattr(work, row.op)("lvae_fast", *row.arguments, **row.options).with_backward()()
    assert sum(x.size for x in theirs) == sum(x.numel() for x in ours), row
(row,) = (row for row in rows if row.op == "mlp")
assert len(gpu_rows.prepare_jax(row, torch.device("cpu"), 1)()) == 4
"""


def test_a_measurement_that_fails_ends_no_other():
    def once_prepared(function, *arguments):
        return partial(partial, function, *arguments)

    work = [
        partial(int, "x"),
        partial(os._exit, 3),
        partial(time.sleep, 600),
        once_prepared(os._exit, 4),
        once_prepared(abs, -2),
    ]
    raised, died, overran, died_later, result = measure_alone(work, jobs=2, seconds=10)
    assert "ValueError" in raised.reason and "out of time" in overran.reason
    assert "status 3" in died.reason and "status 4" in died_later.reason
    assert result == 2


@pytest.fixture
def rehearsal(monkeypatch):
    """Stand-ins for graphs and the compiler, and bursts of one call."""
    pretend_streams(monkeypatch)
    for module in (timing, trainers):
        monkeypatch.setattr(module, "has_graphs", lambda device: True)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(timing, "BURST", 0)
    monkeypatch.setattr(gpu_rows.Row, "repeats", 2)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_a_gpus_row_has_both_times_beside_pytorchs(rehearsal, row):
    lines = gpu_rows.table([(row, [gpu_rows.prepare_torch(row, CPU, 1)()])]).splitlines()[2:]
    assert len(lines) == (1 if row.op == "loop" else 2) * len(row.precisions)
    assert all(line.count("x) |") == 2 for line in lines)


@pytest.mark.skipif(importlib.util.find_spec("optax") is None, reason="needs JAX and optax")
def test_the_jax_peers_have_as_many_gradients_as_ours():
    """In a process of its own, because JAX's threads make later forks unsafe."""
    (outcome,) = measure_alone([partial(partial, exec, JAX_ROWS, {"rows": [*ROWS]})], 1, 300)
    assert outcome is None


def test_a_failed_peer_leaves_our_time_in_the_table():
    row = gpu_rows.ROWS[0]
    times = {(trainers.FLOAT32, gpu_rows.GPU, who): 1e-3 for who in ("lvae_fast", "eager")}
    table = gpu_rows.table([(row, [times, Failure("no memory")])])
    assert "| GPU | 1,000.0 | 2,147 | 1,000.0 (1.00x) | failed |" in table


def test_the_captured_peer_trains(rehearsal):
    task = trainers.Task(SMALL._replace(hidden=8, batch=8), CPU, (trainers.TF32,), 1, 2)
    assert trainers.prepare(trainers.compiled_pytorch, task)()[trainers.TF32].step > 0


def test_the_gpus_command_reports_each_row_whatever_becomes_of_the_others(tmp_path):
    """No process gets the time to start, so each row fails by itself."""
    bench = Path(__file__).parents[1] / "bench"
    options = ["--device", "cuda", "--patience", "0", "--without", "jax", "-k", "poisson or 2-128"]
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", bench, *options]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "2 failed" in output and "it ran out of time" in output, output
    assert "| poisson 65536x1024 | float32 | GPU | failed |" in output
