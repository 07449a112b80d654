"""Loads the operators, after making sure that they were built for this PyTorch."""

import os
from pathlib import Path

import torch

from torch_ext._torch_compat import storage_address

LIBRARY_PATH = Path(__file__).with_name("libtorch_ext.so")
_REBUILD = "pip install --no-build-isolation --force-reinstall --no-deps --no-cache-dir <torch_ext source>"


def _load() -> None:
    stamp = LIBRARY_PATH.with_name("torch_version.txt")
    if not stamp.exists():
        raise ImportError(f"torch_ext is not built. Run `make build` in its checkout, or: {_REBUILD}")
    built_for, running = stamp.read_text().strip(), ".".join(torch.__version__.split(".")[:2])
    if built_for != running:
        raise ImportError(
            f"torch_ext was built for torch {built_for}, but torch {running} is installed, and PyTorch's ABI "
            f"changes with each minor release. Install torch=={built_for}.*, or rebuild: {_REBUILD}"
        )
    torch.ops.load_library(str(LIBRARY_PATH))


_load()

from torch_ext import _C as native  # noqa: E402  (it links the library that was just checked)

native.target()  # reads TORCH_EXT_ISA, and raises if it names no target
_slice = torch.UntypedStorage(2)[:1]
native.recognize_slices_like(storage_address(_slice))
ops = torch.ops.torch_ext
for _check in (ops.check_sizes, ops.check_dtype, ops.check_layout):
    torch.fx.node.has_side_effect(_check.default)
# GNU OpenMP hangs in a child whose parent had a pool, and we may have started one where PyTorch would not have.
os.register_at_fork(before=native.release_threads)
