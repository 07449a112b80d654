"""Replaces each partition of the engine's nodes with one call of a program. PyTorch's nodes run between those calls."""

import operator
from collections.abc import Iterator
from typing import Any

from torch import fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import describe, facts
from torch_ext._ir import engine
from torch_ext._ir.program import ProgramWriter, Result
from torch_ext._library import ops
from torch_ext._passes.isolate import own, owners_that_copy
from torch_ext._passes.precision import ROUNDABLE

RUN = ops.run_program.default
INT16 = " int16=1"


def _is_result(node: fx.Node) -> bool:
    """Of an operator that has several."""
    return node.target is operator.getitem and engine.kind(node.args[0]) is not None


def _can_wait(node: fx.Node) -> bool:
    is_fixed = facts(node).pinned or facts(node).fence or nodes.varies(node) or nodes.has_effect(node)
    return node.op == "call_function" and not is_fixed


def _partitions(graph: fx.Graph) -> Iterator[tuple[list[fx.Node], list[fx.Node], fx.Node]]:
    """Each with PyTorch's nodes that wait for it, and the first node that cannot. `isolate` lets readers move."""
    members: dict[fx.Node, None] = {}
    waiting: dict[fx.Node, None] = {}

    def is_known_inside(size: fx.Node, user: fx.Node) -> bool:
        is_query = size.target is nodes.aten.sym_size.int and nodes.first_input(size) in members
        return is_query and "expression" not in user.kwargs

    for node in list(graph.nodes):
        is_member = engine.kind(node) is not None or _is_result(node)
        sources = [each for each in node.all_input_nodes if each in members or each in waiting]
        if is_member and not any(each in waiting and not is_known_inside(each, node) for each in sources):
            members[node] = None
        elif sources and not is_member and _can_wait(node):
            waiting[node] = None
        elif sources or (node.op == "output" and members):
            yield list(members), list(waiting), node
            members, waiting = {node: None} if is_member else {}, {}


def _order_for(value: fx.Node) -> list[int]:
    owner: Any = next((user for user in value.users if user.target is own), None)
    if owner is not None and len(owner.args[1]) == len(nodes.shape(value)):
        order = owner.args[1]
    else:
        order = engine.channels_last_order(len(nodes.shape(value))) if engine.is_channels_last(value) else []
    return order if order != sorted(order) and nodes.has_sure_rank(value) else []


def _write(writer: ProgramWriter, node: fx.Node) -> None:
    kind: Any = engine.kind(node)
    fields = dict(node.kwargs)
    if kind in ROUNDABLE:
        fields |= {name: True for name in ("bfloat16", "int16") if getattr(facts(node), name)}
    results: list[Any] = [node]
    if node.kwargs.get("indices") is True:
        results = [next((user for user in node.users if user.args[1:] == (n,)), Result()) for n in range(2)]
    writer.add_operator(kind, fields, results, facts(node).layer)


def _replace(members: list[fx.Node], waiting: list[fx.Node], before: fx.Node) -> dict[fx.Node, list[int]]:
    """Returns the order in which each result lies."""
    graph, writer, inside = before.graph, ProgramWriter(), set(members)
    for node in filter(engine.kind, members):
        _write(writer, node)
    inside |= {node for node in waiting if nodes.is_size_query(node) and inside.issuperset(node.users)}
    outputs = {node: _order_for(node) for node in members if not inside.issuperset(node.users)}
    for node, order in outputs.items():
        writer.add_output(node, order)
    orders = {}
    with graph.inserting_before(before):
        call = graph.call_function(RUN, (), writer.arguments())
        for index, (output, order) in enumerate(outputs.items()):
            result = describe(graph.call_function(operator.getitem, (call, index)), output)
            output.replace_all_uses_with(result, delete_user_cb=lambda user: user not in inside)
            orders[result] = order
    for node in sorted(inside, reverse=True):
        graph.erase_node(node)
    for node in waiting:
        if node not in inside:
            before.prepend(node)
    return orders


def with_programs(graph: fx.Graph) -> fx.Graph:
    """Changes the graph, and returns it. Each `own` node that is left gains an argument: whether it must copy."""
    orders: dict[Any, list[int]] = {}
    for partition in _partitions(graph):
        orders |= _replace(*partition)
    nodes.remove_unused(graph)
    copying = owners_that_copy(graph)
    for node in graph.find_nodes(op="call_function", target=own):
        source, order = node.args
        if node not in copying and orders.get(source) == (order if order != sorted(order) else []):  # type: ignore[arg-type, type-var]
            nodes.replace(node, source)
        else:
            node.args = source, order, node in copying
    return graph


def drop_int16(graph: fx.Graph) -> None:
    """Of a graph with programs."""
    for node in graph.nodes:
        if node.target is RUN:
            nodes.update(node, program=nodes.arguments(node)["program"].replace(INT16, ""))
        elif node.target is ops.recurrence.default:
            nodes.update(node, int16=False)
