"""Finds attention, as PyTorch's operator or spelt out as a product, a softmax and a product."""

import math
from typing import Any

import torch
from torch import fx

from torch_ext._library import ops
from torch_ext._passes import heads, nodes, steps
from torch_ext._passes.activations import ADD, DIV, MUL
from torch_ext._passes.nodes import require

aten = torch.ops.aten


def _factor(node: Any) -> float | None:
    """Of a multiplication or division by a number."""
    if not nodes.calls(node, MUL, DIV) or type(number := node.kwargs["other"]) not in (int, float) or not number:
        return None
    return (number if node.target is MUL else 1 / number) if 1e-12 < abs(number) < 1e12 else None


def _unscaled(value: Any) -> tuple[Any, float]:
    """The value before it was multiplied by a number, and that number."""
    factor = _factor(value)
    return (nodes.first_input(value), factor) if factor and steps.is_float(nodes.first_input(value)) else (value, 1.0)


def _fits(query: Any, key: Any, value: Any) -> bool:
    q, k, v = map(nodes.shape, (query, key, value))
    if not len(q) == len(k) == len(v) or len(q) not in (3, 4) or k[-2] != v[-2] or not {k[0], v[0]} <= {1, q[0]}:
        return False
    heads = [sizes[1] for sizes in (q, k, v)] if len(q) == 4 else [1]
    return all(map(nodes.is_fixed, (*heads, v[-1]))) and all(count > 0 and heads[0] % count == 0 for count in heads)


def _attention(node: fx.Node, operands: list[Any], scale: float, mask: Any, **options: bool) -> fx.Node:
    fields: Any = {"factor": float(scale), "mask": mask, **options}
    if len(nodes.shape(node)) == 3:
        if mask is not None and len(nodes.sizes(mask)) == 3:
            fields["mask"] = steps.add_helper(node, aten.unsqueeze.default, mask, 1)
        step = steps.add_step(node, "attention", operands, heads=[1, 1, 1], **fields)
        step.meta["label"] = "attention"
        return step
    batch, count, tokens, depth = nodes.shape(node)
    fields["heads"] = [int(nodes.shape(each)[1]) for each in operands]
    inputs = [heads.as_rows(node, each) for each in operands]
    rows = steps.add_step(node, "attention", inputs, (batch, tokens, count * depth), **fields)
    rows.meta["label"] = "attention"
    apart = steps.add_helper(
        node, aten.unflatten.int, rows, 2, [int(count), int(depth)], sizes=(batch, tokens, count, depth)
    )
    return steps.add_helper(node, aten.transpose.int, apart, 1, 2, sizes=nodes.shape(node))


def _is_mask(value: Any) -> bool:
    return (
        bool(nodes.sizes(value))
        and nodes.has_sure_rank(value)
        and getattr(value, "layout", torch.strided) == torch.strided
    )


def _operator(node: fx.Node) -> fx.Node:
    values: Any = node.kwargs
    operands, mask, scale = [values[name] for name in ("query", "key", "value")], values["attn_mask"], values["scale"]
    steps.require_float(*operands)
    require(values["dropout_p"] == 0, "it has dropout")
    require(not nodes.among([scale, values["is_causal"]]), "its scale depends on a size")
    depth = nodes.sizes(operands[0])[-1]
    is_3d_grouped = values["enable_gqa"] and len(nodes.shape(node)) == 3
    if (
        not _fits(*operands)
        or is_3d_grouped
        or not (mask is None or _is_mask(mask))
        or not (nodes.is_fixed(depth) and depth)
    ):
        options = [values[name] for name in ("is_causal", "scale", "enable_gqa")]
        result = nodes.add(node, ops.scaled_dot_product_attention.default, *operands, mask, *options)
        result.meta["channels_last"] = False
        return result
    operands[0], factor = _unscaled(operands[0])
    scale = factor * (int(depth) ** -0.5 if scale is None else scale)
    return _attention(node, operands, scale, mask, causal=values["is_causal"], spelt_out=False)


def _factors(node: Any) -> list[Any] | None:
    """The operands of a batched product, as `lower` has left it."""
    if nodes.calls(node, ops.bmm.default):
        return list(node.kwargs.values()) if nodes.shape(node) else None
    inner = nodes.first_input(node) if nodes.calls(node, aten.unflatten.int) else None
    if not nodes.calls(inner, ops.bmm.default) or nodes.shape(inner):
        return None
    return [nodes.first_input(flat) for flat in inner.kwargs.values()]  # type: ignore[union-attr]


def _has_one_use(node: fx.Node) -> bool:
    """The sizes that `lower` asked for go with their product."""
    queries = [user for user in node.users if nodes.is_size_query(user)]
    return len(node.users) == len(queries) + 1 and all(
        each.target is aten.unflatten.int for query in queries for each in query.users
    )


def _scores_path(node: Any) -> list[fx.Node] | None:
    """From the product of queries and keys down to `node`."""
    if not isinstance(node, fx.Node) or node.meta.get("pinned") or not _has_one_use(node) or not steps.is_float(node):
        return None
    if _factors(node):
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
    if not steps.is_float(total):
        total = steps.add_helper(like, aten.to.dtype, total, torch.float32, sizes=nodes.sizes(total))
    if len(path) > 1:
        rank = len(nodes.shape(query))
        sizes = [
            steps.add_helper(like, aten.sym_size.int, query if dim + 1 < rank else transposed_key, dim)
            for dim in range(rank)
        ]
        total = steps.add_helper(like, aten.expand.default, total, sizes, sizes=nodes.shape(path[0]))
    for node in path[1:]:
        total = steps.add_helper(like, node.target, sizes=nodes.shape(node), **{**node.kwargs, "self": total})
    return total  # type: ignore[return-value]


def _spelt_out(node: fx.Node) -> fx.Node | None:
    weights, value = _factors(node) or (None, None)
    if not nodes.calls(weights, aten.softmax.int) or not _has_one_use(weights) or not steps.is_float(weights):  # type: ignore[arg-type]
        return None
    path = _scores_path(nodes.first_input(weights))  # type: ignore[arg-type]
    if path is None or weights.kwargs["dim"] not in (-1, len(nodes.shape(weights)) - 1):  # type: ignore[union-attr]
        return None
    (query, transposed_key), mask = _factors(path[0]), None  # type: ignore[misc]
    if nodes.shape(path[0]) != nodes.shape(weights) or not all(map(steps.is_float, (query, transposed_key, value))):
        return None
    del path[0]
    (query, first), (transposed_key, second) = _unscaled(query), _unscaled(transposed_key)
    scale = first * second
    while path and (factor := _factor(path[0])):
        scale, path = scale * factor, path[1:]
    is_added = path and path[0].target is ADD and all(each.target in (ADD, aten.reshape.default) for each in path)
    if len(path) == 1 and path[0].target is aten.masked_fill.Scalar:
        mask = path[0].kwargs["mask"]
    elif path and not is_added:
        return None
    *batch, depth, tokens = nodes.shape(transposed_key)
    key = steps.add_helper(node, aten.transpose.int, transposed_key, -1, -2, sizes=(*batch, tokens, depth))
    if not _fits(query, key, value):
        return None
    mask = _added_terms(node, path, query, transposed_key) if is_added else mask
    node.meta["multiply_adds"] = 2 * node.meta.get("multiply_adds", 0)
    return _attention(node, [query, key, value], scale, mask, causal=False, spelt_out=True)


RULES: dict[Any, nodes.Rule] = {
    aten.scaled_dot_product_attention.default: _operator,
    aten.unflatten.int: _spelt_out,
    ops.bmm.default: _spelt_out,
}
