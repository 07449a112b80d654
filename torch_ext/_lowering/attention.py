"""Attention, as PyTorch's operator or decomposed into a matrix multiplication, a softmax and another."""

import math
from typing import Any

import torch
from torch import fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import facts
from torch_ext._fx.nodes import require
from torch_ext._ir import engine
from torch_ext._library import ops
from torch_ext._lowering.activations import ADD, DIV, MUL

aten = torch.ops.aten
CACHE_DTYPES = (torch.float32, *nodes.NARROW)


def _factor(node: Any) -> float | None:
    """Of a multiplication or division by a number."""
    if not nodes.calls(node, MUL, DIV) or type(number := node.kwargs["other"]) not in (int, float) or not number:
        return None
    return (number if node.target is MUL else 1 / number) if 1e-12 < abs(number) < 1e12 else None


def _unscaled(value: Any) -> tuple[Any, float]:
    """The value before it was multiplied by a number, and that number."""
    factor = _factor(value)
    return (nodes.first_input(value), factor) if factor and engine.is_float(nodes.first_input(value)) else (value, 1.0)


def _before_repeat(heads: Any) -> Any:
    """Grouped-query attention is often written with each head of the keys repeated."""
    expanded = nodes.first_input(heads) if nodes.calls(heads, aten.reshape.default) else None
    if not nodes.calls(expanded, aten.expand.default) or len(sizes := nodes.shape(expanded)) != 5:
        return heads
    single: Any = nodes.first_input(expanded)  # type: ignore[arg-type]
    if nodes.shape(single) != (*sizes[:2], 1, *sizes[3:]) or nodes.shape(heads) != (
        sizes[0],
        sizes[1] * sizes[2],
        *sizes[3:],
    ):
        return heads
    return nodes.add_helper(heads, aten.select.int, single, 2, 0, sizes=(*sizes[:2], *sizes[3:]), of=single)


def _fits(query: Any, key: Any, value: Any) -> bool:
    q, k, v = map(nodes.sizes, (query, key, value))
    if not len(q) == len(k) == len(v) or len(q) not in (3, 4) or (q[0] == 1 and not k[0] == v[0] == 1):
        return False
    heads = [sizes[1] for sizes in (q, k, v)] if len(q) == 4 else [1]
    return len(set(heads)) == 1 or all(nodes.is_fixed(each) and each > 0 and heads[0] % each == 0 for each in heads)


def _with_one_head(like: fx.Node, value: Any) -> Any:
    sizes = nodes.sizes(value)
    if len(sizes) != 3:
        return value
    return nodes.add_helper(like, aten.unsqueeze.default, value, 1, sizes=(sizes[0], 1, *sizes[1:]), of=value)


def _attention(node: fx.Node, operands: list[Any], scale: float, mask: Any, **options: bool) -> fx.Node:
    query, key, value = operands
    inputs, sizes = [query, _before_repeat(key), _before_repeat(value)], nodes.shape(node)
    if len(sizes) == 3:
        *inputs, mask = (_with_one_head(node, each) for each in (*inputs, mask))
        sizes = (sizes[0], 1, *sizes[1:])
    result = engine.add(node, "attention", inputs, sizes, factor=float(scale), mask=mask, **options)
    facts(result).label, facts(result).channels_last = "attention", False
    if sizes == nodes.shape(node):
        return result
    return nodes.add_helper(node, aten.select.int, result, 1, 0, sizes=nodes.shape(node), of=result)


def _is_mask(value: Any) -> bool:
    is_dense = getattr(value, "layout", torch.strided) == torch.strided
    return bool(nodes.sizes(value)) and nodes.has_sure_rank(value) and is_dense


def _operator(node: fx.Node) -> fx.Node:
    values: Any = node.kwargs
    operands, mask, scale = [values[name] for name in ("query", "key", "value")], values["attn_mask"], values["scale"]
    engine.require_float(operands[0])
    engine.require_supported(*operands[1:], dtypes=CACHE_DTYPES)
    require(values["dropout_p"] == 0, "it has dropout")
    require(not nodes.among([scale, values["is_causal"]]), "its scale depends on a size")
    if not takes_engine(values):
        options = [values[name] for name in ("is_causal", "scale", "enable_gqa")]
        return nodes.add(node, ops.scaled_dot_product_attention.default, *operands, mask, *options)
    operands[0], factor = _unscaled(operands[0])
    scale = factor * (int(nodes.sizes(operands[0])[-1]) ** -0.5 if scale is None else scale)
    return _attention(node, operands, scale, mask, causal=values["is_causal"])


def takes_engine(values: Any) -> bool:
    """Of the arguments of `scaled_dot_product_attention`. The single operator takes the other shapes."""
    sizes, mask = nodes.sizes(values["query"]), values["attn_mask"]
    if not _fits(values["query"], values["key"], values["value"]) or (values["enable_gqa"] and len(sizes) == 3):
        return False
    is_plain = values["dropout_p"] == 0 and not nodes.among([values["scale"], values["is_causal"]])
    return is_plain and (mask is None or _is_mask(mask)) and nodes.is_fixed(sizes[-1]) and sizes[-1] > 0


def _scores_path(node: Any) -> list[fx.Node] | None:
    """From the product of queries and keys down to `node`."""
    if not isinstance(node, fx.Node) or facts(node).pinned or len(node.users) > 1 or not engine.is_float(node):
        return None
    if engine.kind(node) == "matmul":
        return [node]
    is_term = node.target is ADD and node.kwargs["alpha"] == 1 and _is_mask(node.kwargs["other"])
    hides = (
        node.target is aten.masked_fill.Scalar and node.kwargs["value"] == -math.inf and _is_mask(node.kwargs["mask"])
    )
    keeps_shape = (is_term or hides) and nodes.shape(nodes.first_input(node)) == nodes.shape(node)
    if not (keeps_shape or _factor(node) or node.target is aten.reshape.default):
        return None
    above = _scores_path(nodes.first_input(node))
    return above and [*above, node]


def _added_terms(like: fx.Node, path: list[fx.Node], query: fx.Node, transposed_key: fx.Node) -> fx.Node:
    """What the path's additions and reshapes would make of scores of zero."""
    total = path[0].kwargs["other"]
    if not engine.is_float(total):
        total = nodes.add_helper(like, aten.to.dtype, total, torch.float32, sizes=nodes.sizes(total), of=like)
    if len(path) > 1:
        rank = len(nodes.sizes(query))
        sizes = [nodes.size_of(like, query if dim + 1 < rank else transposed_key, dim) for dim in range(rank)]
        total = nodes.add_helper(like, aten.expand.default, total, sizes, sizes=nodes.shape(path[0]), of=like)
    for node in path[1:]:
        total = nodes.add_helper(like, node.target, sizes=nodes.shape(node), of=like, **{**node.kwargs, "self": total})
    return total  # type: ignore[return-value]


def _decomposed(node: fx.Node) -> fx.Node | None:
    weights, value = nodes.arguments(node)["inputs"]
    if not nodes.calls(weights, aten.softmax.int) or len(weights.users) > 1 or not engine.is_float(weights):
        return None
    path = _scores_path(nodes.first_input(weights))
    if path is None or weights.kwargs["dim"] not in (-1, len(nodes.shape(weights)) - 1):
        return None
    scores, *path = path
    (query, first), (transposed_key, second) = map(_unscaled, nodes.arguments(scores)["inputs"])
    if not nodes.shape(scores)[:-1] == nodes.shape(node)[:-1] == nodes.sizes(query)[:-1] or nodes.shape(
        scores
    ) != nodes.shape(weights):
        return None
    scale, mask = first * second, None
    while path and (factor := _factor(path[0])):
        scale, path = scale * factor, path[1:]
    is_added = path and path[0].target is ADD and all(each.target in (ADD, aten.reshape.default) for each in path)
    if len(path) == 1 and path[0].target is aten.masked_fill.Scalar:
        mask = path[0].kwargs["mask"]
    elif path and not is_added:
        return None
    key = _transposed(node, transposed_key)
    if not _fits(query, key, value):
        return None
    mask = _added_terms(node, path, query, transposed_key) if is_added else mask
    facts(node).multiply_adds += facts(scores).multiply_adds
    return _attention(node, [query, key, value], scale, mask, decomposed=True)


def _transposed(like: fx.Node, value: Any) -> Any:
    *batch, rows, columns = nodes.sizes(value)
    last_two = {len(batch), len(batch) + 1}
    if (
        nodes.calls(value, aten.transpose.int)
        and {value.kwargs[name] % (len(batch) + 2) for name in ("dim0", "dim1")} == last_two
    ):
        return nodes.first_input(value)
    return nodes.add_helper(like, aten.transpose.int, value, -1, -2, sizes=(*batch, columns, rows), of=value)


RULES: nodes.Rules = {aten.scaled_dot_product_attention.default: _operator, engine.Operator("matmul"): _decomposed}
