"""Which GPUs the build chooses, with stand-ins for nvcc and nvidia-smi."""

import runpy
from pathlib import Path

import pytest

choose_build = runpy.run_path(Path(__file__).parents[1] / "csrc/cuda/toolkit.py")["choose_build"]
KNOWN = {
    "11.5": "35 50 60 70 72 75 80 86 87",
    "12.4": "50 52 60 61 70 72 75 80 86 87 89 90",
    "13.0": "75 80 86 87 88 89 90 100 110 103 120 121",
}


@pytest.fixture
def build(tmp_path):
    def script(name, text):
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)

    def build(cuda="13.0", gpus=None, compiles="true", **environment):
        codes = " ".join(f"sm_{number}" for number in KNOWN[cuda].split())
        cases = f"--version) echo release {cuda},;; --list-gpu-code) echo {codes};; *) {compiles};;"
        script("nvcc", f"case $1 in {cases} esac")
        if gpus is not None:
            script("nvidia-smi", f"printf '{gpus}\\n'")
        return choose_build({"PATH": str(tmp_path), **environment})

    return build


def architectures(build):
    options = dict(option.split("=") for option in build.cmake_options)
    names, codes = options["-DLVAE_FAST_ARCHITECTURES"], options["-DCMAKE_CUDA_ARCHITECTURES"]
    kinds = {"real": "sm", "virtual": "compute"}
    assert {f"{kinds[c.split('-')[1]]}_{c.split('-')[0]}" for c in codes.split(";")} == {
        *names.split(",")
    }
    return names.replace("sm_", "").replace("compute_", "ptx")


@pytest.mark.parametrize(
    ("cuda", "arch_list", "expected"),
    [
        ("13.0", "5.2 6.0 6.1 7.0 7.2 7.5 8.0 8.6 8.7 9.0+PTX", "75,80,86,87,90,ptx90"),
        ("12.4", "5.2 6.0 6.1 7.0 7.5", "70,75"),
        ("13.0", "Turing;Ampere+Tegra", "75,87,ptx75"),
        ("13.0", "Volta", "ptx75"),
        ("13.0", "8.0+PTX;9.0a 10.0", "80,90a,100,ptx80"),
        ("12.4", "8.6;12.0", "86,ptx90"),
        ("13.0", "", "75,80,87,90,100,110,120,ptx120"),
        ("12.4", "", "70,72,80,87,90,ptx90"),
    ],
)
def test_the_list_is_read_as_torch_reads_it(build, cuda, arch_list, expected):
    assert architectures(build(cuda, TORCH_CUDA_ARCH_LIST=arch_list)) == expected


def test_installed_gpus_are_built_for_unless_others_are_named(build):
    assert architectures(build(gpus="8.6")) == "86,ptx86"
    assert architectures(build(gpus=r"12.0\n8.9\n8.9", TORCH_CUDA_ARCH_LIST="native")) == (
        "89,120,ptx120"
    )
    assert architectures(build(gpus="8.6", TORCH_CUDA_ARCH_LIST="9.0")) == "90"
    assert architectures(build(gpus="NVIDIA-SMI has failed")).startswith("75,80,87")


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ({"cuda": "11.5"}, "is of CUDA 11.5, and the kernels need 11.8"),
        ({"compiles": "echo unsupported GNU version >&2; exit 1"}, "unsupported GNU version"),
        ({"gpus": "6.1"}, "need sm_75, not 6.1"),
    ],
)
def test_what_cannot_be_built_gives_a_cpu_build_that_says_why(build, machine, cause):
    found = build(**machine)
    assert not found.cmake_options and "CPU alone" in found.summary and cause in found.summary
    with pytest.raises(SystemExit, match=cause):
        build(**machine, LVAE_FAST_CUDA="on")


def test_nonsense_is_refused_by_name(build):
    with pytest.raises(SystemExit, match="TORCH_CUDA_ARCH_LIST has 'Turning'"):
        build(TORCH_CUDA_ARCH_LIST="8.0;Turning")
    with pytest.raises(SystemExit, match="LVAE_FAST_CUDA must be"):
        build(LVAE_FAST_CUDA="perhaps")
