"""Timing in short bursts that take turns, so that a machine's changing load hits all alike."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

BURST = 0.03  # seconds


class Timed(NamedTuple):
    """One call of `run` does `per` units of the work."""

    run: Callable[[], Any]
    per: int = 1


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class _Graph:
    def __init__(self, work: Callable[[], Any]) -> None:
        # The graph has only the addresses of the model, the optimizer and the data that work holds.
        self.work, self.graph = work, torch.cuda.CUDAGraph()
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                work()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(self.graph, stream=side):
            work()

    def __call__(self) -> None:
        self.graph.replay()


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def captured(work: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """`work` as a CUDA graph, if the device has those."""
    return _Graph(work) if has_graphs(device) else work


def seconds_of(run: Callable[[], Any], device: torch.device) -> float:
    """From an idle device to an idle device."""
    wait_for(device)
    start = time.perf_counter()
    run()
    wait_for(device)
    return time.perf_counter() - start


def epoch_and_setup(
    train: Callable[[int], Any], device: torch.device, rounds: int
) -> tuple[float, float]:
    """The seconds that each further epoch adds to `train(epochs)`, and those of its set-up."""

    def seconds(epochs: int) -> float:
        return seconds_of(lambda: train(epochs), device)

    # Enough further epochs that the set-up's own variation is small beside them.
    first = seconds(1)
    rough = max((seconds(3) - first) / 2, first / 20)
    more = math.ceil(5 * BURST / rough)
    pairs = [(seconds(1), seconds(1 + more)) for _ in range(rounds)]
    short, long = map(statistics.median, zip(*pairs, strict=True))
    epoch = (long - short) / more
    return epoch, short - epoch


class Burst:
    def __init__(self, timed: Timed, device: torch.device) -> None:
        self.timed, self.device, self.calls = timed, device, 1
        self.run()  # compilation and first touches are left out
        self.run()
        self.calls = max(int(BURST / (self.seconds() * timed.per)), 1)

    def settle(self) -> None:
        """Lets the last contender's threads go to sleep, and refills the caches."""
        time.sleep(0.01)
        for _ in range(self.calls // 4):
            self.timed.run()
        wait_for(self.device)

    def run(self) -> None:
        for _ in range(self.calls):
            self.timed.run()
        wait_for(self.device)

    def seconds(self) -> float:
        """For one unit of the work."""
        self.settle()
        return seconds_of(self.run, self.device) / (self.calls * self.timed.per)
