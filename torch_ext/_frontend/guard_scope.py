"""The names that the code of a guard may use."""

import functools
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from torch_ext import _torch_compat as compat


def tensor_kind(tensor: Tensor) -> tuple[Any, ...]:
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.dtype, tensor.dim(), tensor.requires_grad, tensor.is_cpu, tensor.layout, tensor.is_nested, is_lazy


def process_state() -> tuple[Any, ...]:
    """What a trace depends on. Neither the thread count nor inference mode changes an operator."""
    modes = torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()
    return *modes, *compat.function_modes()


def scope_of(local_names: dict[str, Any], global_names: dict[str, Any]) -> dict[str, Any]:
    ours = {"L": local_names, "G": global_names, "tensor_kind": tensor_kind, "process_state": process_state}
    return {**compat.symbolic_shapes.SYMPY_INTERP, **compat.guard_scope(), "inputs": set(), **ours}


@functools.lru_cache(maxsize=4096)
def compiled(code: str, mode: str = "eval") -> CodeType:
    return compile(code, "<guard>", mode)


def value_of(code: str, scope: dict[str, Any], **variables: Any) -> Any:
    return eval(compiled(code), scope, variables)
