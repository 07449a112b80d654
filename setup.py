"""Builds the operator library and the Python module: in parallel, and only what changed.

TORCH_EXT_TARGETS lists the targets to build, or is "all"; generic always is. TORCH_EXT_CXXFLAGS adds flags, and
TORCH_EXT_BUILD_DIR keeps the objects of such a build apart.
"""

import os
import platform
import shlex
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from setuptools import Extension, setup
from torch.utils.cpp_extension import BuildExtension, include_paths, library_paths

AVX2 = "-mavx2 -mfma -mf16c -mprfchw"  # Haswell, which lacks PREFETCHW, takes it for a no-op
AVX512 = f"{AVX2} -mavx512f -mavx512dq -mavx512bw -mavx512vl -mbmi2"
X86_TARGETS = {
    "sse": "-msse4.2",
    "avx2": AVX2,
    "avx2_vnni": f"{AVX2} -mavxvnni",
    "avx512": AVX512,
    "avx512_vnni": f"{AVX512} -mavx512vnni",
    "amx": f"{AVX512} -mavx512vnni -mavx512bf16",
}
# GCC's first scheduling pass hoists a whole step's loads, which leaves too few registers for the tile.
ARM_TARGETS = {"neon": "-fno-schedule-insns", "neon_dot": "-fno-schedule-insns -march=armv8.2-a+dotprod"}
MACHINES = {"x86_64": X86_TARGETS, "aarch64": ARM_TARGETS}
# Only tests run `emulated`, so it is built for compile time, and only when it is asked for.
PORTABLE_TARGETS = {"generic": "", "emulated": "-O1 -fno-inline -Wno-psabi"}

ROOT = Path(__file__).resolve().parent
# No contraction: results must not depend on where the compiler finds an FMA. int8 sums wrap on purpose.
FLAGS = [
    *shlex.split("-std=c++20 -fPIC -fvisibility=hidden -ffp-contract=off -fwrapv -Wall -Wextra"),
    f"-I{ROOT}/csrc",
    f"-ffile-prefix-map={ROOT}/=",
]
LIBRARY, MODULE = "torch_ext.libtorch_ext", "torch_ext._C"
TORCH_MINOR = ".".join(torch.__version__.split(".")[:2])


def target_flags(machine: str = platform.machine()) -> dict[str, str]:
    known = PORTABLE_TARGETS | MACHINES.get(machine, {})
    wanted = os.environ.get("TORCH_EXT_TARGETS", "").replace(",", " ").split() or set(known) - {"emulated"}
    names = ["all", *PORTABLE_TARGETS, *X86_TARGETS, *ARM_TARGETS]  # one list may serve several machines
    if unknown := sorted(set(wanted) - set(names)):
        raise ValueError(f"TORCH_EXT_TARGETS names {', '.join(unknown)}, but the choices are {', '.join(names)}")
    return {name: flags for name, flags in known.items() if name in (*wanted, "generic") or "all" in wanted}


class Group(NamedTuple):
    """Sources that share their flags."""

    sources: list[Path]
    flags: str


def _sources(*folders: str) -> list[Path]:
    return sorted(source for folder in folders for source in Path("csrc", folder).rglob("*.cpp"))


def core_groups(machine: str = platform.machine()) -> dict[str, Group]:
    """All that builds without torch, the slowest to compile first."""
    targets = target_flags(machine).items()
    kernels = {name: Group([Path(f"csrc/kernels/targets/{name}.cpp")], f"-O2 {isa}") for name, isa in targets}
    return kernels | {"engine": Group(_sources("engine"), "-O2"), "ops": Group(_sources("base", "ops"), "-O3")}


def bindings() -> Group:
    includes = shlex.join(f"-isystem{path}" for path in (*include_paths(), sysconfig.get_path("include")))
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    # Some of PyTorch's classes have other members without NDEBUG than they have in its libraries.
    return Group(_sources("bindings"), f"-O2 -DNDEBUG -ftree-vectorize {abi} {includes}")


class GroupedBuild(BuildExtension):
    """PyTorch's build gives all the sources of a call one set of flags, so each group is a call of its own."""

    def initialize_options(self) -> None:
        super().initialize_options()
        self.build_temp = os.environ.get("TORCH_EXT_BUILD_DIR", "build/release")
        self.cxx = shlex.split(os.environ.get("CXX", "c++"))
        self.extra_flags = shlex.split(os.environ.get("TORCH_EXT_CXXFLAGS", ""))

    def compile(self, groups: dict[str, Group]) -> list[str]:
        # Python's own flags differ between distributions, and some would slow the kernels.
        self.compiler.set_executables(compiler_so=self.cxx)
        self.compiler.set_include_dirs([])

        def objects_of(name: str) -> list[str]:
            flags = [*FLAGS, *shlex.split(groups[name].flags), *self.extra_flags]
            sources = list(map(str, groups[name].sources))
            return self.compiler.compile(sources, f"{self.build_temp}/{name}", extra_postargs=flags)

        # Ninja runs MAX_JOBS compilers for a group, so only groups of one source may run side by side.
        single = [name for name, group in groups.items() if len(group.sources) == 1]
        with ThreadPoolExecutor(int(os.environ.setdefault("MAX_JOBS", str(len(os.sched_getaffinity(0)))))) as pool:
            objects = list(pool.map(objects_of, single))
        objects += [objects_of(name) for name in groups if name not in single]
        return [path for paths in objects for path in paths]

    def link(self, inputs: list[str], output: Path, flags: str) -> None:
        output.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([*self.cxx, *inputs, "-o", output, *shlex.split(flags), *self.extra_flags], check=True)


class PackageBuild(GroupedBuild):
    def build_extension(self, extension: Extension) -> None:
        if extension.name == MODULE:
            return  # it is made with the library that it links
        library, module = (Path(self.get_ext_fullpath(name)) for name in (LIBRARY, MODULE))
        objects = self.compile(core_groups() | {"bindings": bindings()})
        # The operator library links no Python, so that a C++ program can load it.
        python_object = objects.pop([Path(path).stem for path in objects].index("python_module"))
        libraries = shlex.join(f"-L{path}" for path in library_paths()) + " -ltorch_cpu -lc10"
        self.link(objects, library, f"-shared -Wl,-soname,{library.name} -Wl,-rpath,$ORIGIN/../torch/lib {libraries}")
        self.link([python_object, str(library)], module, "-shared -Wl,-rpath,$ORIGIN")

    def run(self) -> None:
        super().run()
        Path(self.get_ext_fullpath(LIBRARY)).with_name("torch_version.txt").write_text(TORCH_MINOR)

    def get_ext_filename(self, ext_name: str) -> str:
        name = super().get_ext_filename(ext_name)
        return name.split(".")[0] + ".so" if ext_name.endswith("libtorch_ext") else name


if __name__ == "__main__":
    target_flags()  # refuses a misspelt target before anything is compiled
    # pip puts ninja beside Python, which is on the PATH only in an activated environment.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    setup(
        ext_modules=[Extension(LIBRARY, []), Extension(MODULE, [])],
        cmdclass={"build_ext": PackageBuild},
        # ATen's ABI changes with each minor release.
        install_requires=[f"torch=={TORCH_MINOR}.*"],
    )
