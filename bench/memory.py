"""A process's memory, as Linux reports it."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def peak_of(run: Callable[[], Any]) -> float:
    """The most megabytes that the call adds to the process."""
    ctypes.CDLL(None).malloc_trim(0)  # or it could reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # starts the high-water mark again
    before = megabytes("VmRSS")
    run()
    return megabytes("VmHWM") - before
