"""Decides which of the nodes between layers the engine runs, and lowers those.

A return to Python costs more than most such nodes do, so a node goes to the engine unless that would add a call of it.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from torch_ext import _torch_compat as compat
from torch_ext._fx import aliases, nodes
from torch_ext._fx.facts import facts
from torch_ext._ir import engine
from torch_ext._lowering import elementwise, indexing, norms, reductions, views
from torch_ext._passes.isolate import own

aten = torch.ops.aten
RULES: nodes.Rules = {**views.GLUE, **elementwise.GLUE, **indexing.GLUE, **reductions.GLUE, **norms.GLUE}
NO_NEIGHBOUR = "there is no layer beside it that it can join"
FEEDS_PYTORCH = "an operator that PyTorch runs reads it"
SIZE_ONLY = "it depends only on sizes, and eager calls keep it"
LAST_BIT = "it rounds to whole numbers, where the last bit of what it reads could decide"


def lowerable(graph: fx.Graph) -> set[fx.Node]:
    """Found by trying the rules on a copy."""
    pairs = list(zip(graph.nodes, nodes.copy_of(graph).nodes, strict=True))
    for node, twin in pairs:
        if twin.target in RULES and not facts(twin).varies:
            nodes.apply(RULES[twin.target], twin)
            facts(node).left = facts(twin).left
    return {node for node, twin in pairs if compat.is_erased(twin)}


def _downstream(
    graph: fx.Graph, starts: Callable[[fx.Node], Any], sources: Callable[[fx.Node], Iterable[fx.Node]]
) -> set[fx.Node]:
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if starts(node) or not found.isdisjoint(sources(node)):
            found.add(node)
    return found


def _tensor_sources(node: fx.Node) -> list[fx.Node]:
    return [each for each in node.all_input_nodes if not nodes.is_number(each)]


def _rounds(node: fx.Node) -> bool:
    """As the buckets of a relative position do, after a logarithm."""
    source, dtype = nodes.dtype(nodes.first_input(node)), nodes.dtype(node)
    truncates = node.target in elementwise.CASTS and dtype in elementwise.INTEGERS
    is_rounding = truncates or nodes.packet(node) in (aten.floor, aten.ceil, aten.round)
    return is_rounding and source is not None and source.is_floating_point


def _chosen(graph: fx.Graph) -> set[fx.Node]:
    chosen = lowerable(graph)
    layers = {node for node in graph.nodes if engine.kind(node)}
    after_layers = _downstream(graph, nodes.is_ours, lambda node: node.all_input_nodes)
    after_inputs = _downstream(
        graph, lambda node: (node.op == "placeholder" and nodes.dtype(node)) or nodes.varies(node), _tensor_sources
    )

    def leave(node: fx.Node, reason: str) -> None:
        chosen.remove(node)
        facts(node).left = reason

    def in_pytorch(node: fx.Node) -> bool:
        return node not in chosen and node not in layers

    for node in chosen - after_layers:
        if _rounds(node):
            leave(node, LAST_BIT)
    count = -1
    while count != len(chosen):
        count = len(chosen)
        for node in filter(chosen.__contains__, reversed(graph.nodes)):
            readers = [
                in_pytorch(each) and (each.target is not own or node not in after_layers)
                for each in nodes.readers(node)
            ]
            is_view = aliases.parents(node) and node.target is not operator.getitem
            if (node not in after_layers and any(readers)) or (is_view and all(readers)):
                leave(node, FEEDS_PYTORCH)
        for node in filter(chosen.__contains__, graph.nodes):
            if node not in after_inputs and node not in after_layers and any(map(in_pytorch, _tensor_sources(node))):
                leave(node, SIZE_ONLY)
    connected, pending = set(layers), list(layers)
    while pending:
        neighbours = {*(node := pending.pop()).all_input_nodes, *node.users} & chosen - connected
        connected |= neighbours
        pending += neighbours
    for node in chosen - connected:
        leave(node, NO_NEIGHBOUR)
    return chosen


def lower_glue(graph: fx.Graph) -> None:
    chosen = _chosen(graph)
    for node in list(graph.nodes):
        if node in chosen and node.target in RULES:
            nodes.apply(RULES[node.target], node)
    nodes.remove_unused(graph)
