"""Turns arguments as users write them into what the operators take. All of it compiles as TorchScript."""

import operator
from typing import Any

import torch
from torch import Tensor

# TorchScript knows no tuple of any length. Eager calls may pass one.
Ints = int | list[int] | tuple[int, int]
Floats = float | list[float]
Padding = str | int | list[int] | tuple[int, int]


@torch.jit.unused
def _eager_int_list(value: Any) -> list[int]:
    if isinstance(value, (list, tuple)):  # Dynamo in torch 2.9 cannot trace `list | tuple`
        return list(value)
    return [operator.index(item) for item in value] if getattr(value, "ndim", 0) else [operator.index(value)]


def int_list(value: Ints) -> list[int]:
    if not torch.jit.is_scripting():
        return _eager_int_list(value)
    if isinstance(value, int):
        return [value]
    if isinstance(value, list):
        return value
    return [value[0], value[1]]


@torch.jit.unused
def _eager_float_list(value: Any) -> list[float]:
    return [float(item) for item in value] if isinstance(value, (list, tuple)) else [float(value)]


def float_list(value: Floats) -> list[float]:
    if not torch.jit.is_scripting():
        return _eager_float_list(value)
    return value if isinstance(value, list) else [value]


def only_value(name: str, value: Ints) -> int:
    values = int_list(value)
    if len(values) != 1:
        raise RuntimeError(f"{name} must hold one value, got {values}")
    return values[0]


def named_padding(op: str, name: str, weight: Tensor, dims: int, strides: list[int], dilations: list[int]) -> list[int]:
    """The padding that "same" or "valid" stands for: all begins, then all ends."""
    if name == "valid":
        return [0] * (2 * dims)
    if name != "same":
        raise RuntimeError(f"{op}: padding must be 'same', 'valid' or numbers, got '{name}'")
    if weight.dim() != dims + 2 or len(dilations) not in (1, dims):
        raise RuntimeError(f"{op}: weight of size {weight.shape} and dilation {dilations} must both be {dims}-D")
    if strides != [1] * len(strides):
        raise RuntimeError(f"{op}: padding='same' needs stride 1, got {strides}")
    totals = [dilations[dim % len(dilations)] * (int(weight.size(dim + 2)) - 1) for dim in range(dims)]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def zero_point_tensor(value: Tensor | int) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(value)


def scale_tensor(value: Tensor | float) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float32)


def deliver(op: str, result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    if out.dtype != result.dtype:
        raise RuntimeError(f"{op}: out must have dtype {result.dtype}, got {out.dtype}")
    if out.shape != result.shape:
        out.resize_(result.shape)
    return out.copy_(result)
