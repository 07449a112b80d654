"""Removes what inference does not need, and computes whatever depends only on parameters."""

import torch
from torch import Tensor, fx

from torch_ext._graph import nodes
from torch_ext._graph.errors import NotCapturable

aten = torch.ops.aten
NO_OPS = (aten.contiguous, aten.detach, aten.alias, aten.lift_fresh_copy, aten.lift_fresh)
VIEWS = (aten.view.default, aten._unsafe_view.default)
READ_STRIDES = (aten.as_strided, aten.sym_stride, aten.sym_storage_offset)


def _is_no_op(node: fx.Node) -> bool:
    source = nodes.first_input(node)
    if nodes.packet(node) in (aten.to, aten._to_copy, aten.type_as):
        return nodes.dtype(source) == nodes.dtype(node) and not node.kwargs.get("copy")
    if nodes.packet(node) is aten.clone:  # kept only where an output would otherwise be the caller's own input
        return isinstance(source, fx.Node) and nodes.is_ours(source) and len(source.users) == 1
    return nodes.packet(node) in NO_OPS


def _is_constant(node: fx.Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return not node.all_input_nodes and not is_random


def simplify(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.op != "call_function":
            continue
        if _is_constant(node):
            value = nodes.run(node)
            nodes.replace(node, value.detach() if isinstance(value, Tensor) else value)
        elif nodes.packet(node) in READ_STRIDES:
            raise NotCapturable("forward depends on a tensor's strides")
        elif _is_no_op(node):
            nodes.replace(node, nodes.first_input(node))
        elif node.target in VIEWS:  # layouts are about to change
            nodes.replace(node, nodes.add(node, aten.reshape.default, *node.kwargs.values()))
    nodes.remove_unused(graph)
