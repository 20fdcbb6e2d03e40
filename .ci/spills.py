"""Checks the CUDA kernels' code for sm_80 and sm_90, which stands in for timing them.

No float32 or half kernel may spill registers. The elementwise kernels whose layout is fixed must
leave room for five blocks on a multiprocessor, and the packed ones must move whole quads.

Takes a build log made with CUDAFLAGS=-Xptxas=-v, and the module that was built. Needs cuobjdump.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ARCHITECTURES = ("sm_80", "sm_90")
MOST_REGISTERS = 48


class Kernel(NamedTuple):
    symbol: str
    name: str
    registers: int
    spills: bool


def output_of(*command: str, text: str = "") -> str:
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def kernels_in(log: str, architecture: str) -> list[Kernel]:
    entries = [entry.split("'", 3) for entry in log.split("Compiling entry function '")[1:]]
    entries = [(symbol, report) for symbol, _, own, report in entries if own == architecture]
    names = output_of("c++filt", text="\n".join(symbol for symbol, _ in entries)).splitlines()
    return [
        Kernel(
            symbol,
            name,
            int(re.findall(r"Used (\d+) registers", report)[0]),
            bool(re.search(r"\b[1-9]\d* bytes spill", report)),
        )
        for (symbol, report), name in zip(entries, names, strict=True)
        if "double" not in name
    ]


def moves_whole_quads(kernel: Kernel, code: str) -> bool:
    """Whether it has a load for each of at least two inputs, and reads no half by itself.

    Besides quads, a kernel reads only its seed and, for each quad in flight, an upstream gradient.
    """
    loads = re.findall(r"\bLDG\S*", code)
    quad = ".128" if "Packed<float" in kernel.name else ".64"
    narrow = [load for load in loads if ".64" not in load and ".128" not in load]
    quads = sum(quad in load or ".128" in load for load in loads)
    return quads >= 2 and len(narrow) <= 2 and not any("16" in load for load in narrow)


def faults(log: str, module: str, architecture: str) -> Iterator[str]:
    kernels = kernels_in(log, architecture)
    packed = {kernel.symbol: kernel for kernel in kernels if "Packed<" in kernel.name}
    print(f"{architecture}: {len(kernels)} kernels, {len(packed)} of them packed")
    if not packed:
        yield "the log has no packed kernel"
        return
    for kernel in kernels:
        if kernel.spills:
            yield f"spills: {kernel.name}"
        if re.search("Packed<|Strided<", kernel.name) and kernel.registers > MOST_REGISTERS:
            yield f"has {kernel.registers} registers: {kernel.name}"
    listing = output_of(
        "cuobjdump", "-sass", "-arch", architecture, "-fun", ",".join(packed), module
    )
    code = dict(part.split("\n", 1) for part in listing.split("Function : ")[1:])
    for symbol, kernel in packed.items():
        if not moves_whole_quads(kernel, code[symbol]):
            yield f"does not load whole quads: {kernel.name}"


def main(log: str, module: str) -> int:
    text = Path(log).read_text()
    found = [f"{each}: {fault}" for each in ARCHITECTURES for fault in faults(text, module, each)]
    print(*found, sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
