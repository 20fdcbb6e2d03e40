"""For setup.py: whether to build the CUDA kernels, with which nvcc, and for which GPUs.

An architecture is a compute capability as nvcc writes it, such as "86" or "90a".
"""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import NamedTuple

OLDEST_TOOLKIT, OLDEST_ARCHITECTURE = (11, 8), 70
# Code for the first GPU of a generation runs on the rest of it, but not on these Jetsons.
JETSONS = (72, 87, 101)
# The names that torch.utils.cpp_extension takes in TORCH_CUDA_ARCH_LIST.
NAMED = {
    "Kepler+Tesla": "3.7",
    "Kepler": "3.5+PTX",
    "Maxwell+Tegra": "5.3",
    "Maxwell": "5.0;5.2+PTX",
    "Pascal": "6.0;6.1+PTX",
    "Volta+Tegra": "7.2",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0;10.3;12.0;12.1+PTX",
    "Rubin": "10.7+PTX",
}


class Build(NamedTuple):
    summary: str
    cmake_options: Sequence[str] = ()


class Targets(NamedTuple):
    """Machine code runs on its own generation, and PTX on any GPU from its architecture up."""

    machine_code: set[str]
    ptx: set[str]
    skipped: list[str]


class CannotBuild(Exception):
    """The message says why there can be no CUDA kernels."""


def choose_build(environment: Mapping[str, str]) -> Build:
    wish = environment.get("LVAE_FAST_CUDA", "").upper() or "AUTO"
    if wish in ("OFF", "0", "NO", "FALSE"):
        return Build("built for the CPU alone, because LVAE_FAST_CUDA was OFF")
    if wish not in ("AUTO", "ON", "1", "YES", "TRUE"):
        raise SystemExit(f"LVAE_FAST_CUDA must be AUTO, ON or OFF, not {wish}")
    try:
        return _cuda_build(environment)
    except CannotBuild as cause:
        if wish != "AUTO":
            raise SystemExit(f"LVAE_FAST_CUDA is ON, but {cause}") from None
        return Build(f"built for the CPU alone, because {cause}")


def _cuda_build(environment: Mapping[str, str]) -> Build:
    nvcc, version = _working_nvcc(environment)
    known = sorted(map(int, re.findall(r"sm_(\d+)", _run(nvcc, "--list-gpu-code").stdout)))
    known = [number for number in known if number >= OLDEST_ARCHITECTURE]
    wanted = environment.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if wanted in ("", "native"):
        wanted = _installed_gpus(environment) or _every_generation(known)
    targets = targets_for(wanted, known)
    codes = [f"{each}-real" for each in targets.machine_code]
    codes += [f"{each}-virtual" for each in targets.ptx]
    if not codes:
        raise CannotBuild(f"with CUDA {version} the kernels need sm_{known[0]}, not {wanted}")
    names = [f"sm_{each}" for each in sorted(targets.machine_code, key=_number)]
    names += [f"compute_{each}" for each in sorted(targets.ptx, key=_number)]
    summary = f"built with CUDA {version} for {', '.join(names)}"
    if targets.skipped:
        summary += f"; {', '.join(targets.skipped)} left out as too old"
    options = [
        f"-DCMAKE_CUDA_COMPILER={nvcc}",
        f"-DCMAKE_CUDA_ARCHITECTURES={';'.join(sorted(codes))}",
        f"-DLVAE_FAST_ARCHITECTURES={','.join(names)}",
    ]
    return Build(summary, options)


def targets_for(arch_list: str, known: Sequence[int]) -> Targets:
    """Reads a TORCH_CUDA_ARCH_LIST. `known` has the architectures that can be built, in order.

    A GPU that the toolkit does not know gets the PTX of the newest one before it.
    """
    for name, capabilities in NAMED.items():
        arch_list = arch_list.replace(name, capabilities)
    targets = Targets(set(), set(), [])
    for entry in re.findall(r"[^;,\s]+", arch_list):
        if not (match := re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)):
            raise SystemExit(
                f"TORCH_CUDA_ARCH_LIST has {entry!r}, but each entry must be a compute capability "
                f"such as 8.6 or 9.0+PTX, or one of {', '.join(NAMED)}"
            )
        architecture, has_ptx = match[1] + match[2], bool(match[3])
        earlier = [number for number in known if number <= _number(architecture)]
        if not earlier:
            targets.skipped.append(entry)
            if has_ptx:  # which was meant to serve every later GPU
                targets.ptx.add(str(known[0]))
        elif earlier[-1] != _number(architecture):
            targets.ptx.add(str(earlier[-1]))
        else:
            targets.machine_code.add(architecture)
            if has_ptx:
                targets.ptx.add(architecture)
    return targets


def _working_nvcc(environment: Mapping[str, str]) -> tuple[str, str]:
    """Its path and its version."""
    homes = [environment[name] for name in ("CUDA_HOME", "CUDA_PATH") if environment.get(name)]
    folders = [*(f"{home}/bin" for home in homes), environment["PATH"], "/usr/local/cuda/bin"]
    if not (nvcc := shutil.which("nvcc", path=":".join(folders))):
        raise CannotBuild("nvcc is not in CUDA_HOME, on PATH or in /usr/local/cuda")
    if not (release := re.search(r"release (\d+)\.(\d+)", _run(nvcc, "--version").stdout)):
        raise CannotBuild(f"{nvcc} does not run")
    version = ".".join(release.groups())
    if tuple(map(int, release.groups())) < OLDEST_TOOLKIT:
        needed = ".".join(map(str, OLDEST_TOOLKIT))
        raise CannotBuild(f"{nvcc} is of CUDA {version}, and the kernels need {needed} or later")
    # Each nvcc refuses host compilers that are newer than it knows.
    host = ["-ccbin", environment["CUDAHOSTCXX"]] if environment.get("CUDAHOSTCXX") else []
    flags = [*host, *environment.get("CUDAFLAGS", "").split()]
    with tempfile.NamedTemporaryFile(suffix=".cu") as empty:
        trial = _run(nvcc, *flags, "-E", empty.name)
    if trial.returncode:
        raise CannotBuild(f"{nvcc} of CUDA {version} fails here: {trial.stderr.strip()[:300]}")
    return nvcc, version


def _installed_gpus(environment: Mapping[str, str]) -> str:
    """As a TORCH_CUDA_ARCH_LIST, which is empty if the driver reports none."""
    if not (tool := shutil.which("nvidia-smi", path=environment["PATH"])):
        return ""
    report = _run(tool, "--query-gpu=compute_cap", "--format=csv,noheader").stdout
    found = sorted(set(re.findall(r"^\d+\.\d$", report, re.MULTILINE)), key=float)
    usable = bool(found) and float(found[-1]) * 10 >= OLDEST_ARCHITECTURE
    return ";".join(found) + "+PTX" * usable


def _every_generation(known: Sequence[int]) -> str:
    firsts = {number // 10: number for number in reversed(known)}.values()
    chosen = sorted({*firsts, *(number for number in JETSONS if number in known)})
    return ";".join(f"{number / 10:.1f}" for number in chosen) + "+PTX"


def _number(architecture: str) -> int:
    return int(architecture.rstrip("af"))


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True)
