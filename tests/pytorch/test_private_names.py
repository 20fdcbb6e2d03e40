"""A torch that has renamed one of the private names in ops/internals.py costs only speed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("without_private_names.py")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private_names")
    done = subprocess.run([sys.executable, SCRIPT], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(map(json.loads, done.stdout.splitlines()))


def test_every_substitute_gives_the_same_results_and_a_warning(runs):
    usual = runs["nothing"]
    assert usual["path"] == "recorded" and not usual["warning"] and len(runs) > 10
    for name, run in runs.items():
        assert name == "nothing" or name.rpartition(".")[2] in run["warning"]
        assert run["numbers"] == pytest.approx(usual["numbers"], rel=1e-3, abs=1e-5), name
        assert run["variance of draws"] == pytest.approx(usual["variance of draws"], rel=0.2), name
    assert runs["torch._foreach_copy_"]["path"] == "recorded"
    assert runs["torch.nn.Module._forward_hooks"]["path"] == "eager"
