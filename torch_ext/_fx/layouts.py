"""How tensors lie in memory."""

import dataclasses
import functools
from collections import UserString
from collections.abc import Mapping, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor

from torch_ext._torch_compat import hints_of, pytree, storage_address

Order = tuple[int, ...]  # the dimensions, outermost in memory first


def tensors_in(structure: Any) -> list[Tensor]:
    if isinstance(structure, Tensor):  # the usual case, for which a walk is slow
        return [structure]
    return [leaf for leaf in pytree.tree_leaves(structure) if isinstance(leaf, Tensor)]


def tensors_anywhere_in(value: Any) -> list[Tensor]:
    """In any mapping, sequence or dataclass, and not only in those that PyTorch knows."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        items = list(value.values())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = [getattr(value, each.name, None) for each in dataclasses.fields(value)]
    elif isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | range | UserString):
        items = list(value)
    else:
        items = [] if pytree.tree_is_leaf(value) else pytree.tree_leaves(value)
    return [tensor for item in items for tensor in tensors_anywhere_in(item)]


def known_size(size: Any) -> int:
    """What a size was in the example."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def _general_size(size: Any) -> int:
    """What it would have been if each size of 0 or 1 that is free to vary had been 2."""
    if not isinstance(size, torch.SymInt):
        return size
    hints, expression = hints_of(size.node.shape_env), size.node.expr
    return _value_at(expression, frozenset((each, max(2, hints.get(each, 2))) for each in expression.free_symbols))


@functools.lru_cache(maxsize=1024)
def _value_at(expression: Any, values: frozenset[tuple[Any, int]]) -> int:
    return int(expression.xreplace({symbol: sympy.Integer(value) for symbol, value in values}))


def memory_order(tensor: Tensor) -> Order:
    dims = tuple(range(tensor.dim()))
    if tensor.layout != torch.strided:
        return dims
    steps = list(map(_general_size, tensor.stride()))
    strides = {dim: steps[dim] for dim, size in enumerate(tensor.shape) if _general_size(size) > 1}
    for order in (dims, (0, *dims[2:], 1)):  # a dimension of size 1 fits anywhere
        found = [strides[dim] for dim in order if dim in strides]
        if 0 in found or found == sorted(found, reverse=True):
            return order
    return tuple(sorted(dims, key=lambda dim: (-steps[dim], dim not in strides)))


def lies_in(tensor: Any, order: Order) -> bool:
    """True if a real tensor's strides agree with this order."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.dim() != len(order):
        return False
    strides = [tensor.stride(dim) for dim in order if tensor.size(dim) > 1]
    return not tensor.numel() or strides == sorted(strides, reverse=True)


def storages(value: Any) -> set[int]:
    return {storage_address(tensor.untyped_storage()) for tensor in tensors_in(value) if tensor.layout == torch.strided}


def orders_of(tensors: list[Tensor]) -> tuple[Order, ...]:
    """Contiguous is the usual case, and is spelt () for any rank."""
    return tuple(() if tensor.is_contiguous() else memory_order(tensor) for tensor in tensors)


def in_order(value: Any, order: Order | None) -> Any:
    if order is None or len(order) != value.dim():
        return value
    return value.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def orders_if_separate(outputs: list[Any], inputs: list[Tensor]) -> list[Order | None] | None:
    """None if an output shares memory with another or with an input, which a copy into its order would end."""
    tensors = [output for output in outputs if isinstance(output, Tensor)]
    if len(storages(tensors) - storages(inputs)) < len(tensors):
        return None
    return [memory_order(output) if isinstance(output, Tensor) else None for output in outputs]


def identity_of(tensor: Tensor) -> Any:
    """Equal for views of the same elements, for as long as those live."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return id(tensor)
    return *storages(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
