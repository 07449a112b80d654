"""Builds and runs the checks of the core: `python -m tests.core.run native|threads|aarch64|clang`. Warnings fail."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, Extension

import setup

ARM_CPUS = ("cortex-a72", "neoverse-n1")  # without the dot product, and with it
# The compiler, its flags, the targets, and what runs the program.
BUILDS = {
    "native": ("c++", os.environ.get("TORCH_EXT_CXXFLAGS", ""), "avx2,avx512,avx512_vnni,amx,neon,neon_dot", [[]]),
    # ThreadSanitizer needs addresses that are not randomized.
    "threads": ("c++", "-O1 -g1 -fsanitize=thread", "generic", [["setarch", "-R"]]),
    "aarch64": (
        "aarch64-linux-gnu-g++",
        "-static",
        "neon,neon_dot",
        [["qemu-aarch64", "-cpu", cpu] for cpu in ARM_CPUS],
    ),
    "clang": ("clang++", "", "sse,avx2,avx2_vnni,avx512,avx512_vnni,amx", [[]]),
}


class Check(setup.GroupedBuild):
    def build_extension(self, extension):
        program = Path(self.build_temp, f"check_{extension.name}")
        groups = setup.core_groups("aarch64") if build == "aarch64" else setup.core_groups()
        groups[f"tests_{extension.name}"] = setup.Group([Path(f"tests/core/{extension.name}.cpp")], "-O1")
        self.link(self.compile(groups), program, "-pthread")
        for runner in runners:
            subprocess.run([*runner, program], check=True)


if __name__ == "__main__":
    build = sys.argv[1]
    compiler, flags, targets, runners = BUILDS[build]
    os.environ.update(
        CXX=compiler,
        TORCH_EXT_BUILD_DIR=f"build/core-{build}",
        TORCH_EXT_CXXFLAGS=f"-Werror {flags}",
        TORCH_EXT_TARGETS=targets,
        TORCH_EXT_RECYCLE="0",
    )
    checks = [Extension(name, []) for name in (["engine"] if build == "threads" else ["parity", "engine"])]
    Distribution({"ext_modules": checks, "cmdclass": {"build_ext": Check}}).run_command("build_ext")
