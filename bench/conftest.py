"""The `compare` fixture, and the table of ratios that ends a run."""

import importlib.util
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import pytest
import torch
from ratios import JAX, OURS, Row, table
from timing import Burst, Timed

ROWS: list[Row] = []
NOTES: list[str] = []
SECTIONS: dict[str, str] = {}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", default="cpu", help="where to run: cpu or cuda")
    parser.addoption(
        "--without", action="append", default=[], help="skip peers with this in their name"
    )
    parser.addoption("--rounds", type=int, default=9, help="turns for each contender")
    parser.addoption(
        "--rehearse", action="store_true", help="run the GPU's rows on the CPU, but the largest"
    )
    parser.addoption(
        "--patience", type=float, default=240, help="seconds for a GPU's row to compile"
    )


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """A GPU's rows are those of test_gpu.py, and the CPU's are the others."""
    on_gpu = config.getoption("--device") != "cpu" or config.getoption("--rehearse")
    others = [item for item in items if (item.path.name == "test_gpu.py") != on_gpu]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]
    if importlib.util.find_spec("optax") is None:
        config.getoption("--without").append(JAX)


@pytest.fixture(scope="session")
def device(request: pytest.FixtureRequest) -> torch.device:
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(scope="session")
def sections() -> dict[str, str]:
    """Tables for the end of the run, by their titles."""
    return SECTIONS


@pytest.fixture
def compare(
    benchmark: Any, request: pytest.FixtureRequest, device: torch.device
) -> Callable[..., None]:
    """pytest-benchmark times our bursts. The peers take their turns between its rounds."""
    torch.manual_seed(0)
    torch.compiler.reset()
    without = request.config.getoption("--without")

    def compare(
        work: str, make: Callable[[str], Timed], peers: Sequence[str], **amounts: float
    ) -> None:
        """`amounts` is the work's `flops` or `bytes`, for a rate."""
        ours = Burst(make(OURS), device)
        bursts = {
            p: Burst(make(p), device) for p in peers if not any(word in p for word in without)
        }
        times: dict[str, list[float]] = {peer: [] for peer in bursts}

        def peers_turn() -> None:
            for peer, burst in bursts.items():
                times[peer].append(burst.seconds())
            ours.settle()

        benchmark.pedantic(ours.run, setup=peers_turn, rounds=request.config.getoption("--rounds"))
        micros = 1e6 * benchmark.stats["median"] / (ours.calls * ours.timed.per)
        rate = "".join(
            f"{amount / micros / 1e3:.0f} {'GB/s' if name == 'bytes' else 'GFLOP/s'}"
            for name, amount in amounts.items()
        )
        ROWS.append(
            Row(work, micros, {p: 1e6 * statistics.median(t) for p, t in times.items()}, rate)
        )
        benchmark.extra_info.update(ROWS[-1]._asdict())

    return compare


@pytest.fixture
def note() -> Callable[[str], None]:
    """Adds a line to the table of other measurements."""
    return NOTES.append


def pytest_benchmark_update_json(output_json: dict[str, Any]) -> None:
    output_json["notes"] = NOTES


def pytest_terminal_summary(terminalreporter: Any) -> None:
    for title, text in SECTIONS.items():
        terminalreporter.section(title)
        terminalreporter.write_line(text)
    if NOTES:
        terminalreporter.section("other measurements")
        terminalreporter.write_line("\n".join(NOTES))
    if ROWS:
        terminalreporter.section("microseconds, and the fastest peer's time over ours")
        terminalreporter.write_line(table(ROWS))
