"""Sums, means, extremes and norms along dimensions."""

import operator
from functools import partial
from typing import Any

import torch
from torch import fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import describe
from torch_ext._fx.nodes import require
from torch_ext._ir import engine
from torch_ext._lowering import views
from torch_ext._lowering.elementwise import converted, expression

aten = torch.ops.aten


def _operands(node: fx.Node) -> tuple[Any, list[int]]:
    """The input, and the dimensions that it loses."""
    source, dims = nodes.first_input(node), nodes.arguments(node).get("dim")
    engine.require_supported(source)
    rank = len(nodes.sizes(source))
    require(rank and not nodes.among(dims), "it reduces a scalar")
    require(nodes.dtype(source) not in nodes.NARROW, "it reduces 16-bit floats")
    chosen = [dims] if isinstance(dims, int) else dims or range(rank)
    return source, sorted({dim % rank for dim in chosen})


def _reduced(like: fx.Node, function: str, source: Any, dims: list[int], dtype: Any) -> fx.Node:
    """Each run of adjacent dimensions takes one node, and they keep a size of 1."""
    result = converted(like, source, torch.float32 if dtype.is_floating_point else torch.int64)
    for start in (dim for dim in dims if dim - 1 not in dims):
        count = next(n for n in range(len(dims) + 1) if start + n not in dims)
        reduced = engine.add_glue(like, "reduce", [result], axis=start, count=count, function=function)
        function = "sum" if function == "sum_of_squares" else function
        result = describe(reduced, reduced, dtype=nodes.dtype(result) or result.dtype)
    return result


def _squeezed(node: fx.Node, result: fx.Node, dims: list[int], like: fx.Node | None = None) -> fx.Node:
    for dim in [] if node.kwargs.get("keepdim") else reversed(dims):
        view = views.reshaped(like or node, result, [], dim, 1)
        result = describe(view, view, dtype=nodes.dtype(result))
    return result


def _reduction(function: str, node: fx.Node) -> Any:
    source, dims = _operands(node)
    engine.require_supported(node, dtypes=(torch.float32, torch.int64, torch.int32, torch.bool))
    dtype: Any = nodes.dtype(node)
    require(dtype != torch.bool or function in ("max", "min"), "it adds up truth values")
    result = _reduced(node, function, source, dims, dtype)
    return converted(node, result if function == "cumsum" else _squeezed(node, result, dims), dtype)


def _any_or_all(comparison: str, node: fx.Node) -> fx.Node:
    """By the count of the true values, or of the false ones."""
    source, dims = _operands(node)
    nodes.require_dtype(node, torch.bool)
    counted = expression(node, [source, "truth", 0, "truth", comparison, "integer"], torch.int64)
    count = _squeezed(node, _reduced(node, "sum", counted, dims, torch.int64), dims)
    return expression(node, [count, 0, comparison])


def _with_indices(function: str, node: fx.Node) -> fx.Node | None:
    """`max` and `min` along a dimension have two results, and `argmax` and `argmin` the second of those."""
    source, dims = _operands(node)
    engine.require_supported(source, dtypes=(torch.float32, torch.int64))
    require(node.kwargs["dim"] is not None, "it flattens its input")
    is_pair = nodes.dtype(node) is None
    require(
        not is_pair or all(user.target is operator.getitem for user in node.users), "its results are used as a whole"
    )
    both = engine.add_glue(node, "reduce", [source], axis=dims[0], function=function, indices=True)
    describe(both, both, dtype=None)

    def result(like: fx.Node, index: Any) -> fx.Node:
        return _squeezed(node, nodes.add(like, operator.getitem, both, index), dims, like)

    if not is_pair:
        return result(node, 1)
    for user in list(node.users):
        nodes.replace(user, result(user, user.args[1]))
    node.graph.erase_node(node)
    return None


def _euclidean_norm(node: fx.Node) -> fx.Node:
    source, dims = _operands(node)
    engine.require_supported(node, source, dtypes=(torch.float32,))
    require(node.kwargs.get("ord", node.kwargs.get("p")) == 2, "it is no Euclidean norm")
    total = _reduced(node, "sum_of_squares", source, dims, torch.float32)
    return expression(node, [_squeezed(node, total, dims), "sqrt"])


GLUE: nodes.Rules = {
    **dict.fromkeys([aten.sum.dim_IntList, aten.sum.default], partial(_reduction, "sum")),
    **dict.fromkeys([aten.mean.dim, aten.mean.default], partial(_reduction, "mean")),
    **dict.fromkeys([aten.amax.default, aten.max.default], partial(_reduction, "max")),
    **dict.fromkeys([aten.amin.default, aten.min.default], partial(_reduction, "min")),
    aten.cumsum.default: partial(_reduction, "cumsum"),
    **dict.fromkeys([aten.any.default, aten.any.dim], partial(_any_or_all, "not_equal")),
    **dict.fromkeys([aten.all.default, aten.all.dim], partial(_any_or_all, "equal")),
    **dict.fromkeys([aten.max.dim, aten.argmax.default], partial(_with_indices, "max")),
    **dict.fromkeys([aten.min.dim, aten.argmin.default], partial(_with_indices, "min")),
    **dict.fromkeys([aten.linalg_vector_norm.default, aten.norm.ScalarOpt_dim], _euclidean_norm),
}
