"""`linear`, `mm`, `addmm`, `matmul`, `baddbmm` and `einsum`: a linear layer for a constant matrix, or else `matmul`."""

import math
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._fx import nodes
from torch_ext._fx.einsum import contraction
from torch_ext._fx.facts import facts
from torch_ext._fx.nodes import require
from torch_ext._ir import engine
from torch_ext._library import ops
from torch_ext._lowering import images
from torch_ext._lowering.activations import ADD, MUL

aten = torch.ops.aten


def is_plain_linear(weight: Any, bias: Any) -> bool:
    is_matrix = engine.is_supported(weight) and isinstance(weight, Tensor) and weight.dim() == 2
    return is_matrix and (bias is None or (isinstance(bias, Tensor) and bias.shape == weight.shape[:1]))


def _linear_layer(node: fx.Node) -> fx.Node | None:
    source, weight, bias = nodes.arguments(node).values()
    nodes.require_dtype(node, torch.float32)
    if not is_plain_linear(weight, bias):
        return None
    facts(node).linear = True
    if len(nodes.shape(node)) != 4 or not nodes.has_sure_rank(node) or weight.dtype != torch.float32:
        return _linear(node, source, weight, bias)
    sizes = [nodes.shape(node)[dim] for dim in images.TO_FIRST]
    fields = {"weight": weight[:, :, None, None], "bias": bias, "groups": 1, "stride": [1, 1], "dilation": [1, 1]}
    conv = engine.add(node, "conv", [images.permuted(node, source, images.TO_FIRST)], sizes, **fields, padding=[0] * 4)
    return images.permuted(node, conv, images.TO_LAST)


def _linear(like: fx.Node, source: fx.Node, weight: Tensor, bias: Tensor | None = None) -> fx.Node:
    layer = engine.add(like, "linear", [source], (*nodes.shape(source)[:-1], len(weight)), weight=weight, bias=bias)
    facts(layer).channels_last = False
    return layer


def _is_weight(value: Any) -> bool:
    return isinstance(value, Tensor) and engine.is_float(value) and value.dim() == 2 and value.numel() > 0


def _permuted(like: fx.Node, value: Any, labels: str, wanted: str) -> Any:
    order = [labels.index(each) for each in wanted]
    sizes = [nodes.sizes(value)[dim] for dim in order]
    return (
        value if labels == wanted else nodes.add_helper(like, aten.permute.default, value, order, sizes=sizes, of=value)
    )


def _merged(like: fx.Node, value: Any, start: int, count: int) -> Any:
    """`count` dimensions as one."""
    old = nodes.sizes(value)
    sizes = (*old[:start], math.prod(old[start : start + count]), *old[start + count :])
    if count == 1:
        return value
    view = (
        (aten.flatten.using_ints, value, start, start + count - 1) if count else (aten.unsqueeze.default, value, start)
    )
    return nodes.add_helper(like, *view, sizes=sizes, of=value)


def _unmerged(like: fx.Node, value: fx.Node, dim: int, model: Any, start: int, count: int) -> fx.Node:
    """Dimension `dim` as `count` of the model's, from `start` on."""
    if count == 1:
        return value
    old = nodes.shape(value)
    sizes = (*old[:dim], *nodes.sizes(model)[start : start + count], *old[dim + 1 :])
    parts = [nodes.size_of(like, model, start + index) for index in range(count)]
    view = (aten.unflatten.int, value, dim, parts) if count else (aten.select.int, value, dim, 0)
    return nodes.add_helper(like, *view, sizes=sizes, of=value)


def _matmul(like: fx.Node, a: Any, b: Any, batch: Any) -> fx.Node:
    product = engine.add(like, "matmul", [a, b], (*batch, nodes.sizes(a)[-2], nodes.sizes(b)[-1]))
    facts(product).channels_last = False
    return product


def _single_operator(like: fx.Node, a: Any, b: Any) -> fx.Node:
    """It takes float64 too, and so serves operands whose dtype another call could change."""
    nodes.require_dtype(like, torch.float32, torch.float64)
    rank = len(nodes.shape(a))
    require(
        rank == len(nodes.shape(b)) >= 3 and nodes.shape(a)[:-2] == nodes.shape(b)[:-2],
        "it is neither in float32 in every call, nor a batch of matrices",
    )
    flat = [_merged(like, each, 0, rank - 2) for each in (a, b)]
    product = nodes.add(like, ops.bmm.default, *flat, sizes=(nodes.shape(flat[0])[0], *nodes.shape(like)[-2:]))
    return _unmerged(like, product, 0, a, 0, rank - 2)


def _product(like: fx.Node, a: Any, b: Any) -> fx.Node:
    nodes.require_sure_rank(a, b)
    if _is_weight(b):  # it makes the dtype sure, since a call with another would raise
        return _linear(like, a, b.t())
    if not (engine.is_float(a) and engine.is_float(b)):
        return _single_operator(like, a, b)
    left, right = len(nodes.sizes(a)), len(nodes.sizes(b))
    batch = nodes.shape(like)[: len(nodes.shape(like)) - (left > 1) - (right > 1)]
    product = _matmul(
        like, a if left > 1 else _merged(like, a, 0, 0), b if right > 1 else _merged(like, b, 1, 0), batch
    )
    product = product if right > 1 else _unmerged(like, product, len(batch) + 1, b, 0, 0)
    return product if left > 1 else _unmerged(like, product, len(batch), a, 0, 0)


def _added(like: fx.Node, product: fx.Node, term: Any, alpha: Any = 1) -> fx.Node:
    return nodes.add_helper(like, ADD, product, term, alpha=alpha, sizes=nodes.shape(like), of=product)


def _added_product(node: fx.Node) -> fx.Node:
    """beta * term + alpha * (a @ b)"""
    term, a, b, beta, alpha = nodes.arguments(node).values()
    require(not nodes.among([beta, alpha]) and alpha != 0, "it scales by a size, or by zero")
    require(nodes.among([a, b]), "it multiplies two constants")
    require(not beta or engine.is_float(term), "what it adds may have another dtype in another call")
    result = _product(node, a, b)
    if alpha != 1:
        result = nodes.add_helper(node, MUL, result, float(alpha), sizes=nodes.shape(node), of=result)
    return _added(node, result, term, beta) if beta else result  # PyTorch ignores a term times zero, NaNs included


def _computed_linear(node: fx.Node) -> fx.Node:
    source, weight, bias = nodes.arguments(node).values()
    engine.require_float(source, weight, *([] if bias is None else [bias]))
    require(len(nodes.sizes(weight)) == 2, "its weight is no matrix")
    product = _product(node, source, weight.t() if isinstance(weight, Tensor) else _permuted(node, weight, "oi", "io"))
    return product if bias is None else _added(node, product, bias)


def _einsum(node: fx.Node) -> fx.Node:
    equation, operands, _ = nodes.arguments(node).values()
    nodes.require_sure_rank(*operands)
    found = contraction(equation, [nodes.sizes(each) for each in operands])
    if found is None:
        raise nodes.Unsupported("it is no matrix multiplication of two operands")
    a, b = operands
    if isinstance(a, Tensor):
        a, b, found = b, a, found.swapped()
    batch, rows, summed, columns = found.batch, found.rows, found.summed, found.columns
    if _is_weight(b) and len(summed) == len(columns) == 1:
        result = _linear(
            node, _permuted(node, a, found.left, rows + summed), b if found.right == columns + summed else b.t()
        )
    else:
        engine.require_float(a, b)
        a, b = (
            _permuted(node, a, found.left, batch + rows + summed),
            _permuted(node, b, found.right, batch + summed + columns),
        )
        start = len(batch)
        left = _merged(node, _merged(node, a, start + len(rows), len(summed)), start, len(rows))
        right = _merged(node, _merged(node, b, start + len(summed), len(columns)), start, len(summed))
        result = _matmul(node, left, right, nodes.sizes(a)[:start])
        result = _unmerged(node, result, start + 1, b, start + len(summed), len(columns))
        result = _unmerged(node, result, start, a, start, len(rows))
    return _permuted(node, result, batch + rows + columns, found.result)


LINEAR_RULES: nodes.Rules = {aten.linear.default: _linear_layer}
RULES: nodes.Rules = {
    **dict.fromkeys(
        (aten.mm.default, aten.bmm.default, aten.matmul.default), lambda node: _product(node, *node.kwargs.values())
    ),
    **dict.fromkeys((aten.addmm.default, aten.baddbmm.default), _added_product),
    aten.linear.default: _computed_linear,
    aten.einsum.default: _einsum,
}
