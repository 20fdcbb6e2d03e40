"""The command line, the import, and the code in the manual."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lvae_fast as lv
from lvae_fast.cli import main

ROOT = Path(__file__).parents[1]
PACKAGE = Path(lv.__file__).parent
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


def python(*arguments, cwd):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


def test_info(tmp_path):
    assert (
        f"cpu_isa: {lv.build_info()['cpu_isa']}\n"
        in python("-m", "lvae_fast", "info", cwd=tmp_path).stdout
    )


def test_demo(tmp_path, capsys):
    main(["demo", "--output", str(tmp_path)])
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "cvae.png",
        "edits.png",
        "traversals.png",
    ]
    rows = re.findall(r"^ +\d +([\d.]+)% +([\d.]+)%", capsys.readouterr().out, re.MULTILINE)
    assert len(rows) == 3 and all(float(own) > 95 and float(leak) < 65 for own, leak in rows)


def test_importing_and_fitting_load_nothing_heavy(tmp_path):
    script = "import sys, lvae_fast as lv; lv.fit(lv.VAE(1, 1), [1, 2], epochs=1, progress=False)"
    script += "; print(*sys.modules)"
    loaded = set(python("-c", script, cwd=tmp_path).stdout.split())
    assert "lvae_fast" in loaded and not loaded & {
        "torch._dynamo",
        "sklearn",
        "matplotlib",
        "sympy",
    }


def test_a_source_folder_without_kernels_says_so(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "lvae_fast", ignore=shutil.ignore_patterns("_native"))
    assert "has no compiled kernels" in python("-c", "import lvae_fast", cwd=tmp_path).stderr


def test_imports_run_one_way():
    order = ["reference", "ops", "layers", "data", "likelihoods"]
    order += ["models", "training", "evaluation"]
    for level, folder in [*enumerate(order), (0, "datasets")]:
        for file in (PACKAGE / folder).glob("*.py"):
            nodes = [
                n
                for n in ast.walk(ast.parse(file.read_text()))
                if isinstance(n, ast.ImportFrom) and n.level == 2
            ]
            assert {(n.module or n.names[0].name).split(".")[0] for n in nodes} <= set(
                order[:level]
            ), file


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    """A page's Python blocks run in order, as one program."""
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    exec(compile("\n".join(blocks), page.name, "exec"), {"__name__": "__main__"})
