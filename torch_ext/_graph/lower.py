"""Puts each layer that we have a kernel for on its operator, before anything is fused into it.

Conv1d runs between an unsqueeze and a squeeze, and a linear layer on a channels-last image between
two permutes. Those views are moved down the graph until they cancel, so that fusion sees none.
"""

from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._graph import nodes
from torch_ext._library import ops

aten = torch.ops.aten
TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def _has_constant_weights(node: fx.Node) -> bool:
    return isinstance(node.kwargs["weight"], Tensor) and not isinstance(node.kwargs["bias"], fx.Node)


def _is_permute(node: Any, order: list[int]) -> bool:
    return nodes.packet(node) is aten.permute and [dim % 4 for dim in node.kwargs["dims"]] == order


def _is_unit_height(node: Any, target: Any) -> bool:
    image = node if target is aten.unsqueeze.default else nodes.first_input(node) if isinstance(node, fx.Node) else None
    return (
        getattr(node, "target", None) is target
        and node.kwargs["dim"] == 2
        and nodes.shape(image)[2:3] == (1,)
        and len(nodes.shape(image)) == 4
    )


def _permuted(like: fx.Node, source: fx.Node, order: list[int]) -> fx.Node:
    if _is_permute(source, TO_FIRST if order == TO_LAST else TO_LAST):
        return nodes.first_input(source)
    return nodes.add(like, aten.permute.default, source, order, sizes=[nodes.shape(source)[dim] for dim in order])


def _as_image(like: fx.Node, source: fx.Node) -> fx.Node:
    if _is_unit_height(source, aten.squeeze.dim):
        return nodes.first_input(source)
    batch, channels, length = nodes.shape(source)
    return nodes.add(like, aten.unsqueeze.default, source, 2, sizes=(batch, channels, 1, length))


def _lower_conv(node: fx.Node) -> fx.Node:
    if not _has_constant_weights(node):  # packing is then part of every call
        return node
    return nodes.add(node, ops.fused_conv2d.default, residual=None, **node.kwargs)


def _lower_linear(node: fx.Node) -> fx.Node:
    values: Any = node.kwargs
    source, weight, bias = values.values()
    if nodes.dtype(node) != torch.float32 or not _has_constant_weights(node) or weight.dim() != 2:
        return node
    if len(nodes.shape(node)) != 4:
        return nodes.add(node, ops.fused_linear.default, source, weight, bias, None)
    image, filters = _permuted(node, source, TO_FIRST), weight[:, :, None, None]
    sizes = [nodes.shape(node)[dim] for dim in TO_FIRST]
    conv = nodes.add(
        node, ops.fused_conv2d.default, image, filters, bias, None, [1, 1], [0] * 4, [1, 1], 1, sizes=sizes
    )
    return _permuted(node, conv, TO_LAST)


def _lower_product(node: fx.Node) -> fx.Node:
    a, b = node.kwargs.values()
    if nodes.dtype(node) not in (torch.float32, torch.float64) or not len(nodes.shape(a)) == len(nodes.shape(b)) >= 3:
        return node
    if nodes.shape(a)[:-2] != nodes.shape(b)[:-2]:
        return node
    if len(nodes.shape(a)) == 3:
        return nodes.add(node, ops.bmm.default, a, b)
    batch = [nodes.add(node, aten.sym_size.int, a, dim) for dim in range(len(nodes.shape(a)) - 2)]
    flat = [nodes.add(node, aten.flatten.using_ints, operand, 0, -3, sizes=()) for operand in (a, b)]
    return nodes.add(node, aten.unflatten.int, nodes.add(node, ops.bmm.default, *flat, sizes=()), 0, batch)


def _lower_mean(node: fx.Node) -> fx.Node:
    source = nodes.first_input(node)
    if len(nodes.shape(source)) != 4 or {nodes.dtype(source), nodes.dtype(node)} != {torch.float32}:
        return node
    if sorted(dim % 4 for dim in node.kwargs.get("dim") or ()) != [2, 3]:  # type: ignore[operator, union-attr]
        return node
    pooled = nodes.add(node, ops.global_avg_pool2d.default, source, sizes=(*nodes.shape(source)[:2], 1, 1))
    return pooled if node.kwargs["keepdim"] else nodes.add(node, aten.flatten.using_ints, pooled, 1)


def _cancel_views(node: fx.Node) -> fx.Node:
    source = nodes.first_input(node)
    if _is_unit_height(node, aten.unsqueeze.default) and _is_unit_height(source, aten.squeeze.dim):
        return nodes.first_input(source)
    if _is_permute(node, TO_FIRST) and _is_permute(source, TO_LAST):
        return nodes.first_input(source)
    return node


def _sink_view(node: fx.Node) -> fx.Node:
    """Turns f(view(x)) into view(f(x)), for an f that works on each element."""
    operands = [name for name, value in node.kwargs.items() if isinstance(value, fx.Node)]
    sources: list[Any] = [node.kwargs[name] for name in operands]
    if any(nodes.shape(source) != nodes.shape(node) for source in sources):
        return node
    changes: dict[str, Any] = {name: value for name, value in node.kwargs.items() if isinstance(value, Tensor)}
    is_norm = nodes.packet(node) is aten.batch_norm
    if any(_is_unit_height(source, aten.squeeze.dim) for source in sources):
        if not is_norm:
            changes = {name: value.unsqueeze(-2) if value.dim() else value for name, value in changes.items()}
        changes |= {name: _as_image(node, source) for name, source in zip(operands, sources, strict=True)}
        moved = nodes.add(node, node.target, **{**node.kwargs, **changes}, sizes=nodes.shape(changes[operands[0]]))
        return nodes.add(node, aten.squeeze.dim, moved, 2)
    if not is_norm and any(
        _is_permute(source, TO_LAST) and nodes.is_ours(nodes.first_input(source)) for source in sources
    ):
        changes = {
            name: value[(None,) * (4 - value.dim())].permute(TO_FIRST) if value.dim() else value
            for name, value in changes.items()
        }
        changes |= {name: _permuted(node, source, TO_FIRST) for name, source in zip(operands, sources, strict=True)}
        moved = nodes.add(node, node.target, **{**node.kwargs, **changes}, sizes=nodes.shape(changes[operands[0]]))
        return _permuted(node, moved, TO_LAST)
    return node


def _sink_pad(node: fx.Node) -> fx.Node:
    """Pads the image rather than its squeezed row, so that the padding can fold into a Conv1d."""
    source: Any = nodes.first_input(node)
    pad: Any = node.kwargs["pad"]
    if (
        len(nodes.shape(source)) != 3
        or len(pad) != 2
        or not all(_is_unit_height(user, aten.unsqueeze.default) for user in node.users)
    ):
        return node
    batch, channels, length = nodes.shape(node)
    changes = {next(iter(node.kwargs)): _as_image(node, source), "pad": [*pad, 0, 0]}
    padded = nodes.add(node, node.target, **{**node.kwargs, **changes}, sizes=(batch, channels, 1, length))
    return nodes.add(node, aten.squeeze.dim, padded, 2)


RULES = {
    ops.packed_conv2d: _lower_conv,
    aten.linear: _lower_linear,
    aten.bmm: _lower_product,
    aten.matmul: _lower_product,
    aten.mean: _lower_mean,
    aten.permute: _cancel_views,
    aten.unsqueeze: _cancel_views,
    aten.pad: _sink_pad,
    aten.constant_pad_nd: _sink_pad,
    **dict.fromkeys([*nodes.ACTIVATIONS, aten.batch_norm, aten.add, aten.sub, aten.mul, aten.div], _sink_view),
}


def lower(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        rule = RULES.get(nodes.packet(node))
        if rule is not None and nodes.shape(node) and (replacement := rule(node)) is not node:
            nodes.replace(node, replacement)
    nodes.remove_unused(graph)
