"""Builds the operator library and the Python module with ninja: in parallel, and only what changed.

TORCH_EXT_TARGETS lists the targets to build, or is "all"; generic always is. TORCH_EXT_CXXFLAGS adds flags, and
TORCH_EXT_BUILD_DIR keeps the objects of such a build apart.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils.cpp_extension import BuildExtension, include_paths, library_paths

AVX2 = "-mavx2 -mfma"
AVX512 = f"{AVX2} -mavx512f -mavx512dq -mavx512bw -mavx512vl -mbmi2 -mprfchw"
X86_TARGETS = {
    "sse": "-msse4.2",
    "avx2": AVX2,
    "avx2_vnni": f"{AVX2} -mavxvnni",
    "avx512": AVX512,
    "avx512_vnni": f"{AVX512} -mavx512vnni",
}
# GCC's first scheduling pass hoists a whole step's loads, which leaves too few registers for the tile.
ARM_TARGETS = {"neon": "-fno-schedule-insns", "neon_dot": "-fno-schedule-insns -march=armv8.2-a+dotprod"}
MACHINES = {"x86_64": X86_TARGETS, "aarch64": ARM_TARGETS}
# Only tests run `emulated`, so it is built for compile time, and only when it is asked for.
PORTABLE_TARGETS = {"generic": "", "emulated": "-O1 -fno-inline -Wno-psabi"}

# No contraction: results must not depend on where the compiler finds an FMA. int8 sums wrap on purpose.
FLAGS = "-std=c++20 -Icsrc -fPIC -fvisibility=hidden -ffp-contract=off -fwrapv -Wall -Wextra"
LIBRARY, MODULE = "torch_ext.libtorch_ext", "torch_ext._C"
# pip puts ninja beside Python, which is on the PATH only in an activated environment.
NINJA = shutil.which("ninja", path=sysconfig.get_path("scripts")) or "ninja"
TORCH_MINOR = ".".join(torch.__version__.split(".")[:2])


def target_flags(machine: str = platform.machine()) -> dict[str, str]:
    known = PORTABLE_TARGETS | MACHINES.get(machine, {})
    wanted = os.environ.get("TORCH_EXT_TARGETS", ",".join(set(known) - {"emulated"})).split(",")
    return {name: flags for name, flags in known.items() if name in (*wanted, "generic") or wanted == ["all"]}


def source_flags(machine: str = platform.machine()) -> dict[Path, str]:
    """Every source and its own flags, the slowest to compile first."""
    flags = {Path(f"csrc/kernels/targets/{name}.cpp"): f"-O2 {isa}" for name, isa in target_flags(machine).items()}
    includes = [*include_paths(), sysconfig.get_path("include")]
    abi = int(torch.compiled_with_cxx11_abi())
    with_torch = f"-O2 -ftree-vectorize -fopenmp -D_GLIBCXX_USE_CXX11_ABI={abi} " + shlex.join(
        f"-isystem{path}" for path in includes
    )
    flags |= dict.fromkeys(sorted(Path("csrc/bindings").glob("*.cpp")), with_torch)
    flags |= dict.fromkeys(sorted(Path("csrc/engine").glob("*.cpp")), "-O2")
    return flags | dict.fromkeys(sorted([*Path("csrc/base").glob("*.cpp"), *Path("csrc/ops").rglob("*.cpp")]), "-O3")


def run_ninja(directory: Path, sources: dict[Path, str], links: dict[str, tuple[list[str], str]]) -> None:
    """Compiles `sources`, and makes each of `links` from its inputs and flags. All paths are under `directory`."""
    compiler, extra = os.environ.get("CXX", "c++"), os.environ.get("TORCH_EXT_CXXFLAGS", "")
    lines = [
        f"builddir = {directory}",
        f"rule compile\n  command = {compiler} {FLAGS} $flags {extra} -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d\n  deps = gcc\n  description = $in",
        f"rule link\n  command = {compiler} $in -o $out $flags {extra}\n  description = $out",
    ]
    for source, flags in sources.items():
        lines.append(f"build {directory}/{source}.o: compile {source}\n  flags = {flags}")
    for output, (inputs, flags) in links.items():
        lines.append(
            f"build {directory}/{output}: link {' '.join(f'{directory}/{name}' for name in inputs)}\n  flags = {flags}"
        )
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "build.ninja").write_text("\n".join(lines) + "\n")
    jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
    subprocess.run([NINJA, "-f", directory / "build.ninja", "-j", jobs], check=True)


class NinjaBuild(BuildExtension):
    """PyTorch's own build gives all sources one set of flags; here each target has its own."""

    def build_extensions(self) -> None:
        directory = Path(os.environ.get("TORCH_EXT_BUILD_DIR", "build/release"))
        sources, module = source_flags(), "csrc/bindings/python_module.cpp.o"
        objects = [name for source in sources if (name := f"{source}.o") != module]
        # The operator library links no Python, so that a C++ program can load it.
        torch_libraries = shlex.join(f"-L{path}" for path in library_paths()) + " -ltorch_cpu -lc10 -fopenmp"
        library_flags = f"-shared -Wl,-soname,libtorch_ext.so -Wl,-rpath,'$$ORIGIN/../torch/lib' {torch_libraries}"
        module_flags = "-shared -Wl,-rpath,'$$ORIGIN'"
        run_ninja(
            directory,
            sources,
            {"libtorch_ext.so": (objects, library_flags), "_C.so": ([module, "libtorch_ext.so"], module_flags)},
        )
        for extension in self.extensions:
            output = Path(self.get_ext_fullpath(extension.name))
            output.parent.mkdir(parents=True, exist_ok=True)
            self.copy_file(str(directory / f"{extension.name.split('.')[-1]}.so"), str(output))

    def run(self) -> None:
        super().run()
        Path(self.get_ext_fullpath(LIBRARY)).with_name("torch_version.txt").write_text(TORCH_MINOR)

    def get_ext_filename(self, ext_name: str) -> str:
        name = super().get_ext_filename(ext_name)
        return name.split(".")[0] + ".so" if ext_name.endswith("libtorch_ext") else name


if __name__ == "__main__":
    setup(
        ext_modules=[Extension(LIBRARY, []), Extension(MODULE, [])],
        cmdclass={"build_ext": NinjaBuild},
        # ATen's ABI changes with each minor release.
        install_requires=[f"torch=={TORCH_MINOR}.*"],
    )
