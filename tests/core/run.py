"""Builds and runs parity.cpp: `python -m tests.core.run native|aarch64|clang`. Warnings are errors."""

import os
import subprocess
import sys
from pathlib import Path

import setup

# The compiler, its flags, the targets, and what runs the program.
BUILDS = {
    "native": ("c++", os.environ.get("TORCH_EXT_CXXFLAGS", ""), "avx2,avx512,avx512_vnni", []),
    "aarch64": ("aarch64-linux-gnu-g++", "-static", "generic", ["qemu-aarch64"]),
    "clang": ("clang++", "", "sse,avx2,avx2_vnni,avx512,avx512_vnni", []),
}

if __name__ == "__main__":
    compiler, flags, targets, runner = BUILDS[sys.argv[1]]
    os.environ.update(
        CXX=compiler, TORCH_EXT_CXXFLAGS=f"-Werror {flags}", TORCH_EXT_TARGETS=targets, TORCH_EXT_RECYCLE="0"
    )
    sources = {source: flags for source, flags in setup.source_flags().items() if "bindings" not in source.parts}
    sources[Path("tests/core/parity.cpp")] = "-O1"
    directory = Path("build", f"core-{sys.argv[1]}")
    setup.run_ninja(directory, sources, {"parity": ([f"{source}.o" for source in sources], "-pthread")})
    subprocess.run([*runner, directory / "parity"], check=True)
