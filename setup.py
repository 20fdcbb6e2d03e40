"""Builds the native modules with CMake. The metadata is in pyproject.toml."""

import importlib.util
import os
import platform
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent

if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
    sys.exit(
        f"lvae_fast supports Linux on x86-64 and aarch64, but this is {platform.system()} on "
        f"{platform.machine()}. On Windows, install it in WSL 2; on a Mac, in a Linux container."
    )


def dlpack_header() -> Path:
    """A build dependency supplies it. Torch has a copy, for a build without isolation."""
    for package, header in (("tvm_ffi", "dlpack/dlpack.h"), ("torch", "ATen/dlpack.h")):
        if (spec := importlib.util.find_spec(package)) and spec.origin:
            return Path(spec.origin).parent / "include" / header
    sys.exit("lvae_fast needs DLPack's header to build: pip install apache-tvm-ffi")


class BuildWithCMake(build_ext):
    def run(self) -> None:
        # The folder stays, so that a later install compiles only what has changed.
        build = ROOT / "build" / "kernels"
        # The cache would name the tools of an earlier build's environment, which pip has deleted.
        (build / "CMakeCache.txt").unlink(missing_ok=True)
        cuda = runpy.run_path(ROOT / "csrc" / "cuda" / "toolkit.py")["choose_build"](os.environ)
        print(f"lvae_fast: {cuda.summary}", file=sys.stderr)
        configure = [
            *("cmake", "-S", ROOT, "-B", build, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"),
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DPYBIND11_HEADERS={pybind11.get_include()}",
            f"-DDLPACK_HEADER={dlpack_header()}",
            *cuda.cmake_options,
        ]
        subprocess.run(configure, check=True)
        subprocess.run(["cmake", "--build", build], check=True)
        target = (ROOT if self.inplace else Path(self.build_lib)) / "lvae_fast" / "_native"
        shutil.rmtree(target, ignore_errors=True)
        subprocess.run(["cmake", "--install", build, "--strip", "--prefix", target], check=True)
        # pip shows none of a build's output, so `build_info` repeats this.
        (target / "cuda_build.txt").write_text(cuda.summary)


setup(
    ext_modules=[Extension("lvae_fast._native.portable.kernels", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
)
