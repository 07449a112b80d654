"""Lowers `mm`, `addmm`, `matmul`, `baddbmm` and `einsum`: to a linear layer for a constant matrix, or else to `bmm`."""

import math
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._passes import epilogues, nodes, steps
from torch_ext._passes.activations import ADD, MUL
from torch_ext._passes.einsum import contraction
from torch_ext._passes.lower import lower_batched_product
from torch_ext._passes.nodes import require
from torch_ext._passes.steps import add_helper

aten = torch.ops.aten
RESHAPES = (aten.reshape.default, aten.reshape_as.default, aten.flatten.using_ints, aten.unflatten.int)


def _is_weight(value: Any) -> bool:
    return isinstance(value, Tensor) and steps.is_float(value) and value.dim() == 2 and value.numel() > 0


def _is_bias(value: Any, layer: Any) -> bool:
    return isinstance(value, Tensor) and steps.is_float(value) and value.shape == nodes.shape(layer)[-1:]


def _require_operands(node: fx.Node, a: Any, b: Any) -> None:
    """A weight makes the dtype sure, since a call with another would raise."""
    nodes.require_dtype(node, torch.float32)
    nodes.require_sure_rank(a, b)
    require(nodes.sizes(a) and nodes.sizes(b), "it multiplies by a scalar")
    if not _is_weight(b):
        steps.require_float(a, b)


def _permuted(like: fx.Node, value: Any, labels: str, wanted: str) -> Any:
    order = [labels.index(each) for each in wanted]
    sizes = [nodes.sizes(value)[dim] for dim in order]
    return value if labels == wanted else add_helper(like, aten.permute.default, value, order, sizes=sizes)


def _merged(like: fx.Node, value: Any, start: int, count: int) -> Any:
    """`count` dimensions as one."""
    old = nodes.sizes(value)
    sizes = (*old[:start], math.prod(old[start : start + count]), *old[start + count :])
    if count == 0:
        return add_helper(like, aten.unsqueeze.default, value, start, sizes=sizes)
    return (
        value if count == 1 else add_helper(like, aten.flatten.using_ints, value, start, start + count - 1, sizes=sizes)
    )


def _unmerged(like: fx.Node, value: fx.Node, dim: int, model: Any, start: int, count: int) -> fx.Node:
    """Dimension `dim` as `count` of the model's, from `start` on."""
    if count == 1:
        return value
    old, parts = nodes.shape(value), nodes.sizes(model)[start : start + count]
    sizes = (*old[:dim], *parts, *old[dim + 1 :])
    if count == 0:
        return add_helper(like, aten.select.int, value, dim, 0, sizes=sizes)
    given = [
        int(size) if nodes.is_fixed(size) else _size_of(like, model, start + index) for index, size in enumerate(parts)
    ]
    return add_helper(like, aten.unflatten.int, value, dim, given, sizes=sizes)


def _size_of(like: fx.Node, value: fx.Node, dim: int) -> fx.Node:
    size = add_helper(like, aten.sym_size.int, value, dim)
    size.meta |= {"type": int, "dtype": None}
    return size


def _linear(like: fx.Node, source: fx.Node, weight: Any, bias: Tensor | None = None) -> fx.Node:
    """`weight` is outputs by inputs, as Linear's is."""
    leading = len(nodes.shape(source)) - 1
    rows = _merged(like, source, 0, leading) if leading > 2 else source  # the engine would take it for an image
    sizes = (*nodes.shape(rows)[:-1], nodes.sizes(weight)[0])
    step = steps.add_step(like, "linear", [rows], sizes, weight=weight, bias=bias)
    return step if rows is source else _unmerged(like, step, 0, source, 0, leading)


def _transposed(like: fx.Node, weight: Tensor) -> fx.Node:
    """A view that each call takes, since a late pass may make no constant."""
    return add_helper(like, aten.t.default, weight, sizes=weight.shape[::-1])


def _batched(like: fx.Node, a: Any, b: Any, batch: int, rows: int, summed: int) -> fx.Node:
    """Of `a` as batch, rows and summed dimensions, and `b` as batch, summed and columns. The numbers count those."""
    columns = len(nodes.sizes(b)) - batch - summed
    left = _merged(like, _merged(like, a, batch + rows, summed), batch, rows)
    right = _merged(like, _merged(like, b, batch + summed, columns), batch, summed)
    if not batch:
        left, right = (_merged(like, each, 0, 0) for each in (left, right))
    sizes = (*nodes.sizes(left)[:-1], nodes.sizes(right)[-1])
    product = lower_batched_product(nodes.add(like, aten.matmul.default, left, right, sizes=sizes))
    product = product if batch else _unmerged(like, product, 0, a, 0, 0)
    return _unmerged(like, _unmerged(like, product, batch + 1, b, batch + summed, columns), batch, a, batch, rows)


def _product(like: fx.Node, a: Any, b: Any) -> fx.Node:
    _require_operands(like, a, b)
    if _is_weight(b):
        return _linear(like, a, _transposed(like, b))
    left, right = nodes.sizes(a), nodes.sizes(b)
    require(len(right) > 1, "it multiplies by a vector")
    if len(right) == 2:
        return _batched(like, a, b, 0, len(left) - 1, 1)
    require(left[:-2] == right[:-2], "its batch is broadcast")
    return _batched(like, a, b, len(left) - 2, 1, 1)


def _added_product(node: fx.Node) -> fx.Node:
    """beta * term + alpha * (a @ b)"""
    term, a, b, beta, alpha = nodes.arguments(node).values()
    require(not nodes.among([beta, alpha]) and alpha != 0, "it scales by a size, or by zero")
    require(nodes.among([a, b]), "it multiplies two constants")
    if _is_weight(b) and _is_bias(term, node) and beta == alpha == 1:
        _require_operands(node, a, b)
        return _linear(node, a, _transposed(node, b), term)
    require(not beta or steps.is_float(term), "what it adds need not be a float32 array in every call")
    result = _product(node, a, b)
    if alpha != 1:
        result = add_helper(node, MUL, result, float(alpha), sizes=nodes.shape(node))
    if beta == 0:  # PyTorch then ignores the term, NaNs included
        return result
    return add_helper(node, ADD, result, term, alpha=beta, sizes=nodes.shape(node))


def _einsum(node: fx.Node) -> fx.Node:
    equation, operands, _ = nodes.arguments(node).values()
    nodes.require_sure_rank(*operands)
    found = contraction(equation, [nodes.sizes(each) for each in operands])
    if found is None:
        raise nodes.Leave("it is no matrix multiplication of two operands")
    a, b = operands
    if isinstance(a, Tensor):
        a, b, found = b, a, found.swapped()
    batch, rows, summed, columns = found.batch, found.rows, found.summed, found.columns
    if _is_weight(b) and len(summed) == len(columns) == 1:
        _require_operands(node, a, b)
        weight = b if found.right == columns + summed else _transposed(node, b)
        result = _linear(node, _permuted(node, a, found.left, rows + summed), weight)
    else:
        steps.require_float(node, a, b)
        require(rows and columns, "it multiplies by a vector")
        a, b = (
            _permuted(node, a, found.left, batch + rows + summed),
            _permuted(node, b, found.right, batch + summed + columns),
        )
        result = _batched(node, a, b, len(batch), len(rows), len(summed))
    return _permuted(node, result, batch + rows + columns, found.result)


def _as_bias(node: fx.Node) -> fx.Node | None:
    layer, term, alpha = nodes.arguments(node).values()
    is_open = nodes.calls(layer, steps.engine_step) and epilogues.is_open(layer, node, ["linear"], "bias", "residual")
    return steps.extended(layer, node, bias=term) if is_open and alpha == 1 and _is_bias(term, layer) else None


def _without_flattening(node: fx.Node) -> fx.Node | None:
    """`addmm` and batch norm take two dimensions, so models flatten their tokens around them. The engine need not."""
    layer, sizes = nodes.first_input(node), nodes.shape(node)
    if not nodes.calls(layer, steps.engine_step, aten.batch_norm.default) or len(layer.users) > 1:
        return None
    flat: Any = layer.kwargs["inputs"][0] if layer.target is steps.engine_step else nodes.first_input(layer)
    if not nodes.calls(flat, *RESHAPES) or len(sizes) != 3 or nodes.shape(layer)[1:] != sizes[2:]:
        return None
    source = nodes.first_input(flat)
    if not nodes.has_sure_rank(source) or nodes.shape(source) != (*sizes[:2], nodes.shape(flat)[-1]):
        return None
    if layer.target is steps.engine_step:
        return nodes.add(layer, steps.engine_step, **{**layer.kwargs, "inputs": [source]}, sizes=sizes)
    if not nodes.is_ours(source) or not steps.is_float(source):
        return None
    return steps.add_step(layer, "pass", [source], sizes, **epilogues.batch_norm_fields(layer))


RULES: dict[Any, nodes.Rule] = {
    **dict.fromkeys((aten.mm.default, aten.matmul.default), lambda node: _product(node, *node.kwargs.values())),
    **dict.fromkeys((aten.addmm.default, aten.baddbmm.default), _added_product),
    aten.einsum.default: _einsum,
    ADD: _as_bias,
    **dict.fromkeys(RESHAPES, _without_flattening),
}
