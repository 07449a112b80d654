"""The names that the code of a guard may use."""

import functools
import math
import sys
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from torch_ext import _torch_compat as compat


def tensor_kind(tensor: Tensor) -> tuple[Any, ...]:
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.dtype, tensor.dim(), tensor.requires_grad, tensor.is_cpu, tensor.layout, tensor.is_nested, is_lazy


def strides_of(tensor: Tensor) -> Any:
    """PyTorch counts a size of 0 as 1 in strides, and conditions that were traced on a larger tensor do not."""
    if tensor.numel() or not tensor.is_contiguous():
        return tensor.stride()
    return [math.prod(tensor.shape[dim + 1 :]) for dim in range(tensor.dim())]


def process_state() -> tuple[Any, ...]:
    """What a trace depends on. Neither the thread count nor inference mode changes an operator."""
    modes = torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()
    return *modes, *compat.function_modes()


def scope_of(local_names: dict[str, Any], global_names: dict[str, Any]) -> dict[str, Any]:
    ours = {"L": local_names, "G": global_names} | {x.__name__: x for x in (tensor_kind, strides_of, process_state)}
    return {**compat.symbolic_shapes.SYMPY_INTERP, **compat.guard_scope(), "inputs": set(), **ours}


def is_importable(function: Any) -> bool:
    """True if its module holds it under its name, bare or behind a cache."""
    held = getattr(sys.modules.get(function.__module__), function.__name__, None)
    return held is function or (hasattr(held, "cache_info") and getattr(held, "__wrapped__", None) is function)


def imported(module: str, name: str) -> str:
    """Code by which a guard reaches a global of any module."""
    return f"G['__builtins__']['__import__']({module!r}, fromlist='*').{name}"


@functools.lru_cache(maxsize=4096)
def compiled(code: str, mode: str = "eval") -> CodeType:
    return compile(code, "<guard>", mode)


def value_of(code: str, scope: dict[str, Any], **variables: Any) -> Any:
    return eval(compiled(code), scope, variables)
