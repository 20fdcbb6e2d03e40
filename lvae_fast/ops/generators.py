"""Random state that belongs to one job, so that jobs in several threads stay apart."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from ..reference.noise import draw_seeds

# Held while torch's global generators have a job's state in place of their own.
_LOCK = threading.RLock()
_CPU = torch.device("cpu")


class Generators:
    """A generator for the CPU, and one for `device`.

    Our own code draws from `cpu`. Dropout, a DataLoader and the user's Python can only draw from
    torch's global generators, so they run inside `as_global`.
    """

    def __init__(self, seed: int, device: torch.device = _CPU) -> None:
        self.cpu, self.is_global = torch.Generator(_CPU), False
        self.reset(seed, device)

    def reset(self, seed: int, device: torch.device) -> None:
        self.cpu.manual_seed(seed)
        self._seed, self._device, self._own = seed, device, {_CPU: self.cpu}

    @contextlib.contextmanager
    def as_global(self) -> Iterator[None]:
        """Torch's global generators take this state, and get their own back afterwards.

        One thread at a time may be inside, whichever generators it lends.
        """
        if self._device not in self._own:
            self._own[self._device] = torch.Generator(self._device).manual_seed(self._seed)
        with restored_afterwards(self._device):
            for device, generator in self._own.items():
                _set_global_state(device, generator.get_state())
            self.is_global = True
            try:
                yield
            finally:
                self.is_global = False
                for device, generator in self._own.items():
                    generator.set_state(_global_state(device))


@contextlib.contextmanager
def restored_afterwards(device: torch.device) -> Iterator[None]:
    """Torch's global generators of the CPU and the device end as they began."""
    with _LOCK:
        states = {each: _global_state(each) for each in {_CPU, device}}
        try:
            yield
        finally:
            for each, state in states.items():
                _set_global_state(each, state)


def fresh_seed() -> int:
    """A draw from torch's global generator, at a time when it has its own state."""
    with _LOCK:
        return int(draw_seeds(1))


def _global_state(device: torch.device) -> Tensor:
    if device == _CPU:
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_global_state(device: torch.device, state: Tensor) -> None:
    if device == _CPU:
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
