"""Builds and runs the checks of the core: `python -m tests.core.run native|threads|aarch64|clang`. Warnings fail."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import setup

ARM_CPUS = ("cortex-a72", "neoverse-n1")  # without the dot product, and with it
# The compiler, its flags, the targets, and what runs the program.
BUILDS = {
    "native": ("c++", os.environ.get("TORCH_EXT_CXXFLAGS", ""), "avx2,avx512,avx512_vnni,neon,neon_dot", [[]]),
    # ThreadSanitizer needs addresses that are not randomized.
    "threads": ("c++", "-O1 -g1 -fsanitize=thread", "generic", [["setarch", "-R"]]),
    "aarch64": (
        "aarch64-linux-gnu-g++",
        "-static",
        "neon,neon_dot",
        [["qemu-aarch64", "-cpu", cpu] for cpu in ARM_CPUS],
    ),
    "clang": ("clang++", "", "sse,avx2,avx2_vnni,avx512,avx512_vnni", [[]]),
}

if __name__ == "__main__":
    compiler, flags, targets, runners = BUILDS[sys.argv[1]]
    os.environ.update(
        CXX=compiler, TORCH_EXT_CXXFLAGS=f"-Werror {flags}", TORCH_EXT_TARGETS=targets, TORCH_EXT_RECYCLE="0"
    )
    every = setup.source_flags("aarch64") if sys.argv[1] == "aarch64" else setup.source_flags()
    sources = {source: flags for source, flags in every.items() if "bindings" not in source.parts}
    objects = [f"{source}.o" for source in sources]
    checks = ["engine"] if sys.argv[1] == "threads" else ["parity", "engine"]
    sources |= {Path(f"tests/core/{name}.cpp"): "-O1" for name in checks}
    directory = Path("build", f"core-{sys.argv[1]}")
    links = {name: ([*objects, f"tests/core/{name}.cpp.o"], "-pthread") for name in checks}
    setup.run_ninja(directory, sources, links)
    for runner, name in itertools.product(runners, checks):
        subprocess.run([*runner, directory / name], check=True)
