import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from zoo import assert_same_weights, make

from lvae_fast.training.paths import Setup
from lvae_fast.training.world import World


def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    result = subprocess.run(
        [
            *torchrun,
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
            Path(__file__).with_name("two_processes.py"),
        ],
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    ends = result.stdout.count("finished"), result.stdout.count("closed"), result.returncode
    assert ends == (2, 2, 0), result.stdout[-300:] + result.stderr


def test_objects_travel_through_the_models_own_gpu(monkeypatch):
    """Whatever the current one is. Stand-ins note the GPU that is current in each collective."""

    @contextlib.contextmanager
    def device(chosen):
        current.append(chosen.index)
        yield
        current.pop()

    current, used = [0], []
    world = World(torch.device("cuda", 3))
    world.size = 2
    monkeypatch.setattr(torch.cuda, "device", device)
    for collective in ("all_gather_object", "broadcast_object_list"):
        monkeypatch.setattr(torch.distributed, collective, lambda *_: used.append(current[-1]))
    world.first(1), world.total(1), world.on_first(list)
    assert used == [3, 3, 3] and current == [0]


@pytest.mark.parametrize("name", ["CVAE of columns", "GuidedVAE of classes"])
def test_a_program_sums_its_gradients_once_before_each_update(device, monkeypatch, name):
    """On every back end. The other process is a stand-in, whose gradients are the same as ours."""

    def shared_by(setup, world):
        setup.optimizer.world = SimpleNamespace(size=2, add_up=lambda t: sums.append(t.mul_(2)))
        return setup

    expected, specimen, sums = make(name), make(name), []
    for each in (expected, specimen):
        each.model.to(device, torch.float64)
    expected.fit()
    monkeypatch.setattr(Setup, "shared_by", shared_by)
    # Adam hardly notices a common factor, but its epsilon does at this tolerance.
    assert specimen.fit().path.kind == "recorded" and len(sums) == 12
    assert_same_weights(specimen.model, expected.model, 1e-12)
