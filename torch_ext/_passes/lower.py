"""Puts each layer that we have a kernel for on the operator that others can be fused into."""

from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._library import ops
from torch_ext._passes import nodes, views
from torch_ext._passes.nodes import require

aten = torch.ops.aten


def _has_constant_weights(node: fx.Node) -> bool:
    return isinstance(node.kwargs["weight"], Tensor) and not isinstance(node.kwargs["bias"], fx.Node)


def _lower_conv(node: fx.Node) -> fx.Node | None:
    if not _has_constant_weights(node):
        return None
    return nodes.add(node, ops.fused_conv2d.default, residual=None, **node.kwargs)


def _lower_linear(node: fx.Node) -> fx.Node:
    values: Any = node.kwargs
    source, weight, bias = values.values()
    nodes.require_dtype(node, torch.float32)
    require(_has_constant_weights(node), "its weight is computed in each call")
    require(weight.dim() == 2 and weight.layout == torch.strided, "its weight is no dense matrix")
    require(bias is None or bias.shape == weight.shape[:1], "its bias is broadcast")
    node.meta["linear"] = True
    if len(nodes.shape(node)) != 4 or not nodes.has_sure_rank(node):
        return nodes.add(node, ops.fused_linear.default, source, weight, bias, None)
    image, filters = views.permuted(node, source, views.TO_FIRST), weight[:, :, None, None]
    sizes = [nodes.shape(node)[dim] for dim in views.TO_FIRST]
    conv = nodes.add(
        node, ops.fused_conv2d.default, image, filters, bias, None, [1, 1], [0] * 4, [1, 1], 1, sizes=sizes
    )
    return views.permuted(node, conv, views.TO_LAST)


def _lower_product(node: fx.Node) -> fx.Node:
    a, b = node.kwargs.values()
    nodes.require_dtype(node, torch.float32, torch.float64)
    nodes.require_sure_rank(a, b)
    require(len(nodes.shape(a)) == len(nodes.shape(b)) >= 3, "it is no product of two batches")
    require(nodes.shape(a)[:-2] == nodes.shape(b)[:-2], "its batch is broadcast")
    return lower_batched_product(node)


def lower_batched_product(node: fx.Node) -> fx.Node:
    """Of two operands with the same batch dimensions, one or more."""
    a, b = node.kwargs.values()
    if len(nodes.shape(node)) == 3:
        return nodes.add(node, ops.bmm.default, a, b)
    batch = [nodes.add(node, aten.sym_size.int, a, dim) for dim in range(len(nodes.shape(node)) - 2)]
    flat = [nodes.add(node, aten.flatten.using_ints, operand, 0, -3, sizes=()) for operand in (a, b)]
    return nodes.add(node, aten.unflatten.int, nodes.add(node, ops.bmm.default, *flat, sizes=()), 0, batch)


def _lower_mean(node: fx.Node) -> fx.Node:
    source, dims = nodes.first_input(node), nodes.arguments(node)["dim"]
    nodes.require_dtype(source, torch.float32)
    nodes.require_dtype(node, torch.float32)
    nodes.require_sure_rank(source)
    is_spatial = isinstance(dims, list | tuple) and sorted(dim % 4 for dim in dims) == [2, 3]
    require(len(nodes.shape(source)) == 4 and is_spatial, "it is no mean over the pixels of an image")
    pooled = nodes.add(node, ops.global_avg_pool2d.default, source, sizes=(*nodes.shape(source)[:2], 1, 1))
    return pooled if node.kwargs["keepdim"] else nodes.add(node, aten.flatten.using_ints, pooled, 1)


# A view sinks past a node only once the layer before it has been lowered, so the two share one walk.
RULES = {
    ops.packed_conv2d.default: _lower_conv,
    aten.linear.default: _lower_linear,
    aten.bmm.default: _lower_product,
    aten.matmul.default: _lower_product,
    aten.mean.dim: _lower_mean,
    **views.RULES,
}


def lower_layers(graph: fx.Graph) -> None:
    nodes.apply_rules(graph, RULES)
