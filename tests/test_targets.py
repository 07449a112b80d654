"""Choosing a target, and running on CPUs other than this one."""

import platform
import shutil
import subprocess
import sys

import pytest
from support import ROOT, TARGETS, run_python

import setup
from torch_ext._library import native

ORDER = ["generic", "neon", "neon_dot", "sse", "avx2", "avx2_vnni", "avx512", "avx512_vnni", "amx"]
PARITY = """
import random, cases
from torch_ext._library import native
rng = random.Random(0)
for algorithm in ["", *native.algorithms()]:
    native.force_algorithm(algorithm)
    for case in cases.CONVOLUTIONS if algorithm else cases.ALL * 3:
        case(rng)
print(native.target())
"""


@pytest.mark.parametrize("cap", ["generic", "neon_dot", "avx2_vnni", "amx"])
def test_the_cap_picks_the_last_supported_target_up_to_it(cap):
    expected = [name for name in ORDER[: ORDER.index(cap) + 1] if name in native.targets()][-1]
    output = run_python(
        "import runpy; runpy.run_module('torch_ext', run_name='__main__')", TORCH_EXT_ISA=cap, TORCH_EXT_STRICT="1"
    ).stdout
    assert f"in use:   {expected}\n" in output
    assert "strict:   on" in output


def test_an_unknown_cap_is_an_error():
    assert "TORCH_EXT_ISA is 'avx3'" in run_python("import torch_ext", check=False, TORCH_EXT_ISA="avx3").stderr


def check_primitives(name, folder, compiler=("c++",), runner=()):
    # The target's own lines up to its simd header, and then the checks in place of the kernels.
    prelude = (ROOT / f"csrc/kernels/targets/{name}.cpp").read_text().split("// The simd header comes first")[0]
    (folder / "check.cpp").write_text(
        f'{prelude}#include "{ROOT}/tests/core/simd_check.h"\nint main() {{ return torch_ext::{name}::check(); }}\n'
    )
    own = (setup.PORTABLE_TARGETS | setup.X86_TARGETS | setup.ARM_TARGETS)[name]
    flags = [*setup.FLAGS, "-O1", *own.split()]
    subprocess.run([*compiler, *flags, folder / "check.cpp", "-o", folder / "check"], cwd=ROOT, check=True)
    result = subprocess.run([*runner, folder / "check"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("name", TARGETS)
def test_each_simd_primitive_matches_its_scalar_definition(name, tmp_path):
    check_primitives(name, tmp_path)


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="needs g++-aarch64-linux-gnu and qemu-user")
@pytest.mark.parametrize("name", setup.ARM_TARGETS)
@pytest.mark.slow
def test_arms_primitives_under_emulation(name, tmp_path):
    check_primitives(name, tmp_path, ["aarch64-linux-gnu-g++", "-static"], ["qemu-aarch64", "-cpu", "neoverse-n1"])


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user on x86-64"
)
@pytest.mark.parametrize(("cpu", "expected"), [("Nehalem", "sse"), ("Haswell", "avx2")])
@pytest.mark.slow
def test_older_cpus_pick_their_target_and_pass_parity(cpu, expected):
    # An inherited OPENBLAS_CORETYPE could send NumPy into instructions that this CPU lacks.
    settings = {"TORCH_EXT_ISA": "", "OMP_NUM_THREADS": "1", "OPENBLAS_CORETYPE": cpu}
    assert run_python(PARITY, prefix=["qemu-x86_64", "-cpu", cpu], **settings).stdout.strip() == expected


@pytest.mark.slow
@pytest.mark.parametrize(("build", "tool"), [("aarch64", "aarch64-linux-gnu-g++"), ("clang", "clang++")])
def test_the_core_builds_without_warnings_and_passes_parity(build, tool):
    if not shutil.which(tool):
        pytest.skip(f"needs {tool}")
    subprocess.run([sys.executable, "-m", "tests.core.run", build], cwd=ROOT, check=True)
